"""Reduces each input's rows to one. Its tiles start at the input's first row, so the batch changes no sum."""

import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.interface import PoolKind
from baton_engine.kernels.triton.chip import Chip, rows_per_tile
from baton_engine.sizes import ceil_div

TILE_COLUMNS = 64


def pool(chip: Chip, out: Tensor, x: Tensor, spans: Tensor, kind: PoolKind) -> None:
    chip.launch(
        _pool, (len(out), ceil_div(out.shape[1], TILE_COLUMNS)), out, out.stride(0), x, x.stride(0), spans,
        KIND=kind, WIDTH=out.shape[1], ROWS=rows_per_tile(TILE_COLUMNS), COLUMNS=TILE_COLUMNS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["spans"])
def _pool(
    out, out_stride, x, x_stride, spans,
    KIND: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    index, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    origin, start, stop = tl.load(spans + 3 * index), tl.load(spans + 3 * index + 1), tl.load(spans + 3 * index + 2)
    totals, weights = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS,), tl.float32)
    highest = tl.full((ROWS, COLUMNS), -float("inf"), tl.float32)
    for first in range(start, stop, ROWS):
        row = first + tl.arange(0, ROWS)
        live = (row < stop)[:, None] & (column < WIDTH)[None, :]
        values = tl.load(x + row.to(tl.int64)[:, None] * x_stride + column[None, :], live, other=0).to(tl.float32)
        weight = (row < stop).to(tl.float32)
        if KIND == "weightedmean":
            weight *= (row - origin + 1).to(tl.float32)
        totals, weights = totals + values * weight[:, None], weights + weight
        if KIND == "max":
            highest = tl.where(live, tl.maximum(highest, values), highest)
    result = tl.sum(totals, 0)
    if KIND == "max":
        result = tl.max(highest, 0) + result * 0  # The sum carries any NaN, which the maximum has dropped.
    elif KIND == "mean_sqrt_len_tokens":
        result /= tl.sqrt(tl.sum(weights))
    else:
        result /= tl.sum(weights)
    tl.store(out + index * out_stride + column, result, column < WIDTH)
