"""Paged attention with an online softmax on tensor cores, for any mix of prompts and decodes.

A program takes one tile of queries, which share a sequence and a KV head, through one split of their keys. The splits
are cut on the device, by each sequence's real number of keys, so one long context among short ones is spread over the
whole chip, also in a captured step. A second kernel merges the results of the tiles that were split.

A latent cache has one KV head, so its query heads are cut into groups, which take the place of KV heads. A key's
latent is loaded once and serves as its value too; the columns before it take a second, narrow product.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.interface import AttentionMetadata, AttentionOptions
from baton_engine.kernels.reference.attention import PagedKV
from baton_engine.kernels.triton.attention_plan import latent_group, plan
from baton_engine.kernels.triton.chip import Chip, wait_for_inputs
from baton_engine.kernels.triton.elementwise import capped
from baton_engine.kernels.triton.fp8 import as_bytes, widen
from baton_engine.sizes import ceil_div, power_of_two
from baton_shared.prefix import BLOCK_SIZE

BLOCK = tl.constexpr(BLOCK_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)  # Scores are kept in base 2, for which the chip has an instruction.
NO_KEY = tl.constexpr(2**31 - 1)
MERGED_ELEMENTS = 8192  # what one program of the merge holds in registers
# `_attend` leaves `_merge` the number of split tiles, and then for each its first row, rows, first part and splits.
MERGE_FIELDS = tl.constexpr(4)


def attention(
    chip: Chip,
    out: Tensor,
    q: Tensor,
    cache: PagedKV,
    metadata: AttentionMetadata,
    options: AttentionOptions,
    deterministic: bool,
) -> None:
    heads, sequences, table = q.shape[1] // cache.head_size, len(metadata.table_rows), metadata.block_table
    group = latent_group(heads) if cache.latent_size else heads // cache.keys.shape[2]
    kv_heads, values = heads // group, None if cache.values is None else as_bytes(cache.values)
    for launch in plan(chip, metadata, kv_heads, group, cache, q.element_size(), deterministic):
        tile, policy = launch.tile, launch.policy
        # A tile that is split has more than one share of keys, so it has fewer than twice as many parts as shares.
        parts = max(1, 2 * launch.shares * kv_heads * tile.queries)
        means, masses = (q.new_empty(parts * size, dtype=torch.float32) for size in (tile.columns, 1))
        merges = q.new_empty(1 + MERGE_FIELDS.value * launch.shares, dtype=torch.int32)
        results = (out, out.stride(0), means, masses, merges)
        shape = {"KV_HEADS": kv_heads, "GROUP": group, "VALUE_SIZE": cache.value_size, "MAX_SPLITS": policy.max_splits}
        shape |= {"QUERIES": tile.queries, "COLUMNS": tile.columns}
        chip.launch(
            _attend, (kv_heads, launch.programs), *results,
            metadata.query_starts, sequences, launch.min_rows, launch.max_rows, launch.shares,
            q, q.stride(0), as_bytes(cache.keys), values, cache.keys.stride(0),
            table, table.stride(0), metadata.table_rows, metadata.key_starts, metadata.key_ends,
            float(options.scale), options.slopes, float(options.soft_cap) or None, options.sinks,
            options.distance_bias, 0 if options.distance_bias is None else options.distance_bias.shape[1] // 2,
            **shape, HEAD_SIZE=cache.head_size, ROTARY_COLUMNS=tile.rotary_columns,
            KEYS=tile.keys, MIN_SPLIT_KEYS=policy.min_keys,
            SEQUENCES=power_of_two(max(sequences, len(table) + 1)), CONVERTS_FP8=chip.converts_fp8,
            num_warps=tile.warps, num_stages=tile.stages, **chip.register_options,
        )  # fmt: skip
        if launch.shares:
            width = min(tile.columns, MERGED_ELEMENTS // policy.max_splits)
            merged = MERGED_ELEMENTS // (policy.max_splits * width)
            queries = min(tile.queries, metadata.max_rows * group)
            grid = (kv_heads * tile.columns // width, min(launch.shares, launch.tiles), ceil_div(queries, merged))
            chip.launch(_merge, grid, *results, **shape, MERGED=merged, WIDTH=width)


@triton.jit
def _count_splits(
    query_starts, key_starts, key_ends, sequences, min_rows, max_rows, shares,
    SEQUENCES: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, MIN_SPLIT_KEYS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """For each sequence, its number of query tiles in this launch, and the number of splits of each of them."""
    sequence = tl.arange(0, SEQUENCES)
    first = tl.load(query_starts + sequence, sequence < sequences, other=0)
    stop = tl.load(query_starts + sequence + 1, sequence < sequences, other=0)
    served = (stop - first >= min_rows) & (stop - first <= max_rows)
    tiles = tl.where(served, tl.cdiv(stop - first, ROWS), 0)
    splits = tl.full((SEQUENCES,), 1, tl.int32)
    if MAX_SPLITS > 1:
        # This only balances the work. Each program cuts its own range from the keys that its rows really see.
        keys = tl.load(key_ends + stop - 1, served, other=0) - tl.load(key_starts + first, served, other=0)
        key_tiles = tl.cdiv(tl.maximum(keys, 0), KEYS)
        share = tl.maximum(tl.cdiv(tl.sum(tiles * key_tiles), tl.maximum(shares, 1)), tl.cdiv(MIN_SPLIT_KEYS, KEYS))
        splits = tl.minimum(tl.maximum(tl.cdiv(key_tiles, share), 1), tl.where(shares > 0, MAX_SPLITS, 1))
    return tiles, splits


@triton.jit(
    do_not_specialize=[
        "query_starts", "sequences", "min_rows", "max_rows", "shares", "block_table", "table_stride", "table_rows",
        "key_starts", "key_ends",
    ]
)  # fmt: skip
def _attend(
    out, out_stride, means, masses, merges, query_starts, sequences, min_rows, max_rows, shares,
    queries, query_stride, keys, values, block_stride, block_table, table_stride, table_rows, key_starts, key_ends,
    scale, slopes, soft_cap, sinks, distance_bias, zero_distance,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, VALUE_SIZE: tl.constexpr, MAX_SPLITS: tl.constexpr,
    QUERIES: tl.constexpr, COLUMNS: tl.constexpr, HEAD_SIZE: tl.constexpr, ROTARY_COLUMNS: tl.constexpr,
    KEYS: tl.constexpr, MIN_SPLIT_KEYS: tl.constexpr, SEQUENCES: tl.constexpr, CONVERTS_FP8: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    # Programs are dealt out by sequence, then by tile, then by split.
    ROWS: tl.constexpr = QUERIES // GROUP
    kv_head, program = tl.program_id(0), tl.program_id(1)
    all_tiles, all_splits = _count_splits(
        query_starts, key_starts, key_ends, sequences, min_rows, max_rows, shares,
        SEQUENCES, ROWS, KEYS, MIN_SPLIT_KEYS, MAX_SPLITS,
    )  # fmt: skip
    wait_for_inputs(OVERLAP)  # The metadata above comes from the host, and not from a kernel.
    split_tiles = tl.where(all_splits > 1, all_tiles, 0)
    if (kv_head == 0) & (program == 0):
        tl.store(merges, tl.sum(split_tiles))
    earlier = tl.cumsum(all_tiles * all_splits, 0) <= program
    sequence = tl.sum(earlier.to(tl.int32))
    if sequence >= sequences:
        return
    splits = tl.sum(tl.where(tl.arange(0, SEQUENCES) == sequence, all_splits, 0))
    within = program - tl.sum(tl.where(earlier, all_tiles * all_splits, 0))
    tile, split = within // splits, within % splits
    # The last rows of a prompt have the most keys, so its tiles are counted from the end, and those start first.
    stop = tl.load(query_starts + sequence + 1) - tile * ROWS
    first = tl.maximum(stop - ROWS, tl.load(query_starts + sequence))
    first_part = 0
    if splits > 1:
        first_part = tl.sum(tl.where(earlier, split_tiles * all_splits, 0)) + tile * splits
        if (kv_head == 0) & (split == 0):
            merge = merges + 1 + MERGE_FIELDS * (tl.sum(tl.where(earlier, split_tiles, 0)) + tile)
            tl.store(merge, first)
            tl.store(merge + 1, stop - first)
            tl.store(merge + 2, first_part)
            tl.store(merge + 3, splits)

    query, column = tl.arange(0, QUERIES), tl.arange(0, COLUMNS)[None, :]
    row, head = (first + query // GROUP).to(tl.int64), kv_head * GROUP + query % GROUP
    live, in_head = query < (stop - first) * GROUP, column < VALUE_SIZE
    ROTARY: tl.constexpr = HEAD_SIZE - VALUE_SIZE  # the columns before a latent; 0 in any other cache
    own_queries = queries + (row * query_stride + head * HEAD_SIZE)[:, None]
    q = tl.load(own_queries + ROTARY + column, live[:, None] & in_head, other=0)
    if values is None:
        rotary_column = tl.arange(0, ROTARY_COLUMNS)[None, :]
        q_rotary = tl.load(own_queries + rotary_column, live[:, None] & (rotary_column < ROTARY), other=0)
    starts, ends = tl.load(key_starts + row, live, other=0), tl.load(key_ends + row, live, other=0)
    table = block_table + tl.load(table_rows + sequence).to(tl.int64) * table_stride
    if slopes is not None:
        slope = tl.load(slopes + head)[:, None] / scale
    if distance_bias is not None:
        biases = distance_bias + (2 * head + 1) * zero_distance - (row - tl.load(query_starts + sequence))

    best = tl.full((QUERIES,), -1e30, tl.float32)  # finite, so that a row with no key yet never takes inf - inf
    mass = tl.zeros((QUERIES,), tl.float32)
    if sinks is not None:  # The first split takes the sink, as a key whose value is zero.
        best = tl.where(split == 0, tl.load(sinks + head) * LOG2_E, best)
        mass = tl.where(split == 0, 1, mass)
    total = tl.zeros((QUERIES, COLUMNS), tl.float32)
    # A key that no row sees may hold NaN, which a weight of zero would not cancel. So each round takes rows whose
    # ranges join up, and loads only their keys. Nearly always one round takes them all.
    waiting = tl.where(starts < ends, starts, NO_KEY)
    low = tl.min(waiting)
    while low != NO_KEY:
        taken = waiting <= tl.max(tl.where(waiting == low, ends, 0))
        limits = tl.where(taken, ends, 0)
        high = tl.max(limits)
        # Every row sees the keys between these two, so most tiles of a long prompt need no mask.
        common_start, common_end = tl.max(starts), tl.min(tl.where(live, limits, NO_KEY))
        # Key tiles lie at absolute positions, so a row is summed alike whatever rows share its tile.
        length = tl.cdiv(tl.cdiv(high, KEYS) - low // KEYS, splits) * KEYS
        begin = low // KEYS * KEYS + split * length
        for start in range(begin, tl.minimum(begin + length, high), KEYS):
            j = start + tl.arange(0, KEYS)
            wanted = (j >= low) & (j < high)
            block = tl.load(table + j // BLOCK, wanted, other=0).to(tl.int64)
            place = j[:, None] % BLOCK if values is None else j[:, None] % BLOCK * KV_HEADS + kv_head
            offsets = (block * block_stride)[:, None] + (place * HEAD_SIZE + ROTARY + column)
            k = widen(tl.load(keys + offsets, wanted[:, None] & in_head, other=0), q.dtype, CONVERTS_FP8)
            if values is None:
                offsets = (block * block_stride)[:, None] + (place * HEAD_SIZE + rotary_column)
                k_rotary = tl.load(keys + offsets, wanted[:, None] & (rotary_column < ROTARY), other=0)
                v, k_rotary = k, widen(k_rotary, q.dtype, CONVERTS_FP8)
                scores = tl.dot(q_rotary, tl.trans(k_rotary), input_precision="ieee")
            else:
                v = widen(tl.load(values + offsets, wanted[:, None] & in_head, other=0), q.dtype, CONVERTS_FP8)
                scores = None
            scores = tl.dot(q, tl.trans(k), scores, input_precision="ieee")  # The scale is applied with the exponent.
            if soft_cap is not None:
                scores = capped(scores, soft_cap / scale)
            if slopes is not None:
                scores += slope * (j[None, :] - ends[:, None] + 1).to(tl.float32)
            if distance_bias is not None:
                scores += tl.load(biases[:, None] + j[None, :], live[:, None] & wanted[None, :], other=0) / scale
            if (start < common_start) | (start + KEYS > common_end):
                seen = (j[None, :] >= starts[:, None]) & (j[None, :] < limits[:, None])
                scores = tl.where(seen, scores, -float("inf"))
            new_best = tl.maximum(best, tl.max(scores, 1) * (scale * LOG2_E))
            weights, decay = tl.exp2(scores * (scale * LOG2_E) - new_best[:, None]), tl.exp2(best - new_best)
            best, mass = new_best, mass * decay + tl.sum(weights, 1)
            total = tl.dot(weights.to(q.dtype), v, total * decay[:, None], input_precision="ieee")
        waiting = tl.where(taken, NO_KEY, waiting)
        low = tl.min(waiting)

    mean = total / tl.where(mass == 0, 1, mass)[:, None]
    if splits == 1:
        tl.store(out + (row * out_stride + head * VALUE_SIZE)[:, None] + column, mean, live[:, None] & in_head)
    else:
        part = ((first_part + split) * KV_HEADS + kv_head) * QUERIES + query
        tl.store(masses + part, best + tl.log2(mass), live)
        tl.store(means + part[:, None] * COLUMNS + column, mean, live[:, None])


@triton.jit(do_not_specialize=["merges"])
def _merge(
    out, out_stride, means, masses, merges,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, VALUE_SIZE: tl.constexpr, MAX_SPLITS: tl.constexpr,
    QUERIES: tl.constexpr, COLUMNS: tl.constexpr, MERGED: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """For WIDTH columns of MERGED queries, weigh each split's mean value by its mass, stored as a logarithm."""
    wait_for_inputs(OVERLAP)
    merge = merges + 1 + MERGE_FIELDS * tl.program_id(1)
    first, rows, first_part, splits = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2), tl.load(merge + 3)
    if (tl.program_id(1) >= tl.load(merges)) | (tl.program_id(2) * MERGED >= rows * GROUP):
        return
    kv_head, query = tl.program_id(0) % KV_HEADS, (tl.program_id(2) * MERGED + tl.arange(0, MERGED))[:, None]
    column = (tl.program_id(0) // KV_HEADS * WIDTH + tl.arange(0, WIDTH))[None, :]
    split, live = tl.arange(0, MAX_SPLITS)[None, :], query < rows * GROUP
    part, written = ((first_part + split) * KV_HEADS + kv_head) * QUERIES + query, live & (split < splits)
    logarithms = tl.load(masses + part, written, other=-float("inf"))
    mean = tl.load(means + part[:, :, None] * COLUMNS + column[:, None, :], written[:, :, None], other=0)
    weights = tl.exp2(logarithms - tl.maximum(tl.max(logarithms, 1), -1e30)[:, None])
    mass = tl.sum(weights, 1)[:, None]
    merged = tl.sum(mean * (weights / tl.where(mass == 0, 1, mass))[:, :, None], 1)
    row, head = (first + query // GROUP).to(tl.int64), kv_head * GROUP + query % GROUP
    tl.store(out + row * out_stride + head * VALUE_SIZE + column, merged, live & (column < VALUE_SIZE))
