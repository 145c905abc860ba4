"""The activations of a step. They are reserved once, and a view of them is made once for each number of rows."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels

CACHED_ROW_COUNTS = 1024


class Columns(NamedTuple):
    """A matrix, and the ranges of its columns that each of several projections writes."""

    whole: Tensor
    parts: tuple[Tensor, ...]


class Scratch(dict[tuple[int, ...], Columns]):
    """Memory that all sublayers use in turn. Indexed by column widths, it gives a contiguous matrix of those."""

    def __init__(self, memory: Tensor, rows: int) -> None:
        self._memory, self._rows = memory, rows

    def __missing__(self, widths: tuple[int, ...]) -> Columns:
        whole = self._memory[: self._rows * sum(widths)].view(self._rows, sum(widths))
        self[widths] = Columns(whole, whole.split(list(widths), dim=1))
        return self[widths]


class Activations(NamedTuple):
    """The buffers, for one number of rows."""

    residual: Tensor
    normed: Tensor  # what a sublayer reads
    update: Columns  # what a sublayer writes, to be added to the residual
    projected: Scratch  # q, k and v, or gate and up
    mixed: Scratch  # after attention or the activation


class Buffers:
    def __init__(self, kernels: Kernels, max_rows: int, hidden: int, projected: int, mixed: int) -> None:
        def reserve(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=kernels.activation_dtype, device=kernels.device)

        streams = [reserve(max_rows, hidden) for _ in range(3)]
        scratches = [reserve(max_rows * width) for width in (projected, mixed)]

        @lru_cache(CACHED_ROW_COUNTS)
        def view(rows: int) -> Activations:
            assert rows <= max_rows, "the step is larger than the buffers"
            residual, normed, update = (stream[:rows] for stream in streams)
            return Activations(
                residual, normed, Columns(update, (update,)), *(Scratch(each, rows) for each in scratches)
            )

        self.view = view
