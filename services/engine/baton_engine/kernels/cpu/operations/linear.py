"""The matrix product. A work item is a block of rows, which stays in the second cache, by one pair of panels."""

from typing import NamedTuple

from baton_engine.kernels.cpu.language.extension import FloatMatrix, Floats, Stored, stride, subroutine
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.tile import CACHE_LINE, TILE_ROWS, Lookahead, Tile, for_tiles
from baton_engine.kernels.cpu.language.values import Address, Value, element_size, loop
from baton_engine.kernels.cpu.operations.weights import PAIR

BLOCK_BYTES = 256 << 10
NEAR = 1024  # elements


class Linear(NamedTuple):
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
    tiles = -(-rows // TILE_ROWS)
    blocks = -(-tiles // max(8, BLOCK_BYTES // (4 * inputs * TILE_ROWS)))
    return -(-tiles // blocks) * TILE_ROWS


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
    distance: Value,
    pace: Value,
) -> None:
    zero, gap, size = rows.integer(0), depth * LANES, element_size(panels.element)

    def plain(tile: Tile) -> None:
        tile.load(bias, zero)
        tile.accumulate(x, x_stride, panels, gap, depth, Lookahead(distance, pace))
        tile.store(out, out_stride)

    def scaled(tile: Tile) -> None:
        """Sum each group unscaled, so that a scale costs one operation for the group and not one for each weight."""
        tile.load(bias, zero)
        tile.store(out, out_stride)
        with loop(zero, groups) as group:
            start = group * group_size
            ahead = Lookahead(distance + start * LANES * pace // CACHE_LINE - start * LANES, pace)
            tile.clear()
            tile.accumulate(
                x + start, x_stride, panels + start * LANES, gap, (depth - start).at_most(group_size), ahead
            )
            for row, column, cell in tile.cells():
                target, scale = out + out_stride * row + column * LANES, scales + (column * groups + group) * LANES
                target.write(cell.value.multiply_add(scale.read(LANES), target.read(LANES)))

    for_tiles(rows, scaled if size == 1 else plain)


def linear(op: Linear, item: int, scratch: Floats) -> None:
    block, pair = divmod(item, (op.outputs + PAIR - 1) // PAIR)
    row, column = block * op.block_rows, pair * PAIR
    rows, width = min(op.block_rows, op.rows - row), min(PAIR, op.outputs - column)
    panels, scales = op.values + column * op.inputs, op.scales + column * op.groups
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    pace = (CACHE_LINE + tiles - 1) // tiles
    for tile in range(tiles):
        count = (rows + tiles - tile - 1) // (tiles - tile)  # 13 rows go as 5, 4 and 4: a tile of 1 would be slow
        # One tile reads at the speed of memory. Several share the fetching of the next pair, so that none waits.
        distance = NEAR if tiles == 1 else PAIR * op.inputs + tile * op.inputs * LANES // tiles
        out, out_stride = (op.out[row] + column, stride(op.out)) if width == PAIR else (scratch, PAIR)
        _multiply(
            count, out, out_stride, op.x[row], stride(op.x), panels, op.inputs,
            op.bias + column, scales, op.group_size, op.groups, distance, pace,
        )  # fmt: skip
        if width < PAIR:
            for at in range(count * width):
                op.out[row + at // width][column + at % width] = scratch[at // width * PAIR + at % width]
        row += count
        rows -= count
