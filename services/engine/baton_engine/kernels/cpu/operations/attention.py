"""Paged attention. A work item is one KV head by a few rows of one sequence, with all the query heads that share it.

Keys are taken in spans at absolute positions, with a running softmax, and each row takes only the keys of its own
range, in order. So a row's arithmetic is the same whichever rows share its item, in prefill and in decode.
A "query" here is one head of one row.
"""

import math
from typing import NamedTuple

from baton_engine.kernels.cpu.language.extension import (
    FloatMatrix,
    Floats,
    IntMatrix,
    Ints,
    Stored,
    inline,
    subroutine,
)
from baton_engine.kernels.cpu.language.processor import CACHE_LINE, LANES
from baton_engine.kernels.cpu.language.tile import TILE_ROWS, Lookahead, Tile, for_tiles
from baton_engine.kernels.cpu.language.values import Address, Value, loop
from baton_engine.kernels.cpu.language.vectors import (
    LOG2_E,
    as_ints,
    at_least,
    counting,
    exp2,
    first_lanes,
    largest,
    load,
    multiply_add,
    prefetch,
    splat,
    store,
    total,
    where,
)
from baton_engine.kernels.cpu.operations.pool import padded
from baton_shared.prefix import BLOCK_SIZE

SPAN = 128  # keys
SCORES = SPAN + 2 * LANES  # floats for each query's scores: a tile may write a block past the span
AHEAD = SPAN // BLOCK_SIZE  # blocks


class Attention(NamedTuple):
    out: FloatMatrix
    q: FloatMatrix
    pool: Stored
    query_starts: Ints
    table_rows: Ints
    block_table: IntMatrix
    key_starts: Ints
    key_ends: Ints
    slopes: Floats
    has_slopes: bool
    sequences: int
    rows: int
    item_rows: int
    blocks: int
    group: int  # query heads for each KV head
    head_size: int
    window: int
    scale: float


