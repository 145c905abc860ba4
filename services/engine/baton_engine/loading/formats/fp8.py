"""FP8 weights, with a scale for the tensor, for each row or for each block. It also makes them from others."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from baton_engine.kernels.weight import Weight
from baton_engine.loading.files import FLOATS, FP8, TensorFiles
from baton_engine.loading.formats.interface import Headers, TensorError, WeightFormat, unknown_method, wrong_type
from baton_engine.models.config import Count, read_keys
from baton_engine.models.layout import CheckpointTensor
from baton_engine.sizes import ceil_div

SCALE_SUFFIXES = (".weight_scale", ".weight_scale_inv", ".qscale_weight")  # whatever its name, each multiplies
SCALE_BYTES = 4
ROWS_AT_ONCE = 256  # that are held as float32 while a weight is quantized


class Fp8Keys(Struct):
    weight_block_size: tuple[Count, Count] | None = None
    fmt: str = "e4m3"


@dataclass(frozen=True)
class Fp8(WeightFormat):
    method: str = ""  # empty where the config names none
    blocks: tuple[tuple[int, int], ...] = ()  # the (rows, columns) that one scale may cover, beside a tensor or a row

    def holds(self, stored: CheckpointTensor, tensors: Headers) -> bool:
        info = tensors.get(stored.weight_name)
        return (info is not None and info.dtype == FP8) or _scale_name(stored, tensors) is not None

    def shapes(self, stored: CheckpointTensor, tensors: Headers) -> dict[str, tuple[int, ...] | None]:
        scale = _scale_name(stored, tensors)
        return {stored.weight_name: stored.file_shape, **({scale: None} if scale else {})}

    def check(self, stored: CheckpointTensor, tensors: Headers) -> None:
        name, scale = stored.weight_name, _scale_name(stored, tensors)
        if tensors[name].dtype in FLOATS:
            raise TensorError(
                f"{scale} belongs to a weight that is {tensors[name].dtype}, not FP8, so it may or may not have been "
                "applied already. Fetch the original checkpoint"
            )
        if tensors[name].dtype != FP8 or len(stored.shape) != 2 or stored.transposed:
            raise wrong_type(name, tensors[name])
        if scale is None:
            raise TensorError(f"{name} is FP8 but has no scale. It was probably lost in a conversion; convert it again")
        if tensors[scale].dtype not in FLOATS or self.block_of(stored.shape, tensors[scale].shape) is None:
            raise TensorError(
                f"{scale} is {tensors[scale].dtype} {list(tensors[scale].shape)}, which is not one number for the "
                f"tensor, for each row or for each block of a {list(stored.shape)} weight. "
                "Check the config's block size"
            )

    def read(self, stored: CheckpointTensor, files: TensorFiles, bias: Tensor | None) -> Weight:
        scale = _scale_name(stored, files.tensors)
        assert scale is not None, "the tensors were accounted for"
        return self.weight(files.read(stored.weight_name), bias, files.read_finite(scale))

    def bytes_per_weight(self, stored: CheckpointTensor, tensors: Headers) -> float:
        return 1 + SCALE_BYTES / min([stored.shape[1], *(columns for _, columns in self.blocks)])

    def describe(self, held: Sequence[CheckpointTensor], tensors: Headers) -> str:
        return f"FP8 in {len(held)} matrices ({self.method or 'not named in the config'})"

    def block_of(self, shape: tuple[int, ...], scales: tuple[int, ...]) -> tuple[int, int] | None:
        """What each scale covers, or None if scales of that shape do not fit the weight."""
        outputs, inputs = shape
        grid = (*scales, 1, 1)[:2] if len(scales) <= 2 else None
        for rows, columns in ((outputs, inputs), (1, inputs), *self.blocks):
            if grid == (ceil_div(outputs, rows), ceil_div(inputs, columns)):
                return rows, columns
        return None

    def weight(self, values: Tensor, bias: Tensor | None, scales: Tensor) -> Weight:
        block = self.block_of(tuple(values.shape), tuple(scales.shape))
        assert block is not None, "the tensors were accounted for"
        (rows, columns), outputs = block, len(values)
        return Weight(values, bias, scales.view(ceil_div(outputs, rows), -1)[torch.arange(outputs) // rows], columns)


def quantize_fp8(weight: Weight) -> Weight:
    """Round a weight to FP8 with a scale for each row, for `--quantization fp8`."""
    values, scales = torch.empty(weight.values.shape, dtype=torch.float8_e4m3fn), torch.empty(weight.outputs, 1)
    for start in range(0, weight.outputs, ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        exact = weight.values[rows].float()
        largest = exact.abs().amax(1, keepdim=True)
        scales[rows] = (largest / torch.finfo(values.dtype).max).clamp_(min=torch.finfo(torch.float32).tiny)
        values[rows] = exact / scales[rows]
    return Weight(values, weight.bias, scales, weight.inputs)


def read_fp8(section: dict[str, Any]) -> list[WeightFormat]:
    keys = read_keys(section, Fp8Keys)
    if keys.fmt != "e4m3":
        raise unknown_method(f"FP8 {keys.fmt}")
    return [Fp8("fp8", (keys.weight_block_size,) if keys.weight_block_size else ())]


def _scale_name(stored: CheckpointTensor, tensors: Collection[str]) -> str | None:
    return next((stored.name + suffix for suffix in SCALE_SUFFIXES if stored.name + suffix in tensors), None)
