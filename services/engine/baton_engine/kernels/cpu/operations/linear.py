"""The matrix product, and the rounding of its inputs to int16 for a product with int8 weights.

A work item of the product is a block of rows, which stays in the L2 cache, by two panels of the weight.
"""

from typing import NamedTuple

from numba import types

from baton_engine.kernels.cpu.language.elements import INT8_PAIR, round_to_int16_pairs
from baton_engine.kernels.cpu.language.extension import (
    VECTOR,
    FloatMatrix,
    Floats,
    Stored,
    inline,
    primitive,
    stride,
    subroutine,
)
from baton_engine.kernels.cpu.language.processor import CACHE_LINE, LANES
from baton_engine.kernels.cpu.language.tile import TILE_ROWS, Panels, Tile, dispatch_tiles
from baton_engine.kernels.cpu.language.values import F32, I32, I64, Pointer, Value, element_size, loop
from baton_engine.kernels.cpu.language.vectors import (
    absolute,
    clamp_min,
    load,
    prefetch,
    reduce_max,
    reduce_sum,
    size_of,
    splat,
    store,
)
from baton_engine.kernels.cpu.operations.weights import TILE_COLUMNS
from baton_engine.sizes import ceil_div

ROW_BLOCK_BYTES = 256 << 10
PREFETCH_DISTANCE_BYTES = 512
# A tile widens weights as it reads them. From this many tiles on, it is quicker to widen them once, into scratch.
TILES_WORTH_WIDENING = {"float16": 8, "int8": 8, "float8_e4m3fn": 2}
SCALED = ("int8", INT8_PAIR, "float8_e4m3fn")

LARGEST_INT16 = 2**15 - 1
MAX_INT16_GROUP = 512  # a sum of so many products of an int8 and an int16 fits in an int32
SMALLEST_ABSMAX = 1e-30  # dividing by less could overflow


class LinearArgs(NamedTuple):
    """For a weight of int8 pairs, x is what `round_to_int16` wrote, and `inputs` and `group_size` count pairs."""

    out: FloatMatrix
    x: FloatMatrix
    values: Stored
    scales: Floats
    bias: Floats
    rows: int
    outputs: int
    inputs: int
    group_size: int
    groups: int
    item_rows: int


