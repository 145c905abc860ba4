"""The operations in which each output depends on one or two inputs: look-ups, activations, sums, caps and scaling."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation
from baton_engine.kernels.triton.chip import TILE_ELEMENTS, Chip, rows_per_tile, wait_for_inputs
from baton_engine.kernels.triton.weights import load_weights, weight_arguments, weight_constants
from baton_engine.kernels.weight import Weight
from baton_engine.sizes import ceil_div, power_of_two

ALPHA, LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


def embed(chip: Chip, out: Tensor, table: Weight, ids: Tensor, first_id: int, add: bool) -> None:
    depth = min(power_of_two(table.width), TILE_ELEMENTS)
    chip.launch(
        _embed, (ceil_div(len(out), rows_per_tile(depth)), ceil_div(table.width, depth)),
        out, out.stride(0), len(out), ids, first_id, table.outputs,
        *weight_arguments(table), table.row_scales, table.input_order, **weight_constants(table, depth),
        INPUTS=table.inputs, ROWS=rows_per_tile(depth), ADD=add,
    )  # fmt: skip


def gather_rows(chip: Chip, out: Tensor, x: Tensor, rows: Tensor) -> None:
    _launch(chip, _gather_rows, out, x, x.stride(0), rows)


def gather_columns(
    chip: Chip, x: Tensor, columns: Tensor, orders: Tensor | None = None, source_rows: Tensor | None = None
) -> Tensor:
    """A new matrix of these columns of x. One that x lacks, such as -1, gives zeros.

    With `orders`, row r takes `columns[orders[r]]`, and with `source_rows` it takes them from that row of x.
    """
    out = x.new_empty(len(x if orders is None else orders), columns.shape[-1])
    _launch(chip, _gather_columns, out, x, x.stride(0), columns, orders, source_rows, INPUTS=x.shape[1])
    return out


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
def _embed(
    out, out_stride, rows, ids, first_id, table_rows,
    values, high_bits, scales, offsets, multipliers, offset_multipliers, row_scales, input_order,
    WIDTH: tl.constexpr, CODES: tl.constexpr, BITS: tl.constexpr, LEVELS: tl.constexpr, MORE_LEVELS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, SUBGROUP_SIZE: tl.constexpr, RUN: tl.constexpr, DEPTH: tl.constexpr,
    INPUTS: tl.constexpr, ROWS: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    row, column, live = _tile(rows, WIDTH, ROWS, DEPTH)
    source = tl.load(ids + row, row < rows, other=-1).to(tl.int64) - first_id
    inside = (source >= 0) & (source < table_rows)
    found = load_weights(
        values, high_bits, scales, offsets, multipliers, offset_multipliers, source, inside, tl.program_id(1) * DEPTH,
        tl.float32, WIDTH, CODES, BITS, LEVELS, MORE_LEVELS, GROUP_SIZE, SUBGROUP_SIZE, RUN, DEPTH, True, False,
    )  # fmt: skip
    if row_scales is not None:
        found *= tl.load(row_scales + source, inside, other=0)
    if input_order is not None:
        column = tl.load(input_order + column, column < WIDTH, other=-1)
    target, live = out + row * out_stride + column, live & (column >= 0) & (column < INPUTS)
    if ADD:
        found += tl.load(target, live).to(tl.float32)
    tl.store(target, found, live)


@triton.jit(do_not_specialize=["rows", "source_rows"])
def _gather_rows(
    out, out_stride, rows, x, x_stride, source_rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, column, live = _tile(rows, WIDTH, ROWS, COLUMNS)
    source = tl.load(source_rows + row, row < rows, other=0).to(tl.int64)
    tl.store(out + row * out_stride + column, tl.load(x + source * x_stride + column, live), live)


@triton.jit(do_not_specialize=["rows", "orders", "source_rows"])
def _gather_columns(
    out, out_stride, rows, x, x_stride, source_columns, orders, source_rows,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, live = _tile(rows, WIDTH, ROWS, COLUMNS)
    if orders is not None:
        source_columns += tl.load(orders + row, row < rows, other=0) * WIDTH
    source, source_row = tl.load(source_columns + column, column < WIDTH, other=-1), row
    if source_rows is not None:
        source_row = tl.load(source_rows + row, row < rows, other=0).to(tl.int64)
    found = tl.load(x + source_row * x_stride + source, live & (source >= 0) & (source < INPUTS), other=0)
    tl.store(out + row * out_stride + column, found, live)


@triton.jit(do_not_specialize=["rows"])
def _activate(
    out, out_stride, rows, inputs, input_stride, multiplier, multiplier_stride,
    KIND: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAP)
    row, column, live = _tile(rows, WIDTH, ROWS, COLUMNS)
    x = tl.load(inputs + row * input_stride + column, live).to(tl.float32)
    if KIND == "silu":
        y = x * tl.sigmoid(x)
    elif KIND == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2u)
    elif KIND == "relu2":
        y = tl.where(x < 0, 0, x * x)
    elif KIND == "softplus":
        y = softplus(x)
    elif KIND == "clamped_swiglu":
        x = tl.where(x > LIMIT, LIMIT, x)
        y = x * tl.sigmoid(x * ALPHA)
    elif KIND == "sigmoid":
        y = tl.sigmoid(x)
    else:
        tl.static_assert(KIND == "relu")
        y = tl.where(x < 0, 0, x)
    if multiplier is not None:
        factor = tl.load(multiplier + row * multiplier_stride + column, live).to(tl.float32)
        if KIND == "clamped_swiglu":
            factor = _clamped(factor, LIMIT) + 1
        y *= factor
    tl.store(out + row * out_stride + column, y, live)


@triton.jit(do_not_specialize=["rows"])
def _add(
    out, out_stride, rows, x, x_stride, y, y_stride, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, column, live = _tile(rows, WIDTH, ROWS, COLUMNS)
    first, second = tl.load(x + row * x_stride + column, live), tl.load(y + row * y_stride + column, live)
    tl.store(out + row * out_stride + column, first.to(tl.float32) + second.to(tl.float32), live)


@triton.jit
def softplus(x):
    """For a small e, log(1 + e) would lose the digits that its series keeps."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0) + tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))


@triton.jit
def capped(x, cap):
    """cap * tanh(x / cap). Triton has no tanh on every chip, and tanh(u) is 2 * sigmoid(2u) - 1."""
    return cap * (2 * tl.sigmoid(x * (2 / cap)) - 1)


@triton.jit(do_not_specialize=["rows"])
def _soft_cap(out, stride, rows, cap, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, live = _tile(rows, WIDTH, ROWS, COLUMNS)
    target = out + row * stride + column
    tl.store(target, capped(tl.load(target, live).to(tl.float32), cap), live)


@triton.jit
def _clamped(x, limit):
    """NaN stays NaN."""
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit(do_not_specialize=["rows"])
def _clamp(out, stride, rows, limit, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, live = _tile(rows, WIDTH, ROWS, COLUMNS)
    target = out + row * stride + column
    tl.store(target, _clamped(tl.load(target, live).to(tl.float32), limit), live)


@triton.jit(do_not_specialize=["rows", "row_factors"])
def _scale(out, stride, rows, factor, row_factors, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, live = _tile(rows, WIDTH, ROWS, COLUMNS)
    target = out + row * stride + column
    x = tl.load(target, live).to(tl.float32) * factor
    if row_factors is not None:
        x *= tl.load(row_factors + row, row < rows)
    tl.store(target, x, live)
