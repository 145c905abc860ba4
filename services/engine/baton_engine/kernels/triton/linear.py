"""The matrix product for 8-bit weights, for few rows, and for every weight when it must be batch-invariant.

The weight is the left operand, which tensor cores take from registers. So an 8-bit weight is widened there and never
goes back to memory, and a small batch pads only the right operand, which may be narrow.
"""

from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.triton.chip import TILE_ELEMENTS, Chip
from baton_engine.kernels.triton.fp8 import as_bytes, widen
from baton_engine.kernels.weight import Weight
from baton_engine.sizes import ceil_div, power_of_two

BAND = tl.constexpr(8)  # row tiles that run side by side, so that they find each other's weights in the L2 cache
LARGEST_FP8 = tl.constexpr(448.0)


class ProductTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    splits: int = 1
    fp8: bool = False


def choose_tile(chip: Chip, rows: int, weight: Weight, deterministic: bool) -> ProductTile:
    if deterministic or 32 < rows <= 256:
        return ProductTile(64, 64, 128, 4, 4)
    return ProductTile(16, 32, 256, 4, 4) if rows < 64 else ProductTile(128, 128, 64, 8, 4)


def linear(chip: Chip, out: Tensor, x: Tensor, weight: Weight, deterministic: bool, tile=None) -> None:
    tile, rows, row_scales = tile or choose_tile(chip, len(x), weight, deterministic), len(x), None
    if tile.fp8:
        x, row_scales = _to_fp8(chip, x)
    depth = tile.inputs
    if weight.scales is None or weight.scales.shape[1] == 1:
        scaling = "row"
    elif weight.group_size % 16 == 0:
        scaling, depth = "tile", gcd(depth, weight.group_size)
    else:
        scaling, depth = "element", 32
    stage_bytes = (tile.rows * x.element_size() + tile.outputs * weight.values.element_size()) * depth
    sums = out if tile.splits == 1 else x.new_empty(tile.splits * rows, weight.outputs, dtype=torch.float32)
    chip.launch(
        _linear, (ceil_div(rows, tile.rows) * ceil_div(weight.outputs, tile.outputs), tile.splits),
        sums, sums.stride(0), x, x.stride(0), row_scales, as_bytes(weight.values), weight.scales, weight.bias, rows,
        OUTPUTS=weight.outputs, INPUTS=weight.inputs, SCALING=scaling, GROUP_SIZE=weight.group_size,
        ROWS=tile.rows, COLUMNS=tile.outputs, DEPTH=depth, SPLITS=tile.splits, CONVERTS_FP8=chip.converts_fp8,
        num_warps=tile.warps, num_stages=min(tile.stages, chip.shared_memory // stage_bytes),
    )  # fmt: skip
    if tile.splits > 1:
        chunk = TILE_ELEMENTS // 4
        chip.launch(
            _add_splits, (rows, ceil_div(weight.outputs, chunk)), out, out.stride(0), sums, rows,
            OUTPUTS=weight.outputs, SPLITS=tile.splits, CHUNK=chunk,
        )  # fmt: skip


def _to_fp8(chip: Chip, x: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes of x in e4m3, and the scale of each row."""
    values, scales = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(len(x), dtype=torch.float32)
    columns = power_of_two(x.shape[1])
    chip.launch(
        _quantize_rows, (len(x),), values, scales, x, x.stride(0),
        WIDTH=x.shape[1], COLUMNS=columns, num_warps=min(16, max(4, columns // 1024)),
    )  # fmt: skip
    return values, scales


@triton.jit(do_not_specialize=["scales"])
def _quantize_rows(values, scales, inputs, input_stride, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    x = tl.load(inputs + row * input_stride + column, column < WIDTH, other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-30) / LARGEST_FP8
    tl.store(scales + row, scale)
    tl.store(
        values + row * WIDTH + column, (x * (1 / scale)).to(tl.float8e4nv).to(tl.uint8, bitcast=True), column < WIDTH
    )


@triton.jit(do_not_specialize=["rows"])
def _linear(
    out, out_stride, inputs, input_stride, row_scales, weight, scales, bias, rows,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SCALING: tl.constexpr, GROUP_SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, CONVERTS_FP8: tl.constexpr,
):  # fmt: skip
    """Split s sums its own part of the inputs, and writes to the rows of `out` from s * rows on."""
    band_tiles = BAND * tl.cdiv(OUTPUTS, COLUMNS)
    first, within = tl.program_id(0) // band_tiles * BAND, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(rows, ROWS) - first, BAND)
    row = ((first + within % height) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    column = (within // height * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
    live_row, live_column = row < rows, column < OUTPUTS
    LENGTH: tl.constexpr = (INPUTS + DEPTH * SPLITS - 1) // (DEPTH * SPLITS) * DEPTH
    split = tl.program_id(1)

    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in range(LENGTH // DEPTH):
        start = split * LENGTH + step * DEPTH
        at = start + tl.arange(0, DEPTH)
        live_x, live_w = live_row, live_column
        if LENGTH * SPLITS != INPUTS:
            live_x, live_w = live_row & (at[:, None] < INPUTS), live_column & (at[None, :] < INPUTS)
        x = tl.load(inputs + row * input_stride + at[:, None], live_x, other=0)
        w = tl.load(weight + column * INPUTS + at[None, :], live_w, other=0)
        if row_scales is None:
            w = widen(w, x.dtype, CONVERTS_FP8)
        else:
            w, x = w.to(tl.float8e4nv, bitcast=True), x.to(tl.float8e4nv, bitcast=True)
        if SCALING == "row":
            total = tl.dot(w, x, total, input_precision="ieee")
        elif SCALING == "tile":
            group = tl.minimum(start, INPUTS - 1) // GROUP_SIZE
            factors = tl.load(scales + column * tl.cdiv(INPUTS, GROUP_SIZE) + group, live_column)
            total += tl.dot(w, x, input_precision="ieee") * factors
        else:
            group = column * tl.cdiv(INPUTS, GROUP_SIZE) + at[None, :] // GROUP_SIZE
            w = (w.to(tl.float32) * tl.load(scales + group, live_w, other=0)).to(x.dtype)
            total = tl.dot(w, x, total, input_precision="ieee")
    if scales is not None and SCALING == "row":
        total *= tl.load(scales + column, live_column)
    if row_scales is not None:
        total *= tl.load(row_scales + row, live_row)
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + column, live_column), 0)
    tl.store(out + (split * rows + row) * out_stride + column, total, live_row & live_column)


@triton.jit(do_not_specialize=["rows"])
def _add_splits(out, out_stride, sums, rows, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, CHUNK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    total = tl.zeros((CHUNK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + (split * rows + row) * OUTPUTS + column, column < OUTPUTS)
    tl.store(out + row * out_stride + column, total, column < OUTPUTS)