def rows_per_item(rows: int, inputs: int) -> int:
    """Rows are split evenly. An item has at least 8 tiles, since each item reads its panels from memory again."""
    tiles = ceil_div(rows, TILE_ROWS)
    items = ceil_div(tiles, max(8, ROW_BLOCK_BYTES // (4 * inputs * TILE_ROWS)))
    return ceil_div(tiles, items) * TILE_ROWS


def scratch_floats(inputs: int) -> int:
    return TILE_COLUMNS * (TILE_ROWS + inputs)


@primitive(types.int64)
def _is_worth_widening(panels: Pointer, tiles: Value) -> Value:
    if panels.element not in TILES_WORTH_WIDENING:
        return panels.integer(0)  # a constant, so that LLVM compiles no code for a widened copy
    return tiles.compare(">=", TILES_WORTH_WIDENING[panels.element]).convert("zext", I64)


@primitive(types.int64)
def _is_scaled(panels: Pointer) -> Value:
    return panels.integer(int(panels.element in SCALED))


@subroutine
def _multiply(
    rows: Value,
    out: Pointer,
    out_stride: Value,
    x: Pointer,
    x_stride: Value,
    panels: Pointer,
    depth: Value,
    bias: Pointer,
    scales: Pointer,
    group_size: Value,
    groups: Value,
    upcoming: Pointer,
    prefetch_step: Value,
) -> None:
    """One tile of the product. `upcoming` is the part of the weight to prefetch meanwhile.

    `panels` may be a copy that was widened to float32, so it is the type of `upcoming` that says if scales apply.
    """
    zero, gap = rows.integer(0), depth * LANES

    def plain(tile: Tile) -> None:
        tile.load(bias, zero)
        tile.accumulate(x, x_stride, Panels(panels, gap, depth, upcoming, prefetch_step))
        tile.store(out, out_stride)

    def scaled(tile: Tile) -> None:
        """Sum each group unscaled, so that a scale costs one operation for the group and not one for each weight."""
        tile.load(bias, zero)
        tile.store(out, out_stride)
        with loop(zero, groups) as group:
            start = group * group_size
            fetched = start * (LANES * element_size(upcoming.element)) * prefetch_step // CACHE_LINE
            size = (depth - start).clamp_max(group_size)
            part = Panels(panels + start * LANES, gap, size, upcoming.plus_bytes(fetched), prefetch_step)
            tile.clear()
            tile.accumulate(x + start, x_stride, part)
            for row, column, cell in tile.cells():
                target, scale = out + out_stride * row + column * LANES, scales + (column * groups + group) * LANES
                sums = cell.value
                if upcoming.element == INT8_PAIR:  # A row of x has its own scales, after its pairs.
                    sums = sums.convert("bitcast", I32).convert("sitofp", F32)
                    sums *= (x + x_stride * row + depth + group).read()
                target.write(sums.multiply_add(scale.read(LANES), target.read(LANES)))

    dispatch_tiles(rows, scaled if upcoming.element in SCALED else plain)


@inline
def _multiply_rows(args: LinearArgs, row: int, rows: int, column: int, panels: Stored, scratch: Floats) -> None:
    """Multiply a block of rows by `panels`, which holds the weights of the outputs from `column` on."""
    depth, width = args.inputs, min(TILE_COLUMNS, args.outputs - column)
    stored, tiles = args.values + column * depth, (rows + TILE_ROWS - 1) // TILE_ROWS
    for tile in range(tiles):
        tiles_left = tiles - tile
        count = (rows + tiles_left - 1) // tiles_left  # Tiles are evenly sized, since a tile of one row is slow.
        if tiles == 1:  # It is bound by memory, and fetches just ahead of its own reads.
            distance = PREFETCH_DISTANCE_BYTES // size_of(stored)
        else:  # Each tile fetches its part of the next item's panels, so that no tile waits for memory.
            distance = TILE_COLUMNS * depth + tile * depth * LANES // tiles
        # A tile writes all its columns, so at the weight's edge it writes to scratch.
        at_edge = width < TILE_COLUMNS
        _multiply(
            rows=count,
            out=scratch if at_edge else args.out[row] + column,
            out_stride=TILE_COLUMNS if at_edge else stride(args.out),
            x=args.x[row],
            x_stride=stride(args.x),
            panels=panels,
            depth=depth,
            bias=args.bias + column,
            scales=args.scales + column * args.groups,
            group_size=args.group_size,
            groups=args.groups,
            upcoming=stored + distance,
            prefetch_step=(CACHE_LINE + tiles - 1) // tiles,
        )
        if at_edge:
            for at in range(count * width):
                args.out[row + at // width][column + at % width] = scratch[at // width * TILE_COLUMNS + at % width]
        row += count
        rows -= count


def linear(args: LinearArgs, item: int, scratch: Floats) -> None:
    row_item, column_item = divmod(item, (args.outputs + TILE_COLUMNS - 1) // TILE_COLUMNS)
    row, column = row_item * args.item_rows, column_item * TILE_COLUMNS
    rows, panels = min(args.item_rows, args.rows - row), args.values + column * args.inputs
    if _is_scaled(panels):
        prefetch(args.scales + (column + TILE_COLUMNS) * args.groups, TILE_COLUMNS * args.groups)
    if _is_worth_widening(panels, tiles=(rows + TILE_ROWS - 1) // TILE_ROWS):
        widened = scratch + TILE_ROWS * TILE_COLUMNS
        for at in range(0, TILE_COLUMNS * args.inputs, LANES):
            store(widened + at, load(panels + at))
        _multiply_rows(args, row, rows, column, widened, scratch)
    else:
        _multiply_rows(args, row, rows, column, panels, scratch)


class RoundArgs(NamedTuple):
    out: FloatMatrix  # a row's int16 pairs, and then the scale of each of its groups
    x: FloatMatrix
    inputs: int
    group_size: int
    groups: int


_round_to_pairs = primitive(VECTOR)(round_to_int16_pairs)


def round_to_int16(args: RoundArgs, row: int, scratch: Floats) -> None:
    """A product of int16 inputs and int8 weights takes half the instructions of one in floats.

    Each group of a row has a scale of its own, so a value is off by at most 1 / 65,534 of the largest in its group.
    """
    for group in range(args.groups):
        start = group * args.group_size
        x, pairs, size = args.x[row] + start, args.out[row] + start // 2, min(args.group_size, args.inputs - start)
        maxima, nans = splat(SMALLEST_ABSMAX), splat(0.0)
        for at in range(0, size, LANES):
            vector = load(x + at, size - at)
            maxima = clamp_min(maxima, absolute(vector))
            nans += vector * 0.0  # An integer has no NaN or infinity, so either of those makes the scale NaN.
        absmax = reduce_max(maxima)
        factor = splat(LARGEST_INT16 / absmax)
        for at in range(0, size, 2 * LANES):
            first, second = load(x + at, size - at), load(x + at + LANES, size - at - LANES)
            store(pairs + at // 2, _round_to_pairs(first * factor, second * factor), (size - at) // 2)
        args.out[row][args.inputs // 2 + group] = absmax / LARGEST_INT16 + reduce_sum(nans)
