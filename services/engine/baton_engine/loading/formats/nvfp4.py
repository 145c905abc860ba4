"""NVFP4: 4-bit floats, with an FP8 scale for each 16 and one more scale for the matrix."""

from dataclasses import dataclass

from torch import Tensor

from baton_engine.kernels.weight import FP4, Weight
from baton_engine.loading.files import FLOATS, FP8, TensorFiles
from baton_engine.loading.formats.interface import Headers
from baton_engine.loading.formats.packed import ONE_NUMBER, Expected, PackedFormat, from_nibbles, type_of
from baton_engine.models.layout import CheckpointTensor
from baton_engine.sizes import ceil_div
from baton_shared.errors import StartupError

GROUP_SIZE = 16


@dataclass(frozen=True)
class Nvfp4(PackedFormat):
    codes: str  # the names of two of its tensors, which differ from writer to writer
    global_scale: str
    divides: bool  # compressed-tensors divides by the global scale, and ModelOpt multiplies

    def holds(self, stored: CheckpointTensor, tensors: Headers) -> bool:
        return type_of(stored, self.codes, tensors) == "U8"

    def expected(self, stored: CheckpointTensor, tensors: Headers) -> dict[str, Expected]:
        outputs, inputs = stored.shape
        return {
            self.codes: Expected(["U8"], (outputs, ceil_div(inputs, 2))),
            "weight_scale": Expected([FP8], (outputs, ceil_div(inputs, GROUP_SIZE))),
            self.global_scale: Expected(FLOATS, ONE_NUMBER),
        }

    def read(self, stored: CheckpointTensor, files: TensorFiles, bias: Tensor | None) -> Weight:
        codes, scales, global_scale = self.shapes(stored, files.tensors)
        factor = files.read_finite(global_scale).view(1)
        if self.divides and not factor:
            file = files.tensors[global_scale].file
            raise StartupError(f"{global_scale} in {file} is zero. The file is damaged; fetch it again.")
        row_scales = (0.5 / factor if self.divides else 0.5 * factor).repeat(stored.shape[0])
        files.read_finite(scales)
        nibbles, by_group = files.read(codes).contiguous(), files.read(scales).contiguous()
        return from_nibbles(nibbles, stored.shape[1], FP4, by_group, GROUP_SIZE, row_scales=row_scales, bias=bias)

    def bytes_per_weight(self, stored: CheckpointTensor, tensors: Headers) -> float:
        return 0.5 + 1 / GROUP_SIZE + 4 / stored.shape[1]

    def title(self, stored: CheckpointTensor, tensors: Headers) -> str:
        return "NVFP4"
