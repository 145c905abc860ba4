"""The product with an encoded weight, and the rounding of its inputs to 8 bits.

A work item of the product is a block of rows, which stays in the L2 cache, by one panel of the weight.
"""

from typing import NamedTuple

from baton_engine.kernels.cpu.language.byte_products import LARGEST_INPUT
from baton_engine.kernels.cpu.language.extension import FloatMatrix, Floats, Ints, Stored, primitive, subroutine
from baton_engine.kernels.cpu.language.integer_tile import (
    CHUNK_INPUTS,
    CORRECTION,
    NEGATED_SUM,
    PANEL_OUTPUTS,
    SCALE,
    Panel,
    accumulate_chunk,
    prefetches_per_chunk,
    tile_heights,
)
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.values import F32, I8, I32, I64, Pointer, Value, loop
from baton_engine.kernels.cpu.language.vectors import absolute, load, multiply_add, reduce_max, reduce_sum, store
from baton_engine.kernels.cpu.operations.integer_weights import IntegerWeight
from baton_engine.sizes import ceil_div

TILE_ROWS = tile_heights()[-1]
ROW_BLOCK_BYTES = 512 << 10
PREFETCH_DISTANCE_BYTES = 4096
ROUNDED_ROWS_PER_ITEM = 4
SMALLEST_ABSMAX = 1e-30  # dividing by less could overflow


class IntegerLinearArgs(NamedTuple):
    out: FloatMatrix
    x: FloatMatrix  # what `round_to_int8` wrote: each row's first record
    step_stride: int  # the words from one of a row's records to its next
    rows: int
    item_rows: int
    bias: Floats
    values: Stored
    panel_bytes: int
    multipliers_at: int
    codes_at: int
    group_shift: int
    subgroup_shift: int
    table: Ints
    row_scales: Floats
    chunks: int
    outputs: int


