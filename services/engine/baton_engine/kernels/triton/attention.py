"""Paged attention with an online softmax on tensor cores, for any mix of prompts and decodes.

A program takes one tile of queries, which share a sequence and a KV head, through one split of their keys. Splits are
cut on the device from each tile's real range, and a second kernel merges them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.interface import AttentionMetadata, AttentionOptions
from baton_engine.kernels.reference.attention import PagedKV
from baton_engine.kernels.triton.attention_plan import ANY_ROWS, plan
from baton_engine.kernels.triton.chip import Chip
from baton_engine.kernels.triton.elementwise import capped
from baton_engine.kernels.triton.fp8 import as_bytes, widen
from baton_engine.sizes import ceil_div
from baton_shared.prefix import BLOCK_SIZE

BLOCK = tl.constexpr(BLOCK_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)  # Scores are kept in base 2, for which the chip has an instruction.
NO_KEY = tl.constexpr(2**31 - 1)
MERGED_ELEMENTS = 8192  # what one program of the merge holds in registers


def attention(
    chip: Chip,
    out: Tensor,
    q: Tensor,
    cache: PagedKV,
    view: AttentionMetadata,
    options: AttentionOptions,
    deterministic: bool,
) -> None:
    kv_heads, head_size = cache.keys.shape[2:]
    group = q.shape[1] // (kv_heads * head_size)
    for launch in plan(chip, view, kv_heads, group, head_size, q.element_size(), deterministic):
        tile, splits = launch.tile, launch.splits
        parts = launch.tiles * kv_heads * tile.queries * splits if splits > 1 else 1
        means, masses = (q.new_empty(parts * size, dtype=torch.float32) for size in (tile.columns, 1))
        common = (out, out.stride(0), means, masses, splits, view.query_starts, len(view.table_rows), launch.min_rows)
        shape = {"KV_HEADS": kv_heads, "GROUP": group, "HEAD_SIZE": head_size, "ONE_TILE": launch.max_rows != ANY_ROWS}
        shape |= {"QUERIES": tile.queries, "COLUMNS": tile.columns}
        chip.launch(
            _attend, (launch.tiles, kv_heads, splits), *common,
            q, q.stride(0), as_bytes(cache.keys), as_bytes(cache.values), view.block_table, view.block_table.stride(0),
            view.table_rows, view.key_starts, view.key_ends,
            float(options.scale), options.slopes, float(options.soft_cap) or None,
            **shape, KEYS=tile.keys, CONVERTS_FP8=chip.converts_fp8,
            num_warps=8 if tile.queries * tile.columns >= 128 * 128 else 4, num_stages=tile.stages,
        )  # fmt: skip
        if splits > 1:
            merged = max(1, MERGED_ELEMENTS // (launch.max_splits * tile.columns))
            grid = (launch.tiles, kv_heads, ceil_div(min(tile.queries, view.max_rows * group), merged))
            chip.launch(_merge, grid, *common, **shape, SPLITS=launch.max_splits, MERGED=merged)


@triton.jit
def _locate(query_starts, sequences, min_rows, ROWS: tl.constexpr, ONE_TILE: tl.constexpr):
    """This program's sequence, its first row, and its number of rows, which is not positive if it has no work."""
    if ONE_TILE:
        sequence = tl.program_id(0)
        first = tl.load(query_starts + sequence)
        count = tl.load(query_starts + sequence + 1) - first
        count = tl.where(count <= ROWS, count, 0)
    else:
        # The last rows of a prompt have the most keys, so they start first.
        tile = tl.num_programs(0) - 1 - tl.program_id(0)
        # The tiles of sequence s begin at query_starts[s] // ROWS + s, which leaves room for all and needs no scan.
        sequence, beyond = 0, sequences
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = tl.load(query_starts + middle) // ROWS + middle <= tile
            sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
        start, stop = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
        skipped = tile - start // ROWS - sequence
        first = start + skipped * ROWS
        count = tl.where((stop - start >= min_rows) & (skipped >= 0), tl.minimum(stop - first, ROWS), 0)
    return sequence, first, count


