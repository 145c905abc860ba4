"""LLVM values with Python's operators, so that code that builds IR reads as arithmetic."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from baton_engine.kernels.cpu.language.processor import LANES, PROCESSOR

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
BYTES = I8.as_pointer()
FLOATS = ir.VectorType(F32, LANES)

# The types that memory can hold, by torch's names. The small floats are bits until `elements` widens them.
ELEMENTS = {
    "float32": F32,
    "float16": I16,
    "bfloat16": I16,
    "float8_e4m3fn": I8,
    "int8": I8,
    "int32": I32,
    "int64": I64,
}

Operand: TypeAlias = "Value | float"


def element_size(element: str) -> int:
    return 4 if element == "float32" else int(ELEMENTS[element].width) // 8


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic or a function of the C library."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


class Value:
    """A number or a vector. The other operand of an operator is brought to its type."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw

    def new(self, raw: Any) -> "Value":
        return Value(self.builder, raw)

    def integer(self, number: int) -> "Value":
        return self.new(I64(number))

    def vector(self, numbers: Sequence[float], lane: Any = F32) -> "Value":
        return self.new(ir.VectorType(lane, len(numbers))(list(numbers)))

    def splat(self) -> "Value":
        """A vector with this number in every lane. A vector stays as it is."""
        if isinstance(self.raw.type, ir.VectorType):
            return self
        first = self.builder.insert_element(ir.VectorType(self.raw.type, LANES)(None), self.raw, I32(0))
        return self.new(first).shuffle([0] * LANES)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        return self.new(self.builder.shuffle_vector(self.raw, (other or self).raw, self.vector(lanes, I32).raw))

    def convert(self, instruction: str, lane: Any) -> "Value":
        """Apply one of LLVM's casts to each lane."""
        is_vector = isinstance(self.raw.type, ir.VectorType)
        target = ir.VectorType(lane, self.raw.type.count) if is_vector else lane
        return self.new(getattr(self.builder, instruction)(self.raw, target))

    def _match(self, other: Operand) -> Any:
        is_vector = isinstance(self.raw.type, ir.VectorType)
        if isinstance(other, Value):
            return (other.splat() if is_vector else other).raw
        return self.raw.type([other] * self.raw.type.count if is_vector else other)

    @property
    def _is_float(self) -> bool:
        return bool(getattr(self.raw.type, "element", self.raw.type) == F32)

    def _apply(self, instruction: str, other: Operand) -> "Value":
        prefix = "f" if self._is_float else ""
        return self.new(getattr(self.builder, prefix + instruction)(self.raw, self._match(other)))

    def __add__(self, other: Operand) -> "Value":
        return self._apply("add", other)

    def __sub__(self, other: Operand) -> "Value":
        return self._apply("sub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self._apply("mul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self._apply("div", other)

    def __floordiv__(self, other: Operand) -> "Value":
        return self._apply("udiv", other)

    def __and__(self, other: Operand) -> "Value":
        return self._apply("and_", other)

    def __or__(self, other: Operand) -> "Value":
        return self._apply("or_", other)

    def __xor__(self, other: Operand) -> "Value":
        return self._apply("xor", other)

    def __lshift__(self, other: Operand) -> "Value":
        return self._apply("shl", other)

    def __rshift__(self, other: Operand) -> "Value":
        return self._apply("lshr", other)

    def compare(self, relation: str, other: Operand) -> "Value":
        """False wherever either side is NaN."""
        instruction = self.builder.fcmp_ordered if self._is_float else self.builder.icmp_signed
        return self.new(instruction(relation, self.raw, self._match(other)))

    def __lt__(self, other: Operand) -> "Value":
        return self.compare("<", other)

    def __gt__(self, other: Operand) -> "Value":
        return self.compare(">", other)

    def masked_fill(self, condition: "Value", other: Operand) -> "Value":
        """`other` where the condition holds, and this value elsewhere."""
        return self.new(self.builder.select(condition.raw, self._match(other), self.raw))

    def clamp_min(self, other: Operand) -> "Value":
        """NaN stays NaN."""
        return self.masked_fill(self < other, other)

    def clamp_max(self, other: Operand) -> "Value":
        return self.masked_fill(self > other, other)

    def opaque(self) -> "Value":
        """The same integer, with its value hidden from LLVM."""
        signature = ir.FunctionType(self.raw.type, [self.raw.type])
        return self.new(
            self.builder.call(ir.InlineAsm(signature, "", "=r,0"), [self.raw], attrs=("readnone", "nounwind"))
        )

    def multiply_add(self, factor: Operand, addend: Operand) -> "Value":
        """LLVM is never left to choose whether to fuse, since it might choose differently in two tiles."""
        if not PROCESSOR.has_fma:
            return self * factor + addend
        operands = self.raw, self._match(factor), self._match(addend)
        return self.new(call(self.builder, f"llvm.fma.v{LANES}f32", FLOATS, *operands))


class Pointer(Value):
    """A pointer that counts in elements."""

    def __init__(self, builder: Any, raw: Any, element: str) -> None:
        super().__init__(builder, raw)
        self.element = element

    def __add__(self, other: Operand) -> "Pointer":
        count = other if isinstance(other, Value) else self.integer(int(other))
        return self.plus_bytes(count * element_size(self.element))

    def plus_bytes(self, count: Value) -> "Pointer":
        return Pointer(self.builder, self.builder.gep(self.raw, [count.raw]), self.element)

    def typed(self, content: Any) -> Any:
        return self.builder.bitcast(self.raw, content.as_pointer())

    def read(self, lanes: int = 0) -> Value:
        """One element, or a vector of them."""
        lane = ELEMENTS[self.element]
        content = ir.VectorType(lane, lanes) if lanes else lane
        return self.new(self.builder.load(self.typed(content), align=element_size(self.element), typ=content))

    def write(self, value: Value) -> None:
        self.builder.store(value.raw, self.typed(value.raw.type), align=element_size(self.element))

    def prefetch(self) -> None:
        """Any address will do: a prefetch cannot fault."""
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), self.raw, I32(0), I32(3), I32(1))


