"""The register tile that every matrix product is made of: a few rows by two vectors of columns.

Each sum takes its terms one after another, in order of depth, whatever the tile's shape. That is batch invariance.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from baton_engine.kernels.cpu.language.elements import widen
from baton_engine.kernels.cpu.language.processor import CACHE_LINE, LANES, PROCESSOR
from baton_engine.kernels.cpu.language.twins import TWINS, multiply_add_twins
from baton_engine.kernels.cpu.language.values import I64, Address, Value, Variable, element_size, finish_now, loop

TILE_ROWS = min(12, PROCESSOR.tile_vectors)
UNROLL = 4


@dataclass(frozen=True)
class Lookahead:
    """What to prefetch while panels are read. Column 1 starts `gap` elements after column 0."""

    start: Address
    gap: Value
    pace: Value  # bytes from one prefetch to the next; CACHE_LINE keeps step with the reads


class Tile:
    """The sums for `rows` rows and the given columns, each of which is 0 or 1."""

    def __init__(self, rows: int, columns: list[Value]) -> None:
        self.rows, self.columns = rows, columns
        self._zero = columns[0].vector([0.0] * LANES)
        self._sums = [[Variable(self._zero) for _ in columns] for _ in range(rows)]

    def cells(self) -> Iterator[tuple[int, Value, Variable]]:
        for row, sums in enumerate(self._sums):
            for column, cell in zip(self.columns, sums, strict=True):
                yield row, column, cell

    def clear(self) -> None:
        for _, _, cell in self.cells():
            cell.value = self._zero

    def load(self, source: Address, stride: Value) -> None:
        for row, column, cell in self.cells():
            cell.value = (source + stride * row + column * LANES).read(LANES)

    def store(self, target: Address, stride: Value) -> None:
        for row, column, cell in self.cells():
            (target + stride * row + column * LANES).write(cell.value)

    def accumulate(self, x: Address, stride: Value, panel: Address, gap: Value, depth: Value, ahead: Lookahead) -> None:
        """Add x[rows, depth] @ panel[depth, LANES]. Column 1 has its panel `gap` elements after that of column 0."""
        inputs = [x + stride * row for row in range(self.rows)]
        panels = [panel + gap * column for column in self.columns]
        lines = UNROLL * LANES * element_size(ahead.start.element) // CACHE_LINE
        multiply_add = multiply_add_twins if ahead.start.element == TWINS else Value.multiply_add

        def step(k: Value) -> None:
            for index, source in enumerate(panels):
                weights = widen(source + k * LANES)
                for row, sums in zip(inputs, self._sums, strict=True):
                    sums[index].value = multiply_add(weights, (row + k).read(), sums[index].value)
                    finish_now(sums[index].value)

        unrolled, fetched = depth & -UNROLL, Variable(depth.integer(0))
        with loop(depth.integer(0), unrolled, UNROLL) as k:
            for offset in range(UNROLL):
                if offset % (UNROLL // lines) == 0:
                    for column in self.columns:
                        (ahead.start + ahead.gap * column).plus_bytes(fetched.value).prefetch()
                    fetched.value += ahead.pace
                step(k + offset)
        with loop(unrolled, depth) as k:
            step(k)


def for_tiles(rows: Value, emit: Callable[[Tile], None]) -> None:
    """Cover 1 to TILE_ROWS rows of both columns: in one tile if the registers hold it, and otherwise in two."""
    builder = rows.builder
    done = builder.append_basic_block()
    switch = builder.switch(rows.raw, done)
    for count in range(1, TILE_ROWS + 1):
        case = builder.append_basic_block()
        switch.add_case(I64(count), case)
        builder.position_at_end(case)
        if 2 * count <= PROCESSOR.tile_vectors:
            emit(Tile(count, [rows.integer(0), rows.integer(1)]))
        else:
            with loop(rows.integer(0), rows.integer(2)) as column:
                emit(Tile(count, [column]))
        builder.branch(done)
    builder.position_at_end(done)
