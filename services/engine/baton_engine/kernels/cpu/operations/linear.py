"""The matrix product. A work item is a block of rows, which stays in the second cache, by one pair of panels."""

from typing import NamedTuple

from numba import types

from baton_engine.kernels.cpu.language.extension import FloatMatrix, Floats, Stored, primitive, stride, subroutine
from baton_engine.kernels.cpu.language.processor import CACHE_LINE, LANES
from baton_engine.kernels.cpu.language.tile import TILE_ROWS, Lookahead, Tile, for_tiles
from baton_engine.kernels.cpu.language.twins import TWINS
from baton_engine.kernels.cpu.language.values import F32, I32, Address, Value, element_size, loop
from baton_engine.kernels.cpu.language.vectors import load, prefetch, size_of, store
from baton_engine.kernels.cpu.operations.weights import PAIR
from baton_engine.sizes import ceil_div

BLOCK_BYTES = 256 << 10
NEAR_BYTES = 512
# A tile widens weights as it reads them. From this many tiles on, it is quicker to widen them once, into scratch.
TILES_WORTH_WIDENING = {"float16": 8, "int8": 8, "float8_e4m3fn": 2}
SCALED = ("int8", TWINS, "float8_e4m3fn")


class Linear(NamedTuple):
    """For a weight in twins, x is as `rounding` writes it, and `inputs` and `group_size` count twins."""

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
    block_rows: int


def rows_per_block(rows: int, inputs: int) -> int:
    """Blocks are of equal size, and never so small that reading the weights again for each would take the longer."""
    tiles = ceil_div(rows, TILE_ROWS)
    blocks = ceil_div(tiles, max(8, BLOCK_BYTES // (4 * inputs * TILE_ROWS)))
    return ceil_div(tiles, blocks) * TILE_ROWS


def scratch_floats(inputs: int) -> int:
    return PAIR * (TILE_ROWS + inputs)


@primitive(types.int64)
def _tiles_worth_widening(panels: Address) -> Value:
    return panels.integer(TILES_WORTH_WIDENING.get(panels.element, 1 << 30))


@primitive(types.int64)
def _is_scaled(panels: Address) -> Value:
    return panels.integer(int(panels.element in SCALED))


@subroutine
def _multiply(
    rows: Value,
    out: Address,
    out_stride: Value,
    x: Address,
    x_stride: Value,
    panels: Address,
    depth: Value,
    bias: Address,
    scales: Address,
    group_size: Value,
    groups: Value,
    upcoming: Address,
    pace: Value,
) -> None:
    """`panels` is the weight as stored or widened, and `upcoming` is the part of the stored weight to prefetch.

    So it is `upcoming` that tells how the weight is stored.
    """
    zero, gap = rows.integer(0), depth * LANES

    def plain(tile: Tile) -> None:
        tile.load(bias, zero)
        tile.accumulate(x, x_stride, panels, gap, depth, Lookahead(upcoming, gap, pace))
        tile.store(out, out_stride)

    def scaled(tile: Tile) -> None:
        """Sum each group unscaled, so that a scale costs one operation for the group and not one for each weight."""
        tile.load(bias, zero)
        tile.store(out, out_stride)
        with loop(zero, groups) as group:
            start = group * group_size
            fetched = start * (LANES * element_size(upcoming.element)) * pace // CACHE_LINE
            ahead, size = Lookahead(upcoming.plus_bytes(fetched), gap, pace), (depth - start).at_most(group_size)
            tile.clear()
            tile.accumulate(x + start, x_stride, panels + start * LANES, gap, size, ahead)
            for row, column, cell in tile.cells():
                target, scale = out + out_stride * row + column * LANES, scales + (column * groups + group) * LANES
                sums = cell.value
                if upcoming.element == TWINS:  # A row of x has its own scales, after its twins.
                    sums = sums.convert("bitcast", I32).convert("sitofp", F32)
                    sums *= (x + x_stride * row + depth + group).read()
                target.write(sums.multiply_add(scale.read(LANES), target.read(LANES)))

    for_tiles(rows, scaled if upcoming.element in SCALED else plain)


def linear(op: Linear, item: int, scratch: Floats) -> None:
    block, pair = divmod(item, (op.outputs + PAIR - 1) // PAIR)
    row, column, depth = block * op.block_rows, pair * PAIR, op.inputs
    rows, width = min(op.block_rows, op.rows - row), min(PAIR, op.outputs - column)
    panels, scales, bias = op.values + column * depth, op.scales + column * op.groups, op.bias + column
    tiles, widened = (rows + TILE_ROWS - 1) // TILE_ROWS, scratch + TILE_ROWS * PAIR
    widen_first = tiles >= _tiles_worth_widening(panels)
    if widen_first:
        for at in range(0, PAIR * depth, LANES):
            store(widened + at, load(panels + at))
    if _is_scaled(panels):
        prefetch(scales + PAIR * op.groups, PAIR * op.groups)
    pace = (CACHE_LINE + tiles - 1) // tiles
    for tile in range(tiles):
        count = (rows + tiles - tile - 1) // (tiles - tile)  # 13 rows go as 5, 4 and 4: a tile of 1 would be slow
        # One tile reads at the speed of memory. Several share the fetching of the next pair, so that none waits.
        ahead = NEAR_BYTES // size_of(panels) if tiles == 1 else PAIR * depth + tile * depth * LANES // tiles
        out, out_stride = (op.out[row] + column, stride(op.out)) if width == PAIR else (scratch, PAIR)
        x, x_stride, size, groups, upcoming = op.x[row], stride(op.x), op.group_size, op.groups, panels + ahead
        if widen_first:
            _multiply(count, out, out_stride, x, x_stride, widened, depth, bias, scales, size, groups, upcoming, pace)
        else:
            _multiply(count, out, out_stride, x, x_stride, panels, depth, bias, scales, size, groups, upcoming, pace)
        if width < PAIR:
            for at in range(count * width):
                op.out[row + at // width][column + at % width] = scratch[at // width * PAIR + at % width]
        row += count
        rows -= count
