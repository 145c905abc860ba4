"""The operations in which each output depends on one or two inputs: look-ups, activations, sums, caps and scaling."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.interface import Activation
from baton_engine.kernels.triton.chip import TILE_ELEMENTS, Chip, rows_per_tile
from baton_engine.kernels.triton.fp8 import as_bytes, widen
from baton_engine.kernels.weight import Weight
from baton_engine.sizes import ceil_div, power_of_two


def embed(chip: Chip, out: Tensor, table: Weight, ids: Tensor, first_id: int, add: bool) -> None:
    source = (as_bytes(table.values), table.values.stride(0), table.outputs, table.scales)
    _launch(chip, _look_up, out, *source, ids, first_id, GROUP_SIZE=table.group_size, ADD=add)


def gather_rows(chip: Chip, out: Tensor, x: Tensor, rows: Tensor) -> None:
    _launch(chip, _look_up, out, x, x.stride(0), len(x), None, rows, 0, GROUP_SIZE=0, ADD=False)


def activate(chip: Chip, out: Tensor, x: Tensor, kind: Activation, multiplier: Tensor | None) -> None:
    _launch(
        chip, _activate, out, x, x.stride(0), multiplier, 0 if multiplier is None else multiplier.stride(0), KIND=kind
    )


def add(chip: Chip, out: Tensor, x: Tensor, y: Tensor) -> None:
    _launch(chip, _add, out, x, x.stride(0), y, y.stride(0))


def soft_cap(chip: Chip, x: Tensor, cap: float) -> None:
    _launch(chip, _soft_cap, x, float(cap))


def clamp(chip: Chip, x: Tensor, limit: float) -> None:
    _launch(chip, _clamp, x, float(limit))


def scale(chip: Chip, x: Tensor, factor: float, row_factors: Tensor | None) -> None:
    _launch(chip, _scale, x, float(factor), row_factors)


def _launch(chip: Chip, kernel: Any, out: Tensor, *arguments: Any, **constants: Any) -> None:
    """Cover `out` with tiles."""
    rows, width = out.shape
    columns = min(power_of_two(width), TILE_ELEMENTS)
    grid = (ceil_div(rows, rows_per_tile(columns)), ceil_div(width, columns))
    shape = {"WIDTH": width, "ROWS": rows_per_tile(columns), "COLUMNS": columns}
    chip.launch(kernel, grid, out, out.stride(0), rows, *arguments, **shape, **constants)


@triton.jit
def _tile(rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows [ROWS, 1], its columns [1, COLUMNS], and which of their pairs exist."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit(do_not_specialize=["rows", "table_rows", "ids", "first_id"])
def _look_up(
    out, out_stride, rows, table, table_stride, table_rows, scales, ids, first_id,
    GROUP_SIZE: tl.constexpr, ADD: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, live = _tile(rows, WIDTH, ROWS, COLUMNS)
    source = tl.load(ids + row, row < rows, other=0).to(tl.int64) - first_id
    inside = live & (source >= 0) & (source < table_rows)
    found = widen(tl.load(table + source * table_stride + column, inside, other=0), tl.float32, False)
    if scales is not None:
        found *= tl.load(scales + source * tl.cdiv(WIDTH, GROUP_SIZE) + column // GROUP_SIZE, inside, other=0)
    target = out + row * out_stride + column
    if ADD:
        found += tl.load(target, live).to(tl.float32)
    tl.store(target, found, live)


@triton.jit(do_not_specialize=["rows"])
def _activate(
    out, out_stride, rows, inputs, input_stride, multiplier, multiplier_stride,
    KIND: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, live = _tile(rows, WIDTH, ROWS, COLUMNS)
    x = tl.load(inputs + row * input_stride + column, live).to(tl.float32)
    if KIND == "silu":
        y = x * tl.sigmoid(x)
    elif KIND == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2u)
    elif KIND == "sigmoid":
        y = tl.sigmoid(x)
    else:
        tl.static_assert(KIND == "relu")
        y = tl.where(x < 0, 0, x)
    if multiplier is not None:
        y *= tl.load(multiplier + row * multiplier_stride + column, live).to(tl.float32)
    tl.store(out + row * out_stride + column, y, live)


@triton.jit(do_not_specialize=["rows"])
def _add(
    out, out_stride, rows, x, x_stride, y, y_stride, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, column, live = _tile(rows, WIDTH, ROWS, COLUMNS)
    first, second = tl.load(x + row * x_stride + column, live), tl.load(y + row * y_stride + column, live)
    tl.store(out + row * out_stride + column, first.to(tl.float32) + second.to(tl.float32), live)


@triton.jit
def capped(x, cap):
    """cap * tanh(x / cap). Triton has no tanh on every chip, and tanh(u) is 2 * sigmoid(2u) - 1."""
    return cap * (2 * tl.sigmoid(x * (2 / cap)) - 1)


@triton.jit(do_not_specialize=["rows"])
def _soft_cap(out, stride, rows, cap, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, live = _tile(rows, WIDTH, ROWS, COLUMNS)
    target = out + row * stride + column
    tl.store(target, capped(tl.load(target, live).to(tl.float32), cap), live)


@triton.jit(do_not_specialize=["rows"])
def _clamp(out, stride, rows, limit, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, live = _tile(rows, WIDTH, ROWS, COLUMNS)
    target = out + row * stride + column
    x = tl.load(target, live).to(tl.float32)
    tl.store(target, tl.where(x > limit, limit, tl.where(x < -limit, -limit, x)), live)


@triton.jit(do_not_specialize=["rows", "row_factors"])
def _scale(out, stride, rows, factor, row_factors, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, live = _tile(rows, WIDTH, ROWS, COLUMNS)
    target = out + row * stride + column
    x = tl.load(target, live).to(tl.float32) * factor
    if row_factors is not None:
        x *= tl.load(row_factors + row, row < rows)
    tl.store(target, x, live)
