"""The matrix product for quantized weights, for experts, and for every weight when it must be batch-invariant.

The weight is the left operand, which tensor cores take from registers. So a quantized weight is widened there and never
goes back to memory, and a small batch pads only the right operand, which may be narrow.
"""

from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.triton import elementwise
from baton_engine.kernels.triton.chip import TILE_ELEMENTS, Chip, wait_for_inputs
from baton_engine.kernels.triton.linear_plan import ProductTile
from baton_engine.kernels.triton.weights import load_bytes, load_weights, weight_arguments, weight_constants
from baton_engine.kernels.weight import Weight
from baton_engine.sizes import ceil_div, power_of_two

BAND = tl.constexpr(8)  # row tiles that run side by side, so that they find each other's weights in the L2 cache
LARGEST_FP8 = tl.constexpr(448.0)


def linear(
    chip: Chip,
    out: Tensor,
    x: Tensor,
    weight: Weight,
    tile: ProductTile,
    expert_starts: Tensor | None = None,
    source_rows: Tensor | None = None,
) -> None:
    """With `expert_starts`, `weight` holds experts one below the other, and each multiplies its own run of the rows.

    With `source_rows`, row r of `out` is made from row `source_rows[r]` of x.
    """
    rows, outputs = out.shape
    if weight.input_order is not None:
        x = elementwise.gather_columns(chip, x, weight.input_order)
    x, input_scales = _to_fp8(chip, x) if tile.fp8 else (x, None)

    depth, scaling = tile.inputs, "weights"
    if weight.scales is None or (weight.scales.shape[1] == 1 and weight.encoding is None):
        scaling = "result"
    elif weight.encoding is None and weight.group_size % 32 == 0:
        depth, scaling = gcd(depth, weight.group_size), "tiles"
    stage_bytes = tile.rows * depth * x.element_size() + tile.outputs * depth * weight.values[0].nbytes // weight.width
    while 3 * stage_bytes > chip.shared_memory and depth > 32:  # With one stage, nothing would be loaded ahead.
        depth, stage_bytes = depth // 2, stage_bytes // 2

    row_tiles, experts = ceil_div(rows, tile.rows), 0 if expert_starts is None else len(expert_starts) - 1
    if experts:  # Each expert may end in a tile that is not full.
        row_tiles = min(rows, rows // tile.rows + experts)
    sums = out if tile.splits == 1 else x.new_empty(tile.splits * rows, outputs, dtype=torch.float32)
    chip.launch(
        _linear, (row_tiles * ceil_div(outputs, tile.outputs), tile.splits),
        sums, sums.stride(0), x, x.stride(0), input_scales, rows, row_tiles, expert_starts, experts, source_rows,
        *weight_arguments(weight), weight.row_scales, weight.bias, **weight_constants(weight, depth),
        OUTPUTS=outputs, INPUTS=x.shape[1], SCALING=scaling, EXPERTS=power_of_two(max(1, experts)),
        ROWS=tile.rows, COLUMNS=tile.outputs, SPLITS=tile.splits, CONVERTS_FP8=chip.converts_fp8,
        num_warps=tile.warps, num_stages=max(1, min(tile.stages, chip.shared_memory // stage_bytes - 1)),
        **chip.register_options,
    )  # fmt: skip
    if tile.splits > 1:
        chunk = TILE_ELEMENTS // 4
        chip.launch(
            _add_splits, (rows, ceil_div(outputs, chunk)), out, out.stride(0), sums, rows,
            OUTPUTS=outputs, SPLITS=tile.splits, CHUNK=chunk,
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
def _quantize_rows(
    values, scales, inputs, input_stride, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr
):
    wait_for_inputs(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    x = tl.load(inputs + row * input_stride + column, column < WIDTH, other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-30) / LARGEST_FP8
    tl.store(scales + row, scale)
    rounded = (x * (1 / scale)).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    tl.store(values + row * WIDTH + column, rounded, column < WIDTH)


@triton.jit(do_not_specialize=["rows", "row_tiles", "expert_starts", "experts", "source_rows"])
def _linear(
    out, out_stride, inputs, input_stride, input_scales, rows, row_tiles, expert_starts, experts, source_rows,
    values, high_bits, scales, offsets, multipliers, offset_multipliers, row_scales, bias,
    WIDTH: tl.constexpr, CODES: tl.constexpr, BITS: tl.constexpr, LEVELS: tl.constexpr, MORE_LEVELS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, SUBGROUP_SIZE: tl.constexpr, RUN: tl.constexpr, DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SCALING: tl.constexpr, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr, CONVERTS_FP8: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Split s sums its own part of the inputs, and writes to the rows of `out` from s * rows on.

    SCALING says what the scales multiply: the weights, the product of each tile, or the result.
    """
    band_tiles = BAND * tl.cdiv(OUTPUTS, COLUMNS)
    band, within = tl.program_id(0) // band_tiles * BAND, tl.program_id(0) % band_tiles
    height = tl.minimum(row_tiles - band, BAND)
    row_tile, split = band + within % height, tl.program_id(1)
    column = (within // height * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
    wait_for_inputs(OVERLAP)
    if expert_starts is None:
        output, first, stop = column, row_tile * ROWS, rows
    else:
        expert, first, stop = _find_expert(expert_starts, experts, row_tile, EXPERTS, ROWS)
        if expert >= experts:
            return
        output = expert.to(tl.int64) * OUTPUTS + column
    row = (first + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    live_row, live_column, source = row < stop, column < OUTPUTS, row
    if OUTPUTS % COLUMNS == 0:
        live_column = tl.full((COLUMNS, 1), True, tl.int1)
    if source_rows is not None:
        source = tl.load(source_rows + row, live_row, other=0).to(tl.int64)

    STEPS: tl.constexpr = (WIDTH + DEPTH * SPLITS - 1) // (DEPTH * SPLITS)
    RAGGED: tl.constexpr = STEPS * DEPTH * SPLITS != INPUTS
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in range(STEPS):
        start = (split * STEPS + step) * DEPTH
        at, live = start + tl.arange(0, DEPTH)[:, None], live_row
        if RAGGED:
            live = live_row & (at < INPUTS)
        x = tl.load(inputs + source * input_stride + at, live, other=0)
        if input_scales is not None:
            w = load_bytes(values, output, live_column, start, WIDTH, DEPTH, RAGGED).to(tl.float8e4nv, bitcast=True)
            x = x.to(tl.float8e4nv, bitcast=True)
        else:
            w = load_weights(
                values, high_bits, scales if SCALING == "weights" else None, offsets, multipliers, offset_multipliers,
                output, live_column, start, x.dtype, WIDTH, CODES, BITS, LEVELS, MORE_LEVELS, GROUP_SIZE, SUBGROUP_SIZE,
                RUN, DEPTH, RAGGED, CONVERTS_FP8,
            )  # fmt: skip
        if SCALING == "tiles":
            group = output * tl.cdiv(WIDTH, GROUP_SIZE) + tl.minimum(start, WIDTH - 1) // GROUP_SIZE
            total += tl.dot(w, x, input_precision="ieee") * tl.load(scales + group, live_column)
        else:
            total = tl.dot(w, x, total, input_precision="ieee")
    if scales is not None and SCALING == "result":
        total *= tl.load(scales + output, live_column)
    if row_scales is not None:
        total *= tl.load(row_scales + output, live_column)
    if input_scales is not None:
        total *= tl.load(input_scales + source, live_row)
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + output, live_column), 0)
    tl.store(out + (split * rows + row) * out_stride + column, total, live_row & live_column)


@triton.jit
def _find_expert(expert_starts, experts, row_tile, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """Tiles are dealt out expert by expert. Returns this one's expert, its first row, and the end of the expert's."""
    each = tl.arange(0, EXPERTS)
    firsts = tl.load(expert_starts + each, each < experts, other=0)
    stops = tl.load(expert_starts + each + 1, each < experts, other=0)
    tiles = tl.cdiv(stops - firsts, ROWS)
    tiles_up_to = tl.cumsum(tiles, 0)
    expert = tl.sum((tiles_up_to <= row_tile).to(tl.int32))
    first = tl.sum(tl.where(each == expert, firsts + (row_tile - tiles_up_to + tiles) * ROWS, 0))
    return expert, first, tl.sum(tl.where(each == expert, stops, 0))


@triton.jit(do_not_specialize=["rows"])
def _add_splits(
    out, out_stride, sums, rows, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, CHUNK: tl.constexpr, OVERLAP: tl.constexpr
):
    wait_for_inputs(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    total = tl.zeros((CHUNK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + (split * rows + row) * OUTPUTS + column, column < OUTPUTS)
    tl.store(out + row * out_stride + column, total, column < OUTPUTS)