@triton.jit(
    do_not_specialize=[
        "splits", "query_starts", "sequences", "min_rows", "block_table", "table_stride", "table_rows", "key_starts",
        "key_ends",
    ]
)  # fmt: skip
def _attend(
    out, out_stride, means, masses, splits, query_starts, sequences, min_rows,
    queries, query_stride, keys, values, block_table, table_stride, table_rows, key_starts, key_ends,
    scale, slopes, soft_cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr, ONE_TILE: tl.constexpr,
    QUERIES: tl.constexpr, COLUMNS: tl.constexpr, KEYS: tl.constexpr, CONVERTS_FP8: tl.constexpr,
):  # fmt: skip
    sequence, first, count = _locate(query_starts, sequences, min_rows, QUERIES // GROUP, ONE_TILE)
    if count <= 0:
        return
    kv_head, split = tl.program_id(1), tl.program_id(2)
    query, column = tl.arange(0, QUERIES), tl.arange(0, COLUMNS)[None, :]
    row, head, live = (first + query // GROUP).to(tl.int64), kv_head * GROUP + query % GROUP, query < count * GROUP
    in_head, place = column < HEAD_SIZE, head[:, None] * HEAD_SIZE + column
    q = tl.load(queries + row[:, None] * query_stride + place, live[:, None] & in_head, other=0)
    starts, ends = tl.load(key_starts + row, live, other=0), tl.load(key_ends + row, live, other=0)
    table = block_table + tl.load(table_rows + sequence).to(tl.int64) * table_stride
    if slopes is not None:
        slope = tl.load(slopes + head)[:, None] * LOG2_E

    best = tl.full((QUERIES,), -1e30, tl.float32)  # finite, so that a row with no key yet never takes inf - inf
    mass = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, COLUMNS), tl.float32)
    # A key that no row sees may hold NaN, which a weight of zero would not cancel. So each round takes rows whose
    # ranges join up, and loads only their keys. Nearly always one round takes them all.
    waiting = tl.where(starts < ends, starts, NO_KEY)
    low = tl.min(waiting)
    while low != NO_KEY:
        taken = waiting <= tl.max(tl.where(waiting == low, ends, 0))
        limits = tl.where(taken, ends, 0)
        high = tl.max(limits)
        # Key tiles lie at absolute positions, so a row is summed alike whatever rows share its tile.
        share = tl.cdiv(tl.cdiv(high, KEYS) - low // KEYS, splits) * KEYS
        begin = low // KEYS * KEYS + split * share
        for start in range(begin, tl.minimum(begin + share, high), KEYS):
            j = start + tl.arange(0, KEYS)
            index = tl.load(table + j // BLOCK, j < high, other=0).to(tl.int64) * BLOCK + j % BLOCK
            offsets = (index[:, None] * KV_HEADS + kv_head) * HEAD_SIZE + column
            wanted = ((j >= low) & (j < high))[:, None] & in_head
            k = widen(tl.load(keys + offsets, wanted, other=0), q.dtype, CONVERTS_FP8)
            v = widen(tl.load(values + offsets, wanted, other=0), q.dtype, CONVERTS_FP8)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
            if soft_cap is not None:
                scores = capped(scores, soft_cap * LOG2_E)
            if slopes is not None:
                scores += slope * (j[None, :] - ends[:, None] + 1).to(tl.float32)
            scores = tl.where((j[None, :] >= starts[:, None]) & (j[None, :] < limits[:, None]), scores, -float("inf"))
            new_best = tl.maximum(best, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
            best, mass = new_best, mass * decay + tl.sum(weights, 1)
            total = tl.dot(weights.to(q.dtype), v, total * decay[:, None], input_precision="ieee")
        waiting = tl.where(taken, NO_KEY, waiting)
        low = tl.min(waiting)

    mean = total / tl.where(mass == 0, 1, mass)[:, None]
    if splits == 1:
        tl.store(out + row[:, None] * out_stride + place, mean, live[:, None] & in_head)
    else:
        part = ((tl.program_id(0) * KV_HEADS + kv_head) * QUERIES + query) * splits + split
        tl.store(masses + part, best + tl.log2(mass), live)
        tl.store(means + part[:, None] * COLUMNS + column, mean, (live & (mass != 0))[:, None])


@triton.jit(do_not_specialize=["splits", "query_starts", "sequences", "min_rows"])
def _merge(
    out, out_stride, means, masses, splits, query_starts, sequences, min_rows,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr, ONE_TILE: tl.constexpr,
    QUERIES: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr, MERGED: tl.constexpr,
):  # fmt: skip
    """For MERGED queries, weigh the mean value from each split by that split's mass, stored as its logarithm."""
    _, first, count = _locate(query_starts, sequences, min_rows, QUERIES // GROUP, ONE_TILE)
    if tl.program_id(2) * MERGED >= count * GROUP:
        return
    kv_head, query = tl.program_id(1), (tl.program_id(2) * MERGED + tl.arange(0, MERGED))[:, None]
    split, column, live = tl.arange(0, SPLITS)[None, :], tl.arange(0, COLUMNS)[None, :], query < count * GROUP
    part = ((tl.program_id(0) * KV_HEADS + kv_head) * QUERIES + query) * splits + split
    logarithms = tl.load(masses + part, live & (split < splits), other=-float("inf"))
    weights = tl.exp2(logarithms - tl.maximum(tl.max(logarithms, 1), -1e30)[:, None])
    mean = tl.load(means + part[:, :, None] * COLUMNS + column[:, None, :], (weights != 0)[:, :, None], other=0)
    mass = tl.sum(weights, 1)[:, None]
    merged = tl.sum(mean * (weights / tl.where(mass == 0, 1, mass))[:, :, None], 1)
    row, head = (first + query // GROUP).to(tl.int64), kv_head * GROUP + query % GROUP
    tl.store(out + row * out_stride + head * HEAD_SIZE + column, merged, live & (column < HEAD_SIZE))
