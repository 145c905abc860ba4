"""Adds each row's low-rank adapter to a projection."""

from typing import NamedTuple

from baton_engine.kernels.cpu.language.extension import VECTOR, FloatMatrix, Floats, Ints, primitive, stride
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.values import Value, compiler_barrier
from baton_engine.kernels.cpu.language.vectors import load, multiply_add, reduce_sum, splat, store


class LoraArgs(NamedTuple):
    out: FloatMatrix
    x: FloatMatrix
    a: FloatMatrix
    b: FloatMatrix
    ranks: Ints
    adapter_indices: Ints
    a_adapter_stride: int
    b_adapter_stride: int
    a_head_stride: int
    b_head_stride: int
    heads: int
    inputs: int  # of one head
    outputs: int


@primitive(VECTOR)
def _add_product(total: Value, inputs: Value, weights: Value) -> Value:
    result = inputs.multiply_add(weights, total)
    compiler_barrier(result)
    return result


def add_lora(args: LoraArgs, item: int, scratch: Floats) -> None:
    """Ranks go four at a time, so that x and out are read once for four products."""
    row, head = divmod(item, args.heads)
    adapter = args.adapter_indices[row]
    if adapter < 0:
        return
    x, out, rank = args.x[row] + head * args.inputs, args.out[row] + head * args.outputs, args.ranks[adapter]
    a, a_stride = args.a[0] + adapter * args.a_adapter_stride + head * args.a_head_stride, stride(args.a)
    b, b_stride = args.b[0] + adapter * args.b_adapter_stride + head * args.b_head_stride, stride(args.b)
    for first in range(0, rank, 4):
        # A row past the rank must not be read, so the last row is read in its place and given a factor of zero.
        second, third, fourth = min(first + 1, rank - 1), min(first + 2, rank - 1), min(first + 3, rank - 1)
        sum1 = sum2 = sum3 = sum4 = splat(0.0)
        for at in range(0, args.inputs, LANES):
            count = args.inputs - at
            inputs = load(x + at, count)
            sum1 = _add_product(sum1, inputs, load(a + first * a_stride + at, count))
            sum2 = _add_product(sum2, inputs, load(a + second * a_stride + at, count))
            sum3 = _add_product(sum3, inputs, load(a + third * a_stride + at, count))
            sum4 = _add_product(sum4, inputs, load(a + fourth * a_stride + at, count))
        sum1 = splat(reduce_sum(sum1))
        sum2 = splat(reduce_sum(sum2) if second > first else 0.0)
        sum3 = splat(reduce_sum(sum3) if third > second else 0.0)
        sum4 = splat(reduce_sum(sum4) if fourth > third else 0.0)
        for at in range(0, args.outputs, LANES):
            count = args.outputs - at
            result = multiply_add(load(b + first * b_stride + at, count), sum1, load(out + at, count))
            result = multiply_add(load(b + second * b_stride + at, count), sum2, result)
            result = multiply_add(load(b + third * b_stride + at, count), sum3, result)
            store(out + at, multiply_add(load(b + fourth * b_stride + at, count), sum4, result), count)
