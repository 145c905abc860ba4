"""Paged attention. A work item is one KV head by a few rows of one sequence, with all the query heads that share it.

Keys are taken in chunks at absolute positions, as `softmax` describes, and each row takes only the keys of its own
range, in order. So a row's arithmetic is the same whichever rows share its item, in prefill and in decode. Where
there are too few such items for the threads, each is split by its keys, and `merge_splits` then makes the results.
A "query" here is one head of one row.

A latent cache has one KV head, so its query heads are cut into groups, which take the place of KV heads. Its values
are columns of its keys, and are transposed into scratch a chunk at a time.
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
    reinterpret,
    subroutine,
)
from baton_engine.kernels.cpu.language.processor import CACHE_LINE, LANES
from baton_engine.kernels.cpu.language.tile import TILE_ROWS, Panels, Tile, dispatch_tiles
from baton_engine.kernels.cpu.language.values import I64, Pointer, Value, loop
from baton_engine.kernels.cpu.language.vectors import (
    LOG2_E,
    arange,
    as_ints,
    load,
    multiply_add,
    pad_to_lanes,
    prefetch,
    soft_cap,
    store,
    transpose,
)
from baton_engine.kernels.cpu.operations.softmax import (
    SUMS,
    find_highest,
    merge_partial,
    start_partial,
    weigh_scores,
    write_result,
)
from baton_engine.kernels.interface import MAX_HEAD_SIZE, MAX_LATENT_ROTARY
from baton_engine.sizes import ceil_div
from baton_shared.prefix import BLOCK_SIZE

CHUNK_KEYS = 256
# A constant distance between queries lets a tile address them all from one register.
QUERY_STRIDE = MAX_HEAD_SIZE + MAX_LATENT_ROTARY
SCORES_STRIDE = CHUNK_KEYS + 2 * LANES  # the floats for each query's scores; a tile may write a block past the chunk
PREFETCH_BLOCKS = CHUNK_KEYS // BLOCK_SIZE
CHUNK_TABLE_SIZE = pad_to_lanes(PREFETCH_BLOCKS)
ITEM_QUERIES = 4 * TILE_ROWS
MIN_LATENT_GROUP = 4  # every group reads and transposes the keys again
MAX_SPLIT_ROWS = 32  # A split step keeps a partial for each row, head and chunk.
MERGED_COLUMNS = 4 * LANES  # of one work item of `merge_splits`


class AttentionArgs(NamedTuple):
    out: FloatMatrix
    q: FloatMatrix
    cache: Stored
    query_starts: Ints
    table_rows: Ints
    block_table: IntMatrix
    key_starts: Ints
    key_ends: Ints
    sequences: int
    rows: int
    item_rows: int
    block_stride: int
    keys_to_values: int
    group: int  # query heads for each KV head
    head_size: int
    latent_size: int
    scale: float
    soft_cap: float
    slopes: Floats
    has_slopes: bool
    sinks: Floats
    has_sinks: bool
    distance_bias: FloatMatrix
    zero_distance: int  # its column for a row's own key; 0 if there is no such bias
    splits: int  # the work items that share the keys of a row
    partials: Floats  # if there are several: [chunks, KV heads, rows, group, `partial_floats`]
    heads: int


def rows_per_item(group: int) -> int:
    return max(1, ITEM_QUERIES // group)


def latent_group(heads: int, rows: int, threads: int) -> int:
    """The most query heads for an item that leave every thread some work. No result depends on this number."""
    most = min(ITEM_QUERIES, max(MIN_LATENT_GROUP, rows * heads // threads))
    return max(size for size in range(1, most + 1) if heads % size == 0)


def count_splits(rows: int, max_rows: int, heads: int, group: int, threads: int) -> int:
    """Threads with fewer than two items each would wait long for the last one. No result depends on this number."""
    items = ceil_div(rows, min(max_rows, rows_per_item(group))) * (heads // group)
    return ceil_div(2 * threads, items) if threads > 1 and rows <= MAX_SPLIT_ROWS else 1


@inline
def partial_floats(head_size: int) -> int:
    """A tile may write a vector past the sums."""
    return SUMS + pad_to_lanes(head_size) + LANES


def scratch_floats(group: int, head_size: int, latent_size: int) -> int:
    """Each query has its scaled copy, its merged partial, its chunk's partial and its scores.

    After those come the block table and the values of a latent cache's chunk.
    """
    width = pad_to_lanes(head_size)
    per_query = QUERY_STRIDE + 2 * partial_floats(head_size) + SCORES_STRIDE
    return rows_per_item(group) * group * per_query + (CHUNK_TABLE_SIZE + CHUNK_KEYS * width if latent_size else 0)


@subroutine
def _multiply_keys(
    count: Value,
    scores: Pointer,
    queries: Pointer,
    keys: Pointer,
    gap: Value,
    head_size: Value,
    upcoming: Pointer,
) -> None:
    """Write the scores of `count` queries for two blocks of keys, `gap` apart. `upcoming` is fetched meanwhile."""
    panels = Panels(keys, gap, head_size, prefetch=upcoming, prefetch_step=count.integer(CACHE_LINE))

    def emit(tile: Tile) -> None:
        tile.accumulate(queries, count.integer(QUERY_STRIDE), panels)
        tile.store(scores, count.integer(SCORES_STRIDE))

    dispatch_tiles(count, emit)


@subroutine
def _multiply_values(
    count: Value,
    sums: Pointer,
    sums_stride: Value,
    weights: Pointer,
    values: Pointer,
    gap: Value,
    table: Pointer,
    block_stride: Value,
    start: Value,
    end: Value,
    upcoming: Pointer,
    upcoming_table: Pointer,
    last_upcoming: Value,
) -> None:
    """Add the weighted values of keys `start` to `end` to two vectors of sums.

    While it reads block b, it fetches the same part of block `upcoming_table[min(b, last_upcoming)]` of `upcoming`.
    """

    def offset_of(entry: Pointer) -> Value:
        return entry.read().convert("sext", I64) * block_stride

    def emit(tile: Tile) -> None:
        tile.load(sums, sums_stride)
        with loop(start & -BLOCK_SIZE, end, BLOCK_SIZE) as block_start:
            first, block = block_start.clamp_min(start), block_start // BLOCK_SIZE
            panel = values + offset_of(table + block) + (first - block_start) * LANES
            depth = (block_start + BLOCK_SIZE).clamp_max(end) - first
            later = upcoming + offset_of(upcoming_table + block.clamp_max(last_upcoming))
            panels = Panels(panel, gap, depth, prefetch=later, prefetch_step=count.integer(CACHE_LINE))
            tile.accumulate(weights + first, count.integer(SCORES_STRIDE), panels)
        tile.store(sums, sums_stride)

    dispatch_tiles(count, emit)


@inline
def _sequence_of(args: AttentionArgs, row: int) -> int:
    """The last sequence that starts at or before `row`."""
    low, high = 0, args.sequences
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if args.query_starts[middle] <= row else (low, middle)
    return low


@inline
def _cap_and_bias(args: AttentionArgs, scores: Floats, start: int, end: int, head: int, last_key: int) -> None:
    """Apply any soft cap, and then any ALiBi. Scores are kept in base 2, so the cap and the slope are scaled too."""
    if args.soft_cap > 0:
        for at in range(start & -LANES, end, LANES):
            store(scores + at, soft_cap(load(scores + at), args.soft_cap * LOG2_E))
    if args.has_slopes:
        slope = args.slopes[head] * LOG2_E
        for at in range(start & -LANES, end, LANES):
            store(scores + at, multiply_add(arange(at - last_key), slope, load(scores + at)))


@inline
def _upcoming_blocks(args: AttentionArgs, sequence: int, chunk: int, end: int) -> tuple[Ints, int]:
    """The keys that this thread will probably read after a chunk's values: the next chunk's, or the next sequence's.

    Returns a table that is indexed by the blocks of this chunk, and its last valid index.
    """
    first, following = chunk + CHUNK_KEYS, args.query_starts[sequence + 1]
    is_followed = first >= end and following < args.query_starts[args.sequences]
    if is_followed and args.key_starts[following] < args.key_ends[following]:
        sequence, first, end = sequence + 1, args.key_starts[following], args.key_ends[following]
    shift = first // BLOCK_SIZE - chunk // BLOCK_SIZE
    return args.block_table[args.table_rows[sequence]] + shift, (end - 1) // BLOCK_SIZE - shift


@inline
def _sink_of(args: AttentionArgs, head: int) -> float:
    return float(args.sinks[head] * LOG2_E) if args.has_sinks else -math.inf


@inline
def _stored_partial(args: AttentionArgs, chunk: int, kv_head: int, row: int) -> Floats:
    """That of the row's first query for this KV head."""
    query = chunk // CHUNK_KEYS * args.heads * args.rows + (kv_head * args.rows + row) * args.group
    return args.partials + query * partial_floats(args.head_size)


