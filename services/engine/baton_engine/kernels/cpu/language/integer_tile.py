"""The layout of a panel of encoded weights, and the register tile that multiplies it by inputs rounded to 8 bits.

A step is 16 or 32 inputs, within which neither side's scale changes. Its products are summed exactly, as integers in
registers. Each output then takes its steps one after another, by the same float operations in every tile and on every
processor. That is what makes the product batch-invariant.
"""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

from baton_engine.kernels.cpu.language.byte_products import ByteSums, look_up
from baton_engine.kernels.cpu.language.elements import widen
from baton_engine.kernels.cpu.language.processor import CACHE_LINE, LANES, PROCESSOR
from baton_engine.kernels.cpu.language.values import F32, I32, Pointer, Value, compiler_barrier, element_size, loop

PANEL_OUTPUTS = 2 * LANES
CHUNK_INPUTS = 32  # each output's codes for these fill as many int32 words as a code has bits
EVERY_BYTE = 0x01010101

# A step of one row of rounded inputs is a record: its int8 values, and then these three words. They are the values'
# scale, their sum times minus that scale, and their sum times minus the weight's zero point, which is an int32.
SCALE, NEGATED_SUM, CORRECTION, RECORD_EXTRA_WORDS = range(4)


def tile_heights() -> tuple[int, ...]:
    """The row counts that have code of their own. Another count takes the next one, and reads a row too many."""
    return (1, 2, 4, 6, 8) if PROCESSOR.has("avx512vnni") else (1, 2, 4)


@dataclass(frozen=True)
class CodeLayout:
    """What a kernel is compiled for. A panel holds PANEL_OUTPUTS outputs, which is the last axis of its three parts:

    [groups, scales and any offsets], [subgroups, any multipliers and any offset multipliers], [chunks, bits] words.

    A word gives sets of four adjacent inputs, one in each byte. An 8-bit word is one set. Otherwise each of a chunk's
    first four words has two sets, in its low and its high nibbles, and the other words have each set's high bits.
    """

    bits: int
    step: int
    has_table: bool
    has_zero_point: bool
    has_multipliers: bool
    has_offsets: bool
    has_offset_multipliers: bool
    scale_element: str

    @property
    def name(self) -> str:
        return "-".join(str(int(field) if isinstance(field, bool) else field) for field in astuple(self))

    @staticmethod
    def named(name: str) -> "CodeLayout":
        *numbers, scale_element = name.split("-")
        bits, step, *flags = map(int, numbers)
        return CodeLayout(bits, step, *map(bool, flags), scale_element)  # type: ignore[call-arg, arg-type]

    @property
    def record_words(self) -> int:
        return self.step // 4 + RECORD_EXTRA_WORDS

    @property
    def is_signed(self) -> bool:
        return self.bits == 8 or self.has_table


