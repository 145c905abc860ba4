"""MXFP4: 4-bit floats, with a power of two for each 32. The even input is in the low half of a byte."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from baton_engine.kernels.weight import FP4, Weight
from baton_engine.loading.files import TensorFiles
from baton_engine.loading.formats.interface import Headers, WeightFormat
from baton_engine.loading.formats.packed import Expected, PackedFormat, from_nibbles, type_of
from baton_engine.models.layout import CheckpointTensor
from baton_engine.sizes import ceil_div
from baton_shared.errors import StartupError

GROUP_SIZE = 32
NOT_A_NUMBER = 255
HALF_SCALES = (2 ** (torch.arange(NOT_A_NUMBER, dtype=torch.float64) - 128)).to(torch.bfloat16)  # by exponent byte


@dataclass(frozen=True)
class Mxfp4(PackedFormat):
    codes: str  # the names of its two tensors, which differ from writer to writer
    exponents: str
    in_blocks: bool = False  # the codes have an axis for the groups

    def holds(self, stored: CheckpointTensor, tensors: Headers) -> bool:
        if self.in_blocks:
            return type_of(stored, self.codes, tensors) is not None
        return type_of(stored, self.exponents, tensors) == "U8" and type_of(stored, self.codes, tensors) == "U8"

    def expected(self, stored: CheckpointTensor, tensors: Headers) -> dict[str, Expected]:
        outputs, inputs = stored.shape
        groups = ceil_div(inputs, GROUP_SIZE)
        row = (groups, GROUP_SIZE // 2) if self.in_blocks else (ceil_div(inputs, 2),)
        return {self.codes: Expected(["U8"], (outputs, *row)), self.exponents: Expected(["U8"], (outputs, groups))}

    def read(self, stored: CheckpointTensor, files: TensorFiles, bias: Tensor | None) -> Weight:
        name = f"{stored.name}.{self.exponents}"
        exponents = files.read(name)
        if exponents.max() == NOT_A_NUMBER:
            raise StartupError(f"{name} in {files.tensors[name].file} holds NaN. The file is damaged; fetch it again.")
        scales = HALF_SCALES.index_select(0, exponents.flatten().int()).view(exponents.shape)
        nibbles = files.read(f"{stored.name}.{self.codes}").flatten(1).contiguous()
        return from_nibbles(nibbles, stored.shape[1], FP4, scales, GROUP_SIZE, bias=bias)

    def bytes_per_weight(self, stored: CheckpointTensor, tensors: Headers) -> float:
        return 0.5 + HALF_SCALES.itemsize / GROUP_SIZE

    def title(self, stored: CheckpointTensor, tensors: Headers) -> str:
        return "MXFP4"


def read_mxfp4(section: dict[str, Any]) -> list[WeightFormat]:
    """As gpt-oss has it. An `ExpertView` shows a stack's NAME_blocks as NAME.weight_blocks."""
    return [Mxfp4("weight_blocks", "weight_scales", in_blocks=True)]