@inline
def _transpose_values(
    args: AttentionArgs, values: Stored, chunk_table: Ints, table: Ints, first_column: int, start: int, end: int
) -> None:
    """Copy the columns from `first_column` on of a latent cache's keys into blocks of values, listed in a table."""
    width = pad_to_lanes(args.head_size) - first_column
    for block in range(start // BLOCK_SIZE, (end - 1) // BLOCK_SIZE + 1):
        chunk_table[block] = block % PREFETCH_BLOCKS
        source = args.cache + table[block] * args.block_stride + first_column * BLOCK_SIZE
        target = values + chunk_table[block] * width * BLOCK_SIZE
        for at in range(0, width * BLOCK_SIZE, LANES * BLOCK_SIZE):
            transpose(target + at, source + at)


def attention(args: AttentionArgs, item: int, scratch: Floats) -> None:
    """There is an item for every row, since only the tensors say where sequences start. Most return at once."""
    unsplit_item, split = divmod(item, args.splits)
    kv_head, first_row = divmod(unsplit_item, args.rows)
    sequence = _sequence_of(args, first_row)
    row_in_sequence = first_row - args.query_starts[sequence]
    rows = min(args.item_rows, args.query_starts[sequence + 1] - first_row)
    if rows <= 0 or row_in_sequence < 0 or row_in_sequence % args.item_rows:
        return
    group, head_size, width = args.group, args.head_size, pad_to_lanes(args.head_size)
    # The sums cover whole vectors of a latent key's columns, so they may start before its value does.
    value_size = args.latent_size if args.latent_size else head_size
    first_column, skipped = (head_size - value_size) & -LANES, (head_size - value_size) % LANES
    sums_width = width - first_column
    count, sums_stride, block_stride = rows * group, partial_floats(head_size), args.block_stride
    table, keys_to_values = args.block_table[args.table_rows[sequence]], args.keys_to_values
    keys = args.cache + 2 * kv_head * keys_to_values

    queries = scratch
    merged = queries + count * QUERY_STRIDE
    partials = merged + count * sums_stride
    chunk_scores = partials + count * sums_stride
    chunk_table = chunk_scores + count * SCORES_STRIDE
    starts, ends = args.key_starts + first_row, args.key_ends + first_row

    # Some row sees each end of [union_start, union_end), and every row sees all of [shared_start, shared_end).
    union_start, union_end, shared_start, shared_end = 1 << 31, 0, 0, 1 << 31
    for row in range(rows):
        shared_start, shared_end = max(shared_start, starts[row]), min(shared_end, ends[row])
        if starts[row] < ends[row]:
            union_start, union_end = min(union_start, starts[row]), max(union_end, ends[row])
    if args.splits > 1:
        first_chunk = union_start // CHUNK_KEYS
        chunks = max(0, (union_end + CHUNK_KEYS - 1) // CHUNK_KEYS - first_chunk)
        union_start = max(union_start, (first_chunk + chunks * split // args.splits) * CHUNK_KEYS)
        union_end = min(union_end, (first_chunk + chunks * (split + 1) // args.splits) * CHUNK_KEYS)
        if union_start >= union_end:
            return
    first_block, last_block = union_start // BLOCK_SIZE, (union_end - 1) // BLOCK_SIZE
    for block in range(first_block, min(first_block + PREFETCH_BLOCKS, last_block + 1)):
        prefetch(keys + table[block] * block_stride, width * BLOCK_SIZE)
    # With one chunk and no sinks, that chunk's partial is the result.
    merges = args.splits == 1 and (args.has_sinks or union_end > (union_start & -CHUNK_KEYS) + CHUNK_KEYS)
    for row in range(rows):
        for head in range(kv_head * group, (kv_head + 1) * group):
            query, q = (row - kv_head) * group + head, args.q[first_row + row] + head * head_size
            for at in range(0, width, LANES):
                store(queries + query * QUERY_STRIDE + at, load(q + at, head_size - at) * (args.scale * LOG2_E))
            if merges:
                start_partial(merged + query * sums_stride, value_size, _sink_of(args, head))

    for chunk in range(union_start & -CHUNK_KEYS, union_end, CHUNK_KEYS):
        low, high = max(chunk, union_start), min(chunk + CHUNK_KEYS, union_end)
        scores = chunk_scores + -chunk  # so that it is indexed by a key's position
        if args.splits > 1:
            partials = _stored_partial(args, chunk, kv_head, first_row)
        for key in range(low & -BLOCK_SIZE, high, 2 * BLOCK_SIZE):
            here = table[key // BLOCK_SIZE] * block_stride
            gap = table[min(key // BLOCK_SIZE + 1, last_block)] * block_stride - here
            upcoming = here + keys_to_values
            if args.latent_size:
                upcoming = table[min(key // BLOCK_SIZE + PREFETCH_BLOCKS, last_block)] * block_stride
            for query in range(0, count, TILE_ROWS):
                _multiply_keys(
                    count=min(TILE_ROWS, count - query),
                    scores=scores + query * SCORES_STRIDE + key,
                    queries=queries + query * QUERY_STRIDE,
                    keys=keys + here,
                    gap=gap,
                    head_size=head_size,
                    upcoming=keys + upcoming,
                )

        for row in range(rows):
            start, end = max(low, starts[row]), min(high, ends[row])
            if start >= end:
                continue
            for head in range(group):
                query = row * group + head
                own = scores + query * SCORES_STRIDE
                _cap_and_bias(args, own, start, end, head=kv_head * group + head, last_key=ends[row] - 1)
                if args.zero_distance:
                    biases = args.distance_bias[kv_head * group + head] + (args.zero_distance - row_in_sequence - row)
                    for at in range(start & -LANES, end, LANES):
                        store(own + at, multiply_add(load(biases + at), LOG2_E, load(own + at)))
                find_highest(own, start, end, partials + query * sums_stride)
        for row in range(rows):  # In a pass of its own, no query waits for its highest score.
            start, end = max(low, starts[row]), min(high, ends[row])
            for query in range(row * group, (row + 1) * group if start < end else 0):
                weigh_scores(scores + query * SCORES_STRIDE, start, end, partials + query * sums_stride, sums_width)

        values, values_table, values_stride = keys + keys_to_values, table, block_stride
        upcoming_table, last_upcoming = _upcoming_blocks(args, sequence, chunk, union_end)
        if args.latent_size:
            values, values_table = (
                reinterpret(chunk_table + CHUNK_TABLE_SIZE, keys),
                as_ints(chunk_table) + -chunk // BLOCK_SIZE,
            )
            values_stride = sums_width * BLOCK_SIZE
            upcoming_table, last_upcoming = values_table, (high - 1) // BLOCK_SIZE  # Nothing is left to fetch.
            _transpose_values(args, values, values_table, table, first_column, low, high)

        # A weight of zero would not cancel a NaN value, so the rows share a pass over only the keys that they all
        # see. Each row has a pass of its own before that one, for its earlier keys, and another after it.
        shared_low = min(max(shared_start, low), high)
        shared_high = max(min(shared_end, high), shared_low)
        for turn in range(2 * rows + 1):
            if turn < rows:
                first_query, end_query = turn * group, (turn + 1) * group
                start, end = max(starts[turn], low), min(ends[turn], shared_low)
            elif turn == rows:
                first_query, end_query, start, end = 0, count, shared_low, shared_high
            else:
                row = turn - rows - 1
                first_query, end_query = row * group, (row + 1) * group
                start, end = max(starts[row], shared_high), min(ends[row], high)
            if start >= end:
                continue
            for column in range(0, sums_width, 2 * LANES):
                # If only one vector of columns is left, it is read twice, and the second sum goes to the padding.
                gap = LANES * BLOCK_SIZE if column + LANES < sums_width else 0
                for query in range(first_query, end_query, TILE_ROWS):
                    _multiply_values(
                        count=min(TILE_ROWS, end_query - query),
                        sums=partials + query * sums_stride + SUMS + column,
                        sums_stride=sums_stride,
                        weights=scores + query * SCORES_STRIDE,
                        values=values + column * BLOCK_SIZE,
                        gap=gap,
                        table=values_table,
                        block_stride=values_stride,
                        start=start,
                        end=end,
                        upcoming=values + (column * BLOCK_SIZE - keys_to_values),
                        upcoming_table=upcoming_table,
                        last_upcoming=last_upcoming,
                    )

        for row in range(rows if merges else 0):
            if max(low, starts[row]) < min(high, ends[row]):
                for query in range(row * group, (row + 1) * group):
                    at = query * sums_stride
                    merge_partial(merged + at, partials + at, skipped, value_size)

    for row in range(rows if args.splits == 1 else 0):
        for head in range(group):
            out = args.out[first_row + row] + (kv_head * group + head) * value_size
            result = (merged if merges else partials) + (row * group + head) * sums_stride
            write_result(out, result, 0 if merges else skipped, value_size, starts[row] < ends[row])


def merge_splits(args: AttentionArgs, item: int, scratch: Floats) -> None:
    """A work item is some columns of one query."""
    value_size = args.latent_size if args.latent_size else args.head_size
    query, piece = divmod(item, (value_size + MERGED_COLUMNS - 1) // MERGED_COLUMNS)
    row, head = divmod(query, args.heads)
    if not args.query_starts[0] <= row < args.query_starts[args.sequences]:
        return
    column, start, end = piece * MERGED_COLUMNS, args.key_starts[row], args.key_ends[row]
    width = min(MERGED_COLUMNS, value_size - column)
    start_partial(scratch, width, _sink_of(args, head))
    for chunk in range(start & -CHUNK_KEYS, end if start < end else 0, CHUNK_KEYS):
        partial = _stored_partial(args, chunk, head // args.group, row)
        partial += head % args.group * partial_floats(args.head_size)
        merge_partial(scratch, partial, (args.head_size - value_size) % LANES + column, width)
    write_result(args.out[row] + head * value_size + column, scratch, 0, width, start < end)
