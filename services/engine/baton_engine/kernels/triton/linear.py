"""The matrix product for 8-bit weights, for float32 logits, and for every weight when it must be batch-invariant.

An 8-bit weight is widened in registers, so it is read at half the cost and the activations lose nothing.
"""

from math import gcd
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.triton.chip import Chip
from baton_engine.kernels.triton.fp8 import as_bytes, widen
from baton_engine.kernels.weight import Weight
from baton_engine.sizes import ceil_div

BAND = tl.constexpr(8)  # row tiles that run side by side, so that they find each other's weights in the L2 cache


class Tile(NamedTuple):
    rows: int
    outputs: int
    input_bytes: int
    warps: int


FEW_ROWS = Tile(16, 32, 512, 4)  # narrow, so that a decode step has a program for every processor
SOME_ROWS = Tile(64, 64, 256, 4)
MANY_ROWS = Tile(128, 128, 128, 8)


def choose_tile(rows: int, deterministic: bool) -> Tile:
    """A tile's shape decides the instructions that sum it, so batch invariance allows only one."""
    if deterministic or FEW_ROWS.rows * 2 < rows <= MANY_ROWS.rows * 2:
        return SOME_ROWS
    return FEW_ROWS if rows < SOME_ROWS.rows else MANY_ROWS


def linear(chip: Chip, out: Tensor, x: Tensor, weight: Weight, deterministic: bool) -> None:
    tile = choose_tile(len(x), deterministic)
    depth = tile.input_bytes // x.element_size()
    if weight.scales is None or weight.scales.shape[1] == 1:
        scaling = "row"
    elif weight.group_size % 16 == 0:
        scaling, depth = "tile", gcd(depth, weight.group_size)
    else:
        scaling, depth = "element", 32
    stage_bytes = (tile.rows + tile.outputs) * depth * x.element_size()
    chip.launch(
        _linear, (ceil_div(len(x), tile.rows) * ceil_div(weight.outputs, tile.outputs),),
        out, out.stride(0), x, x.stride(0), as_bytes(weight.values), weight.scales, weight.bias, len(x),
        OUTPUTS=weight.outputs, INPUTS=weight.inputs, SCALING=scaling, GROUP_SIZE=weight.group_size,
        ROWS=tile.rows, COLUMNS=tile.outputs, DEPTH=depth, CONVERTS_FP8=chip.converts_fp8,
        num_warps=tile.warps, num_stages=min(4, chip.shared_memory // stage_bytes),
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _linear(
    out, out_stride, inputs, input_stride, weight, scales, bias, rows,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SCALING: tl.constexpr, GROUP_SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, CONVERTS_FP8: tl.constexpr,
):  # fmt: skip
    band_tiles = BAND * tl.cdiv(OUTPUTS, COLUMNS)
    first, within = tl.program_id(0) // band_tiles * BAND, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(rows, ROWS) - first, BAND)
    row = ((first + within % height) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (within // height * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    live_row, live_column = row < rows, column < OUTPUTS

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        at = start + tl.arange(0, DEPTH)
        live_x, live_w = live_row, live_column
        if INPUTS % DEPTH != 0:
            live_x, live_w = live_row & (at[None, :] < INPUTS), live_column & (at[:, None] < INPUTS)
        x = tl.load(inputs + row * input_stride + at[None, :], live_x, other=0)
        w = widen(tl.load(weight + column * INPUTS + at[:, None], live_w, other=0), x.dtype, CONVERTS_FP8)
        if SCALING == "row":
            total = tl.dot(x, w, total, input_precision="ieee")
        elif SCALING == "tile":
            factors = tl.load(scales + column * tl.cdiv(INPUTS, GROUP_SIZE) + start // GROUP_SIZE, live_column)
            total += tl.dot(x, w, input_precision="ieee") * factors
        else:
            group = column * tl.cdiv(INPUTS, GROUP_SIZE) + at[:, None] // GROUP_SIZE
            w = (w.to(tl.float32) * tl.load(scales + group, live_w, other=0)).to(x.dtype)
            total = tl.dot(x, w, total, input_precision="ieee")
    if scales is not None and SCALING == "row":
        total *= tl.load(scales + column, live_column)
    if bias is not None:
        total += tl.load(bias + column, live_column)
    tl.store(out + row * out_stride + column, total, live_row & live_column)
