"""GGUF's quantized tensors, whose rows are runs of blocks. Every tensor may have another type."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from baton_engine.kernels.weight import BY_ROW, Weight
from baton_engine.loading.files import FLOATS, TensorFiles
from baton_engine.loading.formats.gguf_blocks import BLOCK_READERS, BLOCK_TYPES, read_rows
from baton_engine.loading.formats.gguf_rewrites import GgufRewrites
from baton_engine.loading.formats.interface import Headers, TensorError, WeightFormat
from baton_engine.models.layout import CheckpointTensor
from baton_shared.errors import StartupError

WEIGHTS_AT_ONCE = 1 << 22  # so that what is made on the way stays in the processor's cache


@dataclass(frozen=True)
class GgufBlocks(WeightFormat):
    rewrites: GgufRewrites

    def holds(self, stored: CheckpointTensor, tensors: Headers) -> bool:
        info = tensors.get(stored.weight_name)
        return info is not None and info.dtype in BLOCK_READERS

    def shapes(self, stored: CheckpointTensor, tensors: Headers) -> dict[str, tuple[int, ...] | None]:
        """NVFP4 has one more scale, for the whole matrix."""
        scale = f"{stored.name}.scale"
        has_scale = scale in tensors and tensors[stored.weight_name].dtype == "NVFP4"
        return {stored.weight_name: stored.file_shape, **({scale: None} if has_scale else {})}

    def check(self, stored: CheckpointTensor, tensors: Headers) -> None:
        name, *scales = self.shapes(stored, tensors)
        if len(stored.shape) != 2:
            raise TensorError(f"{name} is {tensors[name].dtype}, but only matrices may be quantized. Convert it again")
        for scale in scales:
            if tensors[scale].dtype not in FLOATS or prod(tensors[scale].shape) != 1:
                raise TensorError(f"{scale} is not one float for each matrix. Convert the model again")

    def read(self, stored: CheckpointTensor, files: TensorFiles, bias: Tensor | None) -> Weight:
        name, *scales = self.shapes(stored, files.tensors)
        info, data = files.tensors[name], files.read(name)
        weight = _read_in_pieces(info.dtype, data, max(1, WEIGHTS_AT_ONCE // info.shape[-1]))
        if not all(each.float().sum().isfinite() for each in weight.tensors(("scales", "offsets")).values()):
            raise StartupError(f"{name} in {info.file} holds NaN or infinity. The file is damaged; fetch it again.")
        for scale in scales:
            assert weight.row_scales is not None
            weight.row_scales.mul_(files.read_finite(scale))
        if (columns := self.rewrites.column_order(name, weight.inputs)) is not None:
            weight = replace(weight, input_order=columns.argsort().int())
        return replace(weight, bias=bias)

    def bytes_per_weight(self, stored: CheckpointTensor, tensors: Headers) -> float:
        kind, inputs = BLOCK_TYPES[tensors[stored.weight_name].dtype], stored.shape[1]
        row = torch.zeros(1, inputs // kind.block_weights * kind.block_bytes, dtype=torch.uint8)
        return read_rows(kind.name, row).nbytes / inputs

    def describe(self, held: Sequence[CheckpointTensor], tensors: Headers) -> str:
        counts = Counter(tensors[stored.weight_name].dtype for stored in held)
        return f"GGUF, in {len(held)} matrices: " + ", ".join(f"{count} {kind}" for kind, count in counts.most_common())


def _read_in_pieces(kind: str, data: Tensor, piece_rows: int) -> Weight:
    first = read_rows(kind, data[:piece_rows])
    if len(data) <= piece_rows:
        return first
    weight = first.map(lambda rows: rows.new_empty(len(data), *rows.shape[1:]), BY_ROW)
    for start in range(0, len(data), piece_rows):
        piece = read_rows(kind, data[start : start + piece_rows]) if start else first
        for field, rows in piece.tensors(BY_ROW).items():
            getattr(weight, field)[start : start + piece_rows] = rows
    return weight