@dataclass(frozen=True)
class Panel:
    """Reads a panel. A column is LANES outputs, and is number 0 or 1."""

    start: Pointer  # its element is the name of the layout
    multipliers_at: Value  # in bytes from the start
    codes_at: Value
    group_shift: Value  # step s is in group s >> group_shift
    subgroup_shift: Value
    table: Pointer

    @property
    def layout(self) -> CodeLayout:
        return CodeLayout.named(self.start.element)

    def _part(self, at: Value, element: str) -> Pointer:
        return Pointer(at.builder, self.start.plus_bytes(at).raw, element)

    def steps(self, chunk: Value) -> Iterator[tuple[Value, range]]:
        """The number of each step in a chunk, and its sets of four inputs."""
        count, sets = CHUNK_INPUTS // self.layout.step, self.layout.step // 4
        for index in range(count):
            yield chunk * count + index, range(index * sets, (index + 1) * sets)

    def codes(self, chunk: Value, column: Value, index: int) -> Value:
        """One set of four codes for each output, as `ByteSums` takes them."""
        bits = self.layout.bits
        words = self._part(self.codes_at, "int32") + chunk * (bits * PANEL_OUTPUTS) + column * LANES

        def field(word: int, shift: int, width: int, to: int) -> Value:
            found = (words + word * PANEL_OUTPUTS).read(LANES)
            moved: Value = found >> (shift - to) if shift > to else found << (to - shift)
            mask: int = (((1 << width) - 1) << to) * EVERY_BYTE
            return moved & mask

        if bits == 8:
            return (words + index * PANEL_OUTPUTS).read(LANES)
        codes = field(index // 2, index % 2 * 4, width=4, to=0)
        if bits > 4:
            word, shift = divmod(index * (bits - 4), 8)
            codes |= field(4 + word, shift, width=bits - 4, to=4)
        return look_up(self.table.read(4), codes) if self.layout.has_table else codes

    def factors(self, step: Value, column: Value) -> tuple[Value, Value | None]:
        """Each output's scale and any offset, with their multipliers applied."""
        layout = self.layout
        floats = self._part(step.integer(0), layout.scale_element) + column * LANES
        floats += (step >> self.group_shift) * (PANEL_OUTPUTS * (2 if layout.has_offsets else 1))
        integers = self._part(self.multipliers_at, "int8") + column * LANES
        kinds = sum([layout.has_multipliers, layout.has_offset_multipliers])
        integers += (step >> self.subgroup_shift) * (PANEL_OUTPUTS * kinds)
        scales = widen(floats)
        if layout.has_multipliers:
            scales *= widen(integers)
            integers += PANEL_OUTPUTS
        if not layout.has_offsets:
            return scales, None
        offsets = widen(floats + PANEL_OUTPUTS)
        return scales, offsets * widen(integers) if layout.has_offset_multipliers else offsets


def prefetches_per_chunk(layout: CodeLayout) -> int:
    """Enough cache lines for a chunk's codes and its share of the scales."""
    floats = element_size(layout.scale_element) * (2 if layout.has_offsets else 1)
    per_step = 2 if layout.has_multipliers else floats + 1
    return layout.bits * 4 * PANEL_OUTPUTS // CACHE_LINE + CHUNK_INPUTS // layout.step * (per_step + 2) // 2


def accumulate_chunk(totals: Pointer, rows: int, x: Pointer, step_stride: Value, panel: Panel, chunk: Value) -> None:
    """Add a chunk's products to totals[rows, PANEL_OUTPUTS]. The records of a step lie row after row.

    The totals stay in the L1 cache, which leaves all the registers to the integer sums.
    """

    def emit(columns: list[Value]) -> None:
        for step, sets in panel.steps(chunk):
            _accumulate_step(totals, rows, x + step * step_stride, panel, (chunk, step, sets), columns)

    if PROCESSOR.has("avx512vnni"):
        emit([chunk.integer(0), chunk.integer(1)])
    else:
        with loop(chunk.integer(0), chunk.integer(2)) as column:
            emit([column])


def _accumulate_step(
    totals: Pointer, rows: int, x: Pointer, panel: Panel, place: tuple[Value, Value, range], columns: list[Value]
) -> None:
    layout, (chunk, step, sets) = panel.layout, place
    largest = None if layout.is_signed else 2**layout.bits - 1

    def word(row: int, index: int, element: str) -> Any:
        return (Pointer(x.builder, x.raw, element) + (row * layout.record_words + index)).read()

    def correction(row: int) -> Any:
        return word(row, len(sets) + CORRECTION, "int32") if layout.has_zero_point else x.new(I32(0))

    sums = [[ByteSums(partial(correction, row), len(sets), largest) for _ in columns] for row in range(rows)]
    for position, index in enumerate(sets):
        weights = [panel.codes(chunk, column, index) for column in columns]
        for row in range(rows):
            inputs = word(row, position, "int32")
            for cell, codes in zip(sums[row], weights, strict=True):
                cell.add(codes, inputs)
                compiler_barrier(cell.partial)

    factors = [panel.factors(step, column) for column in columns]
    for row in reversed(range(rows)):  # In this order, LLVM fits AVX2's tile for 8-bit codes into its registers.
        scale, negated_sum = (word(row, len(sets) + index, "float32") for index in (SCALE, NEGATED_SUM))
        for cell, column, (scales, offsets) in zip(sums[row], columns, factors, strict=True):
            target = totals + row * PANEL_OUTPUTS + column * LANES
            total = (cell.total().convert("sitofp", F32) * scale).multiply_add(scales, target.read(LANES))
            target.write(total if offsets is None else offsets.multiply_add(negated_sum, total))