def rows_per_item(group: int) -> int:
    return max(1, 4 * TILE_ROWS // group)


def scratch_floats(group: int, head_size: int) -> int:
    return rows_per_item(group) * (group * (2 * padded(head_size) + SCORES + 3 * LANES) + 2)


@subroutine
def _score(
    count: Value,
    scores: Address,
    queries: Address,
    width: Value,
    keys: Address,
    gap: Value,
    head_size: Value,
    to_values: Value,
) -> None:
    """The scores for two blocks of keys. Meanwhile their values are fetched."""

    def emit(tile: Tile) -> None:
        ahead = Lookahead(keys + to_values, gap, count.integer(CACHE_LINE))
        tile.accumulate(queries, width, keys, gap, head_size, ahead)
        tile.store(scores, count.integer(SCORES))

    for_tiles(count, emit)


@subroutine
def _weigh(
    count: Value,
    sums: Address,
    sums_stride: Value,
    weights: Address,
    values: Address,
    gap: Value,
    table: Address,
    area: Value,
    start: Value,
    end: Value,
    last_block: Value,
    to_values: Value,
) -> None:
    """Add the weighted values of keys `start` to `end`, for two vectors of columns, and fetch later keys."""

    def offset_of(block: Value) -> Value:
        return (table + block).read().convert("sext", block.raw.type) * area

    def emit(tile: Tile) -> None:
        tile.load(sums, sums_stride)
        with loop(start & -BLOCK_SIZE, end, BLOCK_SIZE) as edge:
            first, block = edge.at_least(start), edge // BLOCK_SIZE
            here, later = offset_of(block), offset_of((block + AHEAD).at_most(last_block))
            panel, depth = values + here + (first - edge) * LANES, (edge + BLOCK_SIZE).at_most(end) - first
            ahead = Lookahead(panel + (later - here - to_values), gap, count.integer(CACHE_LINE))
            tile.accumulate(weights + first, count.integer(SCORES), panel, gap, depth, ahead)
        tile.store(sums, sums_stride)

    for_tiles(count, emit)


@inline
def _sequence_of(op: Attention, row: int) -> int:
    """The last sequence that starts at or before `row`."""
    low, high = 0, op.sequences
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if op.query_starts[middle] <= row else (low, middle)
    return low


@inline
def _soften(scores: Floats, start: int, end: int, state: Floats, sums: Floats, width: int) -> None:
    """Turn a query's scores into weights. `state` is a vector of its highest score so far, then one of total weight."""
    first, last = start & -LANES, (end - 1) & -LANES
    if first < start:
        store(scores + first, where(first_lanes(start - first), -math.inf, load(scores + first)))
    if end < last + LANES:
        store(scores + last, where(first_lanes(end - last), load(scores + last), -math.inf))
    peak = before = load(state)
    for at in range(first, end, LANES):
        peak = at_least(peak, load(scores + at))
    peak = splat(largest(peak))
    decay = exp2(before - peak)
    weight = load(state + LANES) * decay
    for at in range(first, end, LANES):
        weights = exp2(load(scores + at) - peak)
        store(scores + at, weights)
        weight += weights
    store(state, peak)
    store(state + LANES, weight)
    for at in range(0, width, LANES):
        store(sums + at, load(sums + at) * decay)


def attention(op: Attention, item: int, scratch: Floats) -> None:
    """There is an item for every row, since only the tensors say where sequences start. Most return at once."""
    kv_head, first_row = divmod(item, op.rows)
    sequence = _sequence_of(op, first_row)
    rows = min(op.item_rows, op.query_starts[sequence + 1] - first_row)
    if rows <= 0 or first_row < op.query_starts[sequence] or (first_row - op.query_starts[sequence]) % op.item_rows:
        return
    group, size, width = op.group, op.head_size, padded(op.head_size)
    count, sums_stride, area = rows * group, width + LANES, width * BLOCK_SIZE
    table, to_values = op.block_table[op.table_rows[sequence]], op.blocks * area
    keys = op.pool + 2 * kv_head * to_values

    queries = scratch
    sums = queries + count * width
    states = sums + count * sums_stride
    span_scores = states + count * 2 * LANES
    starts, ends = as_ints(span_scores + count * SCORES), op.key_ends + first_row

    lowest, highest, shared_start, shared_end = 1 << 31, 0, 0, 1 << 31
    for row in range(rows):
        starts[row] = max(op.key_starts[first_row + row], ends[row] - op.window if op.window else 0)
        shared_start, shared_end = max(shared_start, starts[row]), min(shared_end, ends[row])
        if starts[row] < ends[row]:
            lowest, highest = min(lowest, starts[row]), max(highest, ends[row])
    last_block = (highest - 1) // BLOCK_SIZE
    for block in range(lowest // BLOCK_SIZE, min(lowest // BLOCK_SIZE + AHEAD, last_block + 1)):
        prefetch(keys + table[block] * area, area)
    for query in range(count):
        q = op.q[first_row + query // group] + (kv_head * group + query % group) * size
        for at in range(0, width, LANES):
            store(queries + query * width + at, load(q + at, size - at) * (op.scale * LOG2_E))
            store(sums + query * sums_stride + at, splat(0.0))
        store(sums + query * sums_stride + width, splat(0.0))
        store(states + query * 2 * LANES, splat(-math.inf))
        store(states + query * 2 * LANES + LANES, splat(0.0))

    for span in range(lowest & -SPAN, highest, SPAN):
        low, high, scores = max(span, lowest), min(span + SPAN, highest), span_scores + -span
        for key in range(low & -BLOCK_SIZE, high, 2 * BLOCK_SIZE):
            here = table[key // BLOCK_SIZE] * area
            gap = table[min(key // BLOCK_SIZE + 1, last_block)] * area - here
            for query in range(0, count, TILE_ROWS):
                tile = min(TILE_ROWS, count - query)
                _score(
                    tile,
                    scores + query * SCORES + key,
                    queries + query * width,
                    width,
                    keys + here,
                    gap,
                    size,
                    to_values,
                )

        for row in range(rows):
            start, end = max(low, starts[row]), min(high, ends[row])
            for head in range(group if start < end else 0):
                query = row * group + head
                own = scores + query * SCORES
                if op.has_slopes:
                    slope = op.slopes[kv_head * group + head] * LOG2_E
                    for at in range(start & -LANES, end, LANES):
                        store(own + at, multiply_add(counting(at - ends[row] + 1), slope, load(own + at)))
                _soften(own, start, end, states + query * 2 * LANES, sums + query * sums_stride, width)

        # A weight of zero would not cancel a NaN, so the rows share a pass over only the keys that they all see.
        # In order: each row's keys before those, the shared keys, and each row's keys after them.
        shared_low = min(max(shared_start, low), high)
        shared_high = max(min(shared_end, high), shared_low)
        for part in range(-rows, rows + 1):
            row = abs(part) - 1
            first, stop, start, end = 0, count, shared_low, shared_high
            if part:
                first, stop = row * group, (row + 1) * group
                start = max(starts[row], low if part < 0 else shared_high)
                end = min(ends[row], shared_low if part < 0 else high)
            for column in range(0, width if start < end else 0, 2 * LANES):
                values = keys + to_values + column * BLOCK_SIZE
                gap = LANES * BLOCK_SIZE if column + LANES < width else 0  # an odd vector goes twice, once to padding
                for query in range(first, stop, TILE_ROWS):
                    _weigh(
                        min(TILE_ROWS, stop - query), sums + query * sums_stride + column, sums_stride,
                        scores + query * SCORES, values, gap, table, area, start, end, last_block, to_values,
                    )  # fmt: skip

    for query in range(count):
        row = query // group
        out = op.out[first_row + row] + (kv_head * group + query % group) * size
        factor = 1 / total(load(states + query * 2 * LANES + LANES)) if starts[row] < ends[row] else 0.0
        for at in range(0, size, LANES):
            store(out + at, load(sums + query * sums_stride + at) * factor, size - at)
