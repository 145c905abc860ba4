"""The register tile that every product in floats is made of: a few rows by two vectors of columns.

The depth is the dimension that a product sums over. Each sum takes its terms one after another, in order of depth,
whatever the tile's shape. That is what makes a product batch-invariant.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from llvmlite import ir

from baton_engine.kernels.cpu.language.elements import widen, widen_half
from baton_engine.kernels.cpu.language.processor import CACHE_LINE, LANES, PROCESSOR
from baton_engine.kernels.cpu.language.values import (
    FLOATS,
    I64,
    Pointer,
    Value,
    Variable,
    call,
    compiler_barrier,
    element_size,
    loop,
)

TILE_ROWS = min(12, PROCESSOR.tile_vectors)
UNROLL = 4


@dataclass(frozen=True)
class Panels:
    """The right operand of a product: a panel, [depth, LANES], for each of a tile's two columns.

    A panel of bfloat16 is [depth / 2, LANES, 2]: each lane holds a pair of terms, as a dot product takes them.
    """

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
        """Add x[rows, depth] @ panel[depth, LANES] to each column's sums. x is float32, or bfloat16 like the panels."""
        depth, inputs = panels.depth, [x + stride * row for row in range(self.rows)]
        sources = [panels.first + panels.gap * column for column in self.columns]
        # A dot product takes two terms at once.
        terms = 2 if x.element == "bfloat16" else 1
        unroll = UNROLL * terms
        cache_lines = unroll * LANES * element_size(panels.prefetch.element) // CACHE_LINE

        unrolled, fetched = depth & -unroll, Variable(depth.integer(0))
        with loop(depth.integer(0), unrolled, unroll) as k:
            for offset in range(0, unroll, terms):
                if offset % (unroll // cache_lines) == 0:
                    for column in self.columns:
                        (panels.prefetch + panels.gap * column).plus_bytes(fetched.value).prefetch()
                    fetched.value += panels.prefetch_step
                self._add_terms(inputs, sources, k, offset)
        with loop(unrolled, depth, terms) as k:
            self._add_terms(inputs, sources, unrolled, k - unrolled)

    def _add_terms(self, inputs: list[Pointer], sources: list[Pointer], start: Value, offset: Value | int) -> None:
        """Add the terms at depth `start + offset`, where `start` is even."""
        is_dot = inputs[0].element == "bfloat16"
        # Each input is read once if the registers hold all columns' weights beside the sums, and else once a column.
        needed = (self.rows + 1) * len(sources) * LANES // PROCESSOR.register_lanes + 2
        together = len(sources) if needed <= PROCESSOR.registers else 1
        for first in range(0, len(sources), together):
            columns = sources[first : first + together]
            weights = [(_pairs_at if is_dot else panel_row)(source, start, offset) for source in columns]
            for row, sums in zip(inputs, self._sums, strict=True):
                factor = _as_pairs(row + start + offset).read() if is_dot else (row + start + offset).read()
                for vector, cell in zip(weights, sums[first:], strict=False):
                    cell.value = _dot(vector, factor, cell.value) if is_dot else vector.multiply_add(factor, cell.value)
                compiler_barrier(*(cell.value for cell in sums[first : first + together]))


def panel_row(panel: Pointer, start: Value, offset: Value | int) -> Value:
    """Row `start + offset` of a panel as float32, where `start` is even."""
    if panel.element == "bfloat16":
        return widen_half(_pairs_at(panel, start, offset), offset & 1)
    return widen(panel + (start + offset) * LANES)


def _as_pairs(pointer: Pointer) -> Pointer:
    return Pointer(pointer.builder, pointer.raw, "int32")


def _pairs_at(panel: Pointer, start: Value, offset: Value | int) -> Value:
    return _as_pairs(panel + (start + (offset & -2)) * LANES).read(LANES)


class _BFloat16(ir.Type):  # type: ignore[misc]
    """llvmlite lacks this type of LLVM's."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat16)

    def __hash__(self) -> int:
        return hash(_BFloat16)


def _dot(pairs: Value, pair: Value, sums: Value) -> Value:
    """Add the products of both halves of each lane. They are exact, and are added in float32."""
    halves = ir.VectorType(_BFloat16(), 2 * LANES)
    operands = (sums.builder.bitcast(each.raw, halves) for each in (pairs, pair.splat()))
    return sums.new(call(sums.builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums.raw, *operands))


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
