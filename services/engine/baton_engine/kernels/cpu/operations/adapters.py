"""Adds each row's low-rank adapter to a projection."""

from typing import NamedTuple

from baton_engine.kernels.cpu.language.extension import FloatMatrix, Floats, Ints, stride
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.vectors import load, multiply_add, splat, store, total


class Lora(NamedTuple):
    out: FloatMatrix
    x: FloatMatrix
    a: FloatMatrix
    b: FloatMatrix
    ranks: Ints
    slots: Ints
    a_slot_stride: int
    b_slot_stride: int
    inputs: int
    outputs: int


def add_lora(op: Lora, row: int, scratch: Floats) -> None:
    """Ranks go four at a time, so that x and out are read once for four products."""
    slot = op.slots[row]
    if slot < 0:
        return
    x, out, rank = op.x[row], op.out[row], op.ranks[slot]
    a, a_stride = op.a[0] + slot * op.a_slot_stride, stride(op.a)
    b, b_stride = op.b[0] + slot * op.b_slot_stride, stride(op.b)
    for first in range(0, rank, 4):
        # Past the rank, the last row stands in, with a factor of zero.
        second, third, fourth = min(first + 1, rank - 1), min(first + 2, rank - 1), min(first + 3, rank - 1)
        sum1 = sum2 = sum3 = sum4 = splat(0.0)
        for at in range(0, op.inputs, LANES):
            count = op.inputs - at
            inputs = load(x + at, count)
            sum1 = multiply_add(inputs, load(a + first * a_stride + at, count), sum1)
            sum2 = multiply_add(inputs, load(a + second * a_stride + at, count), sum2)
            sum3 = multiply_add(inputs, load(a + third * a_stride + at, count), sum3)
            sum4 = multiply_add(inputs, load(a + fourth * a_stride + at, count), sum4)
        sum1 = splat(total(sum1))
        sum2 = splat(total(sum2) if second > first else 0.0)
        sum3 = splat(total(sum3) if third > second else 0.0)
        sum4 = splat(total(sum4) if fourth > third else 0.0)
        for at in range(0, op.outputs, LANES):
            count = op.outputs - at
            result = multiply_add(load(b + first * b_stride + at, count), sum1, load(out + at, count))
            result = multiply_add(load(b + second * b_stride + at, count), sum2, result)
            result = multiply_add(load(b + third * b_stride + at, count), sum3, result)
            store(out + at, multiply_add(load(b + fourth * b_stride + at, count), sum4, result), count)
