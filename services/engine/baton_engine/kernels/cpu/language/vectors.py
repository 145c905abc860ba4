"""The operations on vectors of LANES floats that kernels call."""

from collections.abc import Callable
from math import e, log2
from typing import Any

from llvmlite import ir
from numba import types

from baton_engine.kernels.cpu.language.elements import narrow, slot_of, widen
from baton_engine.kernels.cpu.language.extension import MASK, VECTOR, KernelType, primitive
from baton_engine.kernels.cpu.language.processor import CACHE_LINE, LANES
from baton_engine.kernels.cpu.language.values import (
    F32,
    FLOATS,
    I1,
    I16,
    I32,
    I64,
    Address,
    Value,
    Variable,
    call,
    element_size,
    loop,
)

LOG2_E = log2(e)
EXP2_SERIES = (0.0013276472, 0.009675541, 0.05550713, 0.2402212, 0.69314697, 1.0)  # within 3e-7 on [-0.5, 0.5]


@primitive(VECTOR)
def splat(number: Value) -> Value:
    return number.splat()


@primitive(VECTOR)
def counting(first: Value) -> Value:
    """first, first + 1, ... as floats."""
    return first.vector(range(LANES)) + first.convert("sitofp", F32)


def _first_lanes(count: Value) -> Value:
    return count.vector(range(LANES), I32) < count.convert("trunc", I32)


@primitive(VECTOR)
def load(source: Address, count: Value | None = None) -> Value:
    """A vector of any element type. Of float32, only the first `count` may be read, and the other lanes are 0."""
    if count is None:
        return widen(source)
    result = Variable(source.vector([0.0] * LANES))
    with source.builder.if_else((count < LANES).raw, likely=False) as (part, whole):
        with part:
            arguments = source.raw, I32(4), _first_lanes(count).raw, result.value.raw
            result.value = source.new(call(source.builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, *arguments))
        with whole:
            result.value = source.read(LANES)
    return result.value


@primitive()
def store(target: Address, vector: Value, count: Value | None = None) -> None:
    """Write a vector of float32, or no more than its first `count` lanes."""
    if count is None:
        target.write(vector)
        return
    with target.builder.if_else((count < LANES).raw, likely=False) as (part, whole):
        with part:
            arguments = vector.raw, target.raw, I32(4), _first_lanes(count).raw
            call(target.builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)
        with whole:
            target.write(vector)


@primitive()
def store_rounded(target: Address, vector: Value, step: Value | None = None) -> None:
    """Write a vector in the target's type, with its lanes adjacent or `step` elements apart."""
    rounded = narrow(vector, target.element)
    if step is None:
        target.write(rounded)
        return
    for index in range(LANES):
        (target + step * index).write(lane(rounded, step.integer(index)))


@primitive(types.int64)
def slot(vector: Address, index: Value) -> Value:
    """The offset of a lane within a stored vector."""
    return slot_of(vector.element, index)


@primitive(types.int64)
def size_of(pointer: Address) -> Value:
    """The bytes in one element."""
    return pointer.integer(element_size(pointer.element))


@primitive()
def prefetch(start: Address, count: Value) -> None:
    with loop(count.integer(0), count, CACHE_LINE // element_size(start.element)) as offset:
        (start + offset).prefetch()


@primitive(KernelType("pointer", "int32"))
def as_ints(pointer: Address) -> Address:
    return pointer


@primitive(types.float32)
def lane(vector: Value, index: Value) -> Value:
    return vector.new(vector.builder.extract_element(vector.raw, index.raw))


@primitive(VECTOR)
def where(mask: Value, chosen: Value, other: Value) -> Value:
    return other.splat().unless(mask, chosen)


@primitive(MASK)
def first_lanes(count: Value) -> Value:
    return _first_lanes(count)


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
def at_least(vector: Value, other: Value) -> Value:
    """NaN in `vector` stays, and NaN in `other` is ignored."""
    return vector.at_least(other)


@primitive(VECTOR)
def at_most(vector: Value, other: Value) -> Value:
    return vector.at_most(other)


@primitive(VECTOR)
def absolute(vector: Value) -> Value:
    return (vector.convert("bitcast", I32) & 0x7FFFFFFF).convert("bitcast", F32)


def _fold(vector: Value, combine: Callable[[Value, Value], Any]) -> Value:
    while (half := vector.raw.type.count // 2) > 0:
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector.new(vector.builder.extract_element(vector.raw, I32(0)))


@primitive(types.float32)
def total(vector: Value) -> Value:
    return _fold(vector, Value.__add__)


@primitive(types.float32)
def largest(vector: Value) -> Value:
    return _fold(vector, Value.at_least)


@primitive(VECTOR)
def exp2(vector: Value) -> Value:
    """2 ** x. It is exactly 1 at 0, and exactly 0 below -127. NaN stays NaN."""
    # The addition rounds x to an integer, and leaves that integer's biased exponent in the low bits.
    magic = 1.5 * 2**23 + 127
    held = vector.at_least(-127.0).at_most(128.0)
    rounded = held + magic
    fraction = held - (rounded - magic)
    result = fraction.multiply_add(EXP2_SERIES[0], EXP2_SERIES[1])
    for coefficient in EXP2_SERIES[2:]:
        result = result.multiply_add(fraction, coefficient)
    return result * (rounded.convert("bitcast", I32) << 23).convert("bitcast", F32)


@primitive(VECTOR)
def exp(vector: Value) -> Value:
    result: Value = exp2(vector * LOG2_E)
    return result
