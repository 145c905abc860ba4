"""The register tile that every product in floats is made of: a few rows by two vectors of columns.

The depth is the dimension that a product sums over. Each sum takes its terms one after another, in order of depth,
whatever the tile's shape. That is what makes a product batch-invariant.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from baton_engine.kernels.cpu.language.elements import widen
from baton_engine.kernels.cpu.language.processor import CACHE_LINE, LANES, PROCESSOR
from baton_engine.kernels.cpu.language.values import I64, Pointer, Value, Variable, compiler_barrier, element_size, loop

TILE_ROWS = min(12, PROCESSOR.tile_vectors)
UNROLL = 4


@dataclass(frozen=True)
class Panels:
    """The right operand of a product: a panel, [depth, LANES], for each of a tile's two columns."""

    first: Pointer
    gap: Value  # the elements from the start of the first panel to the start of the second
    depth: Value
    prefetch: Pointer  # what to fetch into the cache meanwhile, as two panels with the same gap
    prefetch_step: Value  # the bytes from one prefetch to the next; CACHE_LINE keeps step with the reads


class Tile:
    """The sums for `rows` rows and the given columns. A column is one vector wide, and is number 0 or 1."""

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

    def load(self, source: Pointer, stride: Value) -> None:
        for row, column, cell in self.cells():
            cell.value = (source + stride * row + column * LANES).read(LANES)

    def store(self, target: Pointer, stride: Value) -> None:
        for row, column, cell in self.cells():
            (target + stride * row + column * LANES).write(cell.value)

    def accumulate(self, x: Pointer, stride: Value, panels: Panels) -> None:
        """Add x[rows, depth] @ panel[depth, LANES] to each column's sums."""
        depth, inputs = panels.depth, [x + stride * row for row in range(self.rows)]
        sources = [panels.first + panels.gap * column for column in self.columns]
        cache_lines = UNROLL * LANES * element_size(panels.prefetch.element) // CACHE_LINE

        def step(k: Value) -> None:
            for index, source in enumerate(sources):
                weights = widen(source + k * LANES)
                for row, sums in zip(inputs, self._sums, strict=True):
                    sums[index].value = weights.multiply_add((row + k).read(), sums[index].value)
                    compiler_barrier(sums[index].value)

        unrolled, fetched = depth & -UNROLL, Variable(depth.integer(0))
        with loop(depth.integer(0), unrolled, UNROLL) as k:
            for offset in range(UNROLL):
                if offset % (UNROLL // cache_lines) == 0:
                    for column in self.columns:
                        (panels.prefetch + panels.gap * column).plus_bytes(fetched.value).prefetch()
                    fetched.value += panels.prefetch_step
                step(k + offset)
        with loop(unrolled, depth) as k:
            step(k)


def dispatch_tiles(rows: Value, emit: Callable[[Tile], None]) -> None:
    """Emit code for each count of rows from 1 to TILE_ROWS, and a switch on `rows` that picks one.

    A tile takes both columns at once if the registers hold their sums, and otherwise one after the other.
    """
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
