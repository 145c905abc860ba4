"""The operations on vectors of LANES floats that kernels call."""

from collections.abc import Callable
from math import e, log2
from typing import Any

from llvmlite import ir
from numba import types

from baton_engine.kernels.cpu.language.elements import narrow, widen
from baton_engine.kernels.cpu.language.extension import MASK, VECTOR, KernelType, inline, primitive, subroutine
from baton_engine.kernels.cpu.language.processor import CACHE_LINE, LANES
from baton_engine.kernels.cpu.language.values import (
    F32,
    FLOATS,
    I1,
    I16,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    call,
    element_size,
    loop,
)

LOG2_E = log2(e)
EXP2_SERIES = (0.0013276472, 0.009675541, 0.05550713, 0.2402212, 0.69314697, 1.0)  # within 3e-7 on [-0.5, 0.5]


@inline
def pad_to_lanes(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


@primitive(VECTOR)
def splat(number: Value) -> Value:
    return number.splat()


@primitive(VECTOR)
def arange(first: Value) -> Value:
    """first, first + 1, ... as floats."""
    return first.vector(range(LANES)) + first.convert("sitofp", F32)


@primitive(MASK)
def first_lanes(count: Value) -> Value:
    """A mask of the lanes below `count`."""
    return count.vector(range(LANES), I32) < count.convert("trunc", I32)


@primitive(VECTOR)
def load(source: Pointer, count: Value | None = None) -> Value:
    """Read a vector of any element type. With `count`, read no more than that many float32, and make the rest 0."""
    if count is None:
        return widen(source)
    result = Variable(source.vector([0.0] * LANES))
    with source.builder.if_else((count < LANES).raw, likely=False) as (part, whole):
        with part:
            arguments = source.raw, I32(4), first_lanes(count).raw, result.value.raw
            result.value = source.new(call(source.builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, *arguments))
        with whole:
            result.value = source.read(LANES)
    return result.value


@primitive()
def store(target: Pointer, vector: Value, count: Value | None = None) -> None:
    """Write a vector of float32, or no more than its first `count` lanes."""
    if count is None:
        target.write(vector)
        return
    with target.builder.if_else((count < LANES).raw, likely=False) as (part, whole):
        with part:
            arguments = vector.raw, target.raw, I32(4), first_lanes(count).raw
            call(target.builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)
        with whole:
            target.write(vector)


@primitive()
def store_rounded(target: Pointer, vector: Value, step: Value | None = None) -> None:
    """Write a vector in the target's type, with its lanes adjacent or `step` elements apart."""
    rounded = narrow(vector, target.element)
    if step is None:
        target.write(rounded)
        return
    for index in range(LANES):
        (target + step * index).write(extract_lane(rounded, step.integer(index)))


@subroutine
def transpose(target: Pointer, source: Pointer) -> None:
    """Copy LANES vectors of the source's type, so that lane j of vector i becomes lane i of vector j."""
    vectors, half = [(source + index * LANES).read(LANES) for index in range(LANES)], LANES // 2
    interleaved = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
    for _ in range(half.bit_length()):  # Each round moves one bit of a vector's number into its lanes' numbers.
        vectors = [
            vectors[index].shuffle(lanes, vectors[index + half])
            for index in range(half)
            for lanes in (interleaved[:LANES], interleaved[LANES:])
        ]
    for index, vector in enumerate(vectors):
        (target + index * LANES).write(vector)


@primitive(types.int64)
def size_of(pointer: Pointer) -> Value:
    """The bytes in one element."""
    return pointer.integer(element_size(pointer.element))


@primitive()
def prefetch(start: Pointer, count: Value) -> None:
    with loop(count.integer(0), count, CACHE_LINE // element_size(start.element)) as offset:
        (start + offset).prefetch()


@primitive(KernelType("pointer", "int32"))
def as_ints(pointer: Pointer) -> Pointer:
    return pointer


@primitive(types.float32)
def extract_lane(vector: Value, index: Value) -> Value:
    return vector.new(vector.builder.extract_element(vector.raw, index.raw))


@primitive(VECTOR)
def where(mask: Value, chosen: Value, other: Value) -> Value:
    return other.splat().masked_fill(mask, chosen)


@primitive(types.int64)
def to_bits(mask: Value) -> Value:
    """Bit i is lane i."""
    return mask.new(mask.builder.bitcast(mask.raw, I16)).convert("zext", I64)


@primitive(MASK)
def from_bits(bits: Value) -> Value:
    return (bits.convert("trunc", I32).splat() & bits.vector([1 << index for index in range(LANES)], I32)) > 0


@primitive(types.int64)
def lowest_bit(bits: Value) -> Value:
    return bits.new(bits.builder.cttz(bits.raw, I1(0)))


@primitive(types.float32)
def float_with_bits(bits: Value) -> Value:
    return bits.convert("trunc", I32).convert("bitcast", F32)


@primitive(VECTOR)
def multiply_add(vector: Value, factor: Value, addend: Value) -> Value:
    return vector.multiply_add(factor, addend)


@primitive(VECTOR)
def clamp_min(vector: Value, other: Value) -> Value:
    """NaN in `vector` stays, and NaN in `other` is ignored."""
    return vector.clamp_min(other)


@primitive(VECTOR)
def clamp_max(vector: Value, other: Value) -> Value:
    return vector.clamp_max(other)


@primitive(VECTOR)
def absolute(vector: Value) -> Value:
    return (vector.convert("bitcast", I32) & 0x7FFFFFFF).convert("bitcast", F32)


def _reduce(vector: Value, combine: Callable[[Value, Value], Any]) -> Value:
    while (half := vector.raw.type.count // 2) > 0:
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector.new(vector.builder.extract_element(vector.raw, I32(0)))


@primitive(types.float32)
def reduce_sum(vector: Value) -> Value:
    return _reduce(vector, Value.__add__)


@primitive(types.float32)
def reduce_max(vector: Value) -> Value:
    return _reduce(vector, Value.clamp_min)


@primitive(VECTOR)
def exp2(vector: Value) -> Value:
    """2 ** x. It is exactly 1 at 0, and exactly 0 below -127. NaN stays NaN."""
    # The addition rounds x to an integer, and leaves that integer's biased exponent in the low bits.
    magic = 1.5 * 2**23 + 127
    clamped = vector.clamp_min(-127.0).clamp_max(128.0)
    rounded = clamped + magic
    fraction = clamped - (rounded - magic)
    result = fraction.multiply_add(EXP2_SERIES[0], EXP2_SERIES[1])
    for coefficient in EXP2_SERIES[2:]:
        result = result.multiply_add(fraction, coefficient)
    return result * (rounded.convert("bitcast", I32) << 23).convert("bitcast", F32)


@primitive(VECTOR)
def exp(vector: Value) -> Value:
    result: Value = exp2(vector * LOG2_E)
    return result


@primitive(VECTOR)
def soft_cap(vector: Value, cap: Value) -> Value:
    """cap * tanh(x / cap), within 3e-7 of `cap`. It uses tanh(y) = 1 - 2 / (exp(2y) + 1)."""
    caps = cap.splat()
    result: Value = caps - caps * 2.0 / (exp(vector * 2.0 / caps) + 1.0)
    return result