def rows_per_item(rows: int, weight: IntegerWeight) -> int:
    """Rows are split evenly. An item has at least 4 tiles, since each item reads its panel from memory again."""
    tiles, row_bytes = ceil_div(rows, TILE_ROWS), 4 * weight.width // weight.layout.step * weight.layout.record_words
    items = ceil_div(tiles, max(4, ROW_BLOCK_BYTES // (row_bytes * TILE_ROWS)))
    return ceil_div(tiles, items) * TILE_ROWS


@subroutine
def _multiply(
    rows: Value,
    totals: Pointer,
    x: Pointer,
    step_stride: Value,
    values: Pointer,
    panel_at: Value,
    multipliers_at: Value,
    codes_at: Value,
    group_shift: Value,
    subgroup_shift: Value,
    table: Pointer,
    chunks: Value,
    prefetch_at: Value,
    prefetch_bytes: Value,
) -> None:
    """One tile of the product. It fetches `prefetch_bytes` of the weight meanwhile, at an even pace."""
    panel = Panel(values.plus_bytes(panel_at), multipliers_at, codes_at, group_shift, subgroup_shift, table)
    builder, count = rows.builder, prefetches_per_chunk(panel.layout)
    chunk_bytes = (prefetch_bytes + chunks - 1) // chunks
    gap = (chunk_bytes + (count - 1)) // count
    done, least = builder.append_basic_block(), 1
    switch = builder.switch(rows.raw, done)
    for height in tile_heights():
        case = builder.append_basic_block()
        for served in range(least, height + 1):
            switch.add_case(I64(served), case)
        builder.position_at_end(case)
        for at in range(0, height * PANEL_OUTPUTS, LANES):
            (totals + at).write(rows.vector([0.0] * LANES))
        with loop(rows.integer(0), chunks) as chunk:
            upcoming = values.plus_bytes(prefetch_at + chunk * chunk_bytes)
            for _ in range(count):
                upcoming.prefetch()
                upcoming = Pointer(builder, upcoming.plus_bytes(gap).opaque().raw, "int8")
            accumulate_chunk(totals, height, x, step_stride, panel, chunk)
        builder.branch(done)
        least = height + 1
    builder.position_at_end(done)


def integer_linear(args: IntegerLinearArgs, item: int, scratch: Floats) -> None:
    row_item, panel = divmod(item, (args.outputs + PANEL_OUTPUTS - 1) // PANEL_OUTPUTS)
    first, column, panel_at = row_item * args.item_rows, panel * PANEL_OUTPUTS, panel * args.panel_bytes
    rows = min(args.item_rows, args.rows - first)
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    # One tile is bound by memory, and fetches just ahead of its own reads. Several each fetch a part of the next panel.
    distance = args.codes_at + PREFETCH_DISTANCE_BYTES if tiles == 1 else args.panel_bytes
    share = args.panel_bytes // tiles
    for tile in range(tiles):
        row, count = first + tile * TILE_ROWS, min(TILE_ROWS, rows - tile * TILE_ROWS)
        _multiply(
            rows=count,
            totals=scratch,
            x=args.x[row],
            step_stride=args.step_stride,
            values=args.values,
            panel_at=panel_at,
            multipliers_at=args.multipliers_at,
            codes_at=args.codes_at,
            group_shift=args.group_shift,
            subgroup_shift=args.subgroup_shift,
            table=args.table,
            chunks=args.chunks,
            prefetch_at=panel_at + distance + tile * share,
            prefetch_bytes=share,
        )
        for index in range(2 * count):
            at = column + (index & 1) * LANES
            result = multiply_add(load(scratch + index * LANES), load(args.row_scales + at), load(args.bias + at))
            store(args.out[row + (index >> 1)] + at, result, args.outputs - at)


class RoundArgs(NamedTuple):
    out: FloatMatrix  # each row's first record
    step_stride: int
    x: FloatMatrix
    rows: int
    source_rows: Ints  # the row of x that each row is rounded from
    has_source_rows: bool
    input_orders: Ints  # [orders, width]
    num_orders: int
    order_starts: Ints  # if there are several orders, as for experts: the first row that takes each
    inputs: int
    width: int
    step: int
    zero_point: int


@primitive()
def _write_record(record: Pointer, zero_point: Value, *vectors: Value) -> None:
    # Compared as integers, magnitudes keep their order, and NaN is above infinity.
    magnitudes = [absolute(vector).convert("bitcast", I32) for vector in vectors]
    bits = reduce_max(magnitudes[0].clamp_min(magnitudes[-1]))
    absmax = bits.convert("bitcast", F32).clamp_min(SMALLEST_ABSMAX)
    # An integer has no NaN or infinity, so either of those makes the scale NaN.
    scale = absmax * (1 / LARGEST_INPUT) + absmax * 0.0
    factor, magic = absmax.new(F32(LARGEST_INPUT)) / absmax, 1.5 * 2**23
    # The addition rounds to an integer, and leaves it in the low bits.
    rounded = [(vector * factor + magic).convert("bitcast", I32) - 0x4B400000 for vector in vectors]
    for index, integers in enumerate(rounded):
        (record + index * (LANES // 4)).write(integers.convert("trunc", I8))
    total, extras = reduce_sum(sum(rounded[1:], rounded[0])), record + len(vectors) * (LANES // 4)
    (extras + SCALE).write(scale)
    (extras + NEGATED_SUM).write((total * -1).convert("sitofp", F32) * scale)
    (extras + CORRECTION).write(total * (zero_point * -1).convert("trunc", I32))


def round_to_int8(args: RoundArgs, item: int, scratch: Floats) -> None:
    """Each step of a row has a scale of its own, so a value is off by at most 1 / 254 of the largest in its step."""
    for row in range(item * ROUNDED_ROWS_PER_ITEM, min((item + 1) * ROUNDED_ROWS_PER_ITEM, args.rows)):
        x, inputs = args.x[args.source_rows[row] if args.has_source_rows else row], args.inputs
        if args.num_orders:
            order = args.input_orders
            for later in range(1, args.num_orders):
                if args.order_starts[later] <= row:
                    order += args.width
            for column in range(args.width):
                scratch[column] = x[order[column]] if 0 <= order[column] < inputs else 0.0
            x, inputs = scratch, args.width
        record, at = args.out[row], 0
        while at < args.width:
            if args.step == CHUNK_INPUTS:
                second = load(x + at + LANES, inputs - at - LANES)
                _write_record(record, args.zero_point, load(x + at, inputs - at), second)
            else:
                _write_record(record, args.zero_point, load(x + at, inputs - at))
            record += args.step_stride
            at += args.step
