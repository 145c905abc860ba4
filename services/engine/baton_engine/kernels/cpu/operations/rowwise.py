"""The operations that treat each row by itself: norms, activations, scaling and gathering."""

import math
from typing import NamedTuple

from baton_engine.kernels.cpu.language.extension import FloatMatrix, Floats, Ints, Vector, inline
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.vectors import (
    absolute,
    at_least,
    at_most,
    exp,
    first_lanes,
    load,
    multiply_add,
    splat,
    store,
    total,
    where,
)

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
SILU, GELU, GELU_TANH, RELU = range(4)


class Norm(NamedTuple):
    out: FloatMatrix
    x: FloatMatrix
    residual: FloatMatrix
    weight: Floats
    bias: Floats
    has_residual: bool
    has_bias: bool
    centered: bool
    size: int
    runs: int
    eps: float


def norm(op: Norm, row: int, scratch: Floats) -> None:
    size = op.size
    for run in range(op.runs):
        x, out = op.x[row] + run * size, op.out[row] + run * size
        if op.has_residual:
            residual = op.residual[row] + run * size
            for at in range(0, size, LANES):
                store(residual + at, load(residual + at, size - at) + load(x + at, size - at), size - at)
            x = residual
        mean, squares = splat(0.0), splat(0.0)
        if op.centered:
            for at in range(0, size, LANES):
                mean += load(x + at, size - at)
            mean = splat(total(mean) / size)
        for at in range(0, size, LANES):
            deviation = where(first_lanes(size - at), load(x + at, size - at) - mean, 0.0)
            squares = multiply_add(deviation, deviation, squares)
        factor = splat(1 / math.sqrt(total(squares) / size + op.eps))
        for at in range(0, size, LANES):
            result = (load(x + at, size - at) - mean) * factor * load(op.weight + at, size - at)
            if op.has_bias:
                result += load(op.bias + at, size - at)
            store(out + at, result, size - at)


class Activate(NamedTuple):
    out: FloatMatrix
    x: FloatMatrix
    width: int
    kind: int
    gated: bool


@inline
def _gelu(x: Vector) -> Vector:
    """By formula 7.1.26 of Abramowitz and Stegun, which gives erfc within 1.5e-7."""
    z = absolute(x) * 0.7071067811865476
    t = 1.0 / (z * 0.3275911 + 1.0)
    series = ((((t * 1.061405429 - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t
    tail = series * exp(0.0 - z * z) * 0.5
    return x * where(x < 0.0, tail, 1.0 - tail)


def activate(op: Activate, row: int, scratch: Floats) -> None:
    source, out, width = op.x[row], op.out[row], op.width
    for at in range(0, width, LANES):
        x = load(source + at, width - at)
        if op.kind == SILU:
            result = x / (exp(0.0 - x) + 1.0)
        elif op.kind == GELU:
            result = _gelu(x)
        elif op.kind == GELU_TANH:  # (1 + tanh(y)) / 2 is the sigmoid of 2y
            result = x / (exp((x * x * x * 0.044715 + x) * -1.5957691216057308) + 1.0)
        else:
            result = at_least(x, 0.0)
        if op.gated:
            result *= load(source + width + at, width - at)
        store(out + at, result, width - at)


class Copy(NamedTuple):
    """out[r] = x[rows[r]] * factor * row_factors[r], held within +-limit."""

    out: FloatMatrix
    x: FloatMatrix
    width: int
    rows: Ints = None
    has_rows: bool = False
    row_factors: Floats = None
    has_row_factors: bool = False
    factor: float = 1.0
    limit: float = math.inf


def copy(op: Copy, row: int, scratch: Floats) -> None:
    source, out = op.x[op.rows[row] if op.has_rows else row], op.out[row]
    factor = op.factor * op.row_factors[row] if op.has_row_factors else op.factor
    for at in range(0, op.width, LANES):
        scaled = load(source + at, op.width - at) * factor
        store(out + at, at_most(at_least(scaled, -op.limit), op.limit), op.width - at)