def compiler_barrier(*vectors: Value) -> None:
    """Make LLVM compute some vectors before any later load.

    Left to itself it starts all of a loop's loads first, runs out of registers, and spills the sums to the stack.
    """
    if PROCESSOR.is_x86 or PROCESSOR.is_arm:
        step, in_register = PROCESSOR.register_lanes, "v," if PROCESSOR.is_x86 else "w,"
        parts = [vector.shuffle(range(at, at + step)).raw for vector in vectors for at in range(0, LANES, step)]
        signature = ir.FunctionType(ir.VoidType(), [part.type for part in parts])
        vectors[0].builder.asm(signature, "", in_register * len(parts) + "~{memory}", parts, side_effect=True)


class Variable:
    """A value that changes in a loop. LLVM keeps it in registers."""

    def __init__(self, first: Value) -> None:
        self._builder = first.builder
        self._address = cgutils.alloca_once_value(first.builder, first.raw)

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._address))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.raw, self._address)


@contextmanager
def loop(start: Value, stop: Value, step: "Value | int" = 1) -> Iterator[Value]:
    """A loop that LLVM does not unroll further."""
    builder = start.builder
    stride = step.raw if isinstance(step, Value) else I64(step)
    with cgutils.for_range_slice(builder, start.raw, stop.raw, stride) as (index, _):
        yield start.new(index)
        latch = builder.block
    module = builder.module
    hints = ir.values.MDValue(module, [], name=str(len(module.metadata)))  # a loop's hints must name themselves first
    hints.operands = (hints, module.add_metadata(["llvm.loop.unroll.disable"]))
    latch.terminator.set_metadata("llvm.loop", hints)
