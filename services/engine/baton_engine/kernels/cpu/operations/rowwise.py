"""The operations that treat each row by itself: norms, activations, adding, scaling, capping and gathering."""

import math
from typing import NamedTuple

from baton_engine.kernels.cpu.language.extension import FloatMatrix, Floats, Ints, Vector, inline
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.vectors import (
    absolute,
    clamp_max,
    clamp_min,
    exp,
    first_lanes,
    load,
    multiply_add,
    reduce_sum,
    soft_cap,
    splat,
    store,
    where,
)
from baton_engine.kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "softplus", "clamped_swiglu")
SILU, GELU, GELU_TANH, RELU, RELU2, SIGMOID, SOFTPLUS, CLAMPED_SWIGLU = range(len(ACTIVATIONS))
MIN_SPLIT_WIDTH = 4096  # a few microseconds of work


class NormArgs(NamedTuple):
    out: FloatMatrix
    x: FloatMatrix
    residual: FloatMatrix
    weight: Floats
    bias: Floats
    has_residual: bool
    has_bias: bool
    centered: bool
    size: int  # the columns that are normalised together
    groups: int  # how many such groups a row has
    eps: float


def norm(args: NormArgs, row: int, scratch: Floats) -> None:
    size = args.size
    for group in range(args.groups):
        x, out = args.x[row] + group * size, args.out[row] + group * size
        if args.has_residual:
            residual = args.residual[row] + group * size
            for at in range(0, size, LANES):
                store(residual + at, load(residual + at, size - at) + load(x + at, size - at), size - at)
            x = residual
        mean, squares = splat(0.0), splat(0.0)
        if args.centered:
            for at in range(0, size, LANES):
                mean += load(x + at, size - at)
            mean = splat(reduce_sum(mean) / size)
        for at in range(0, size, LANES):
            deviation = where(first_lanes(size - at), load(x + at, size - at) - mean, 0.0)
            squares = multiply_add(deviation, deviation, squares)
        factor = splat(1 / math.sqrt(reduce_sum(squares) / size + args.eps))
        for at in range(0, size, LANES):
            result = (load(x + at, size - at) - mean) * factor * load(args.weight + at, size - at)
            if args.has_bias:
                result += load(args.bias + at, size - at)
            store(out + at, result, size - at)


class ActivateArgs(NamedTuple):
    out: FloatMatrix
    x: FloatMatrix
    multiplier: FloatMatrix
    has_multiplier: bool
    width: int
    kind: int
    item_columns: int


def columns_per_item(rows: int, width: int, threads: int) -> int:
    """A row is cut up only where threads would otherwise be idle, and only if it is worth waking them."""
    if rows >= threads or width < MIN_SPLIT_WIDTH:
        return width
    return max(LANES, width * rows // threads // LANES * LANES)


@inline
def _gelu(x: Vector) -> Vector:
    """By formula 7.1.26 of Abramowitz and Stegun, which gives erfc within 1.5e-7."""
    z = absolute(x) * 0.7071067811865476
    t = 1.0 / (z * 0.3275911 + 1.0)
    series = ((((t * 1.061405429 - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t
    tail = series * exp(0.0 - z * z) * 0.5
    return x * where(x < 0.0, tail, 1.0 - tail)


@inline
def softplus(x: Vector) -> Vector:
    """max(x, 0) + log(1 + e) with e = exp(-|x|). That logarithm is 2 atanh(z), whose series is short for z <= 1/3."""
    e = exp(0.0 - absolute(x))
    z = e / (e + 2.0)
    s = z * z
    series = (((((s * (1 / 13) + 1 / 11) * s + 1 / 9) * s + 1 / 7) * s + 1 / 5) * s + 1 / 3) * s + 1.0
    return clamp_min(x, 0.0) + series * z * 2.0


@inline
def _store_activated(args: ActivateArgs, row: int, at: int, result: Vector) -> None:
    if args.has_multiplier:
        multiplier = load(args.multiplier[row] + at, args.width - at)
        if args.kind == CLAMPED_SWIGLU:
            multiplier = clamp_max(clamp_min(multiplier, -SWIGLU_LIMIT), SWIGLU_LIMIT) + 1.0
        result *= multiplier
    store(args.out[row] + at, result, args.width - at)


def activate(args: ActivateArgs, item: int, scratch: Floats) -> None:
    row, piece = divmod(item, (args.width + args.item_columns - 1) // args.item_columns)
    source, width = args.x[row], args.width
    start, stop = piece * args.item_columns, min(width, (piece + 1) * args.item_columns)
    if args.kind == GELU:  # AVX2 has too few registers for this one's constants beside those of the others.
        for at in range(start, stop, LANES):
            _store_activated(args, row, at, _gelu(load(source + at, width - at)))
        return
    for at in range(start, stop, LANES):
        x = load(source + at, width - at)
        if args.kind == SILU:
            result = x / (exp(0.0 - x) + 1.0)
        elif args.kind == GELU_TANH:  # (1 + tanh(y)) / 2 is the sigmoid of 2y
            result = x / (exp((x * x * x * 0.044715 + x) * -1.5957691216057308) + 1.0)
        elif args.kind == RELU:
            result = clamp_min(x, 0.0)
        elif args.kind == RELU2:
            result = clamp_min(x, 0.0) * x
        elif args.kind == SOFTPLUS:
            result = softplus(x)
        elif args.kind == SIGMOID:
            result = 1.0 / (exp(0.0 - x) + 1.0)
        else:
            x = clamp_max(x, SWIGLU_LIMIT)
            result = x / (exp(x * -SWIGLU_ALPHA) + 1.0)
        _store_activated(args, row, at, result)


class CopyArgs(NamedTuple):
    """out[r] = x[rows[r]] * factor * row_factors[r], clamped to +-limit."""

    out: FloatMatrix
    x: FloatMatrix
    width: int
    rows: Ints = None
    has_rows: bool = False
    row_factors: Floats = None
    has_row_factors: bool = False
    factor: float = 1.0
    limit: float = math.inf


def copy(args: CopyArgs, row: int, scratch: Floats) -> None:
    source, out = args.x[args.rows[row] if args.has_rows else row], args.out[row]
    factor = args.factor * args.row_factors[row] if args.has_row_factors else args.factor
    for at in range(0, args.width, LANES):
        scaled = load(source + at, args.width - at) * factor
        store(out + at, clamp_max(clamp_min(scaled, -args.limit), args.limit), args.width - at)


class AddArgs(NamedTuple):
    out: FloatMatrix
    x: FloatMatrix
    y: FloatMatrix
    width: int


def add(args: AddArgs, row: int, scratch: Floats) -> None:
    for at in range(0, args.width, LANES):
        count = args.width - at
        store(args.out[row] + at, load(args.x[row] + at, count) + load(args.y[row] + at, count), count)


class SoftCapArgs(NamedTuple):
    x: FloatMatrix
    width: int
    cap: float


def soft_cap_row(args: SoftCapArgs, row: int, scratch: Floats) -> None:
    for at in range(0, args.width, LANES):
        count = args.width - at
        store(args.x[row] + at, soft_cap(load(args.x[row] + at, count), args.cap), count)
