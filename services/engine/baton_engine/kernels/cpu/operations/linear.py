"""The matrix product with weights of a float type.

A work item is a block of rows, which stays in the L2 cache, by two panels of the weight.
"""

from typing import NamedTuple

from numba import types

from baton_engine.kernels.cpu.language.extension import (
    FloatMatrix,
    Floats,
    Ints,
    KernelType,
    Stored,
    inline,
    primitive,
    reinterpret,
    stride,
    subroutine,
)
from baton_engine.kernels.cpu.language.processor import CACHE_LINE, LANES
from baton_engine.kernels.cpu.language.tile import TILE_ROWS, Panels, Tile, dispatch_tiles
from baton_engine.kernels.cpu.language.values import I64, Pointer, Value, element_size, loop
from baton_engine.kernels.cpu.language.vectors import (
    load,
    prefetch,
    size_of,
    store,
    store_rounded,
)
from baton_engine.kernels.cpu.operations.weights import TILE_COLUMNS, panel_depth
from baton_engine.sizes import ceil_div

ROW_BLOCK_BYTES = 256 << 10
# A single tile fetches the whole of the next item meanwhile, unless that would crowd the L2 cache.
PREFETCHED_ITEM_BYTES = 128 << 10
PREFETCH_DISTANCE_BYTES = 4096
# A tile widens weights as it reads them. From this many tiles on, it is quicker to widen them once, into scratch.
TILES_WORTH_WIDENING = {"float16": 8, "float8_e4m3fn": 2}
SCALED = "float8_e4m3fn"  # the element type that comes with scales


class LinearArgs(NamedTuple):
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
    return panels.integer(int(panels.element == SCALED))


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
    zero, gap = rows.integer(0), panel_depth(panels, depth) * LANES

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
                target.write(cell.value.multiply_add(scale.read(LANES), target.read(LANES)))

    dispatch_tiles(rows, scaled if upcoming.element == SCALED else plain)


@inline
def _place_of(args: LinearArgs, item: int) -> tuple[int, int, int]:
    """An item's first row, its number of rows and its first column."""
    row_item, column_item = divmod(item, (args.outputs + TILE_COLUMNS - 1) // TILE_COLUMNS)
    row = row_item * args.item_rows
    return row, min(args.item_rows, args.rows - row), column_item * TILE_COLUMNS


@inline
def _multiply_rows(args: LinearArgs, item: int, panels: Stored, like_x: Stored, scratch: Floats) -> None:
    """Multiply an item's rows by `panels`, which holds its weights. x has the element type of `like_x`."""
    row, rows, column = _place_of(args, item)
    depth, width = panel_depth(args.values, args.inputs), min(TILE_COLUMNS, args.outputs - column)
    stored, tiles = args.values + column * depth, (rows + TILE_ROWS - 1) // TILE_ROWS
    for tile in range(tiles):
        tiles_left = tiles - tile
        count = (rows + tiles_left - 1) // tiles_left  # Tiles are evenly sized, since a tile of one row is slow.
        if tiles == 1 and TILE_COLUMNS * depth * size_of(stored) > PREFETCHED_ITEM_BYTES:
            distance = PREFETCH_DISTANCE_BYTES // size_of(stored)
        else:  # Each tile fetches its part of the next item's panels, so that no tile waits for memory.
            distance = TILE_COLUMNS * depth + tile * depth * LANES // tiles
        # A tile writes all its columns, so at the weight's edge it writes to scratch.
        at_edge = width < TILE_COLUMNS
        _multiply(
            rows=count,
            out=scratch if at_edge else args.out[row] + column,
            out_stride=TILE_COLUMNS if at_edge else stride(args.out),
            x=reinterpret(args.x[row], like_x),
            x_stride=stride(args.x) * 4 // size_of(like_x),
            panels=panels,
            depth=args.inputs,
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
    _, rows, column = _place_of(args, item)
    panels = args.values + column * panel_depth(args.values, args.inputs)
    if _is_scaled(panels):
        prefetch(args.scales + (column + TILE_COLUMNS) * args.groups, TILE_COLUMNS * args.groups)
    if _is_worth_widening(panels, tiles=(rows + TILE_ROWS - 1) // TILE_ROWS):
        widened = scratch + TILE_ROWS * TILE_COLUMNS
        for at in range(0, TILE_COLUMNS * args.inputs, LANES):
            store(widened + at, load(panels + at))
        _multiply_rows(args, item, widened, scratch, scratch)
    else:
        _multiply_rows(args, item, panels, scratch, scratch)


def bfloat16_linear(args: LinearArgs, item: int, scratch: Floats) -> None:
    """The product by the processor's dot products of bfloat16. Each word of x is a pair from `round_to_bfloat16`."""
    panels = args.values + _place_of(args, item)[2] * panel_depth(args.values, args.inputs)
    _multiply_rows(args, item, panels, panels, scratch)


class RoundToBFloat16Args(NamedTuple):
    out: FloatMatrix  # half as wide as x, once that is padded to whole vectors
    x: FloatMatrix
    inputs: int
    source_rows: Ints
    has_source_rows: bool


@primitive(KernelType("pointer", "bfloat16"))
def _as_bfloat16(pointer: Pointer) -> Pointer:
    return pointer


def round_to_bfloat16(args: RoundToBFloat16Args, row: int, scratch: Floats) -> None:
    x, out = args.x[args.source_rows[row] if args.has_source_rows else row], _as_bfloat16(args.out[row])
    for at in range(0, args.inputs, LANES):
        store_rounded(out + at, load(x + at, args.inputs - at))
