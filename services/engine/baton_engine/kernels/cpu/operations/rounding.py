"""Rounds activations to int16 for a product with int8 weights, which then takes half the instructions.

Each group of a row has a scale of its own, so a value is off by at most 1 / 65,534 of the largest in its group.
"""

from typing import NamedTuple

from baton_engine.kernels.cpu.language.extension import VECTOR, FloatMatrix, Floats, primitive
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.twins import LARGEST_INT16, round_to_twins
from baton_engine.kernels.cpu.language.vectors import absolute, at_least, largest, load, splat, store, total

SMALLEST_PEAK = 1e-30  # dividing by less could overflow

_to_twins = primitive(VECTOR)(round_to_twins)


class Round(NamedTuple):
    out: FloatMatrix  # a row's twins, and then the scale of each of its groups
    x: FloatMatrix
    inputs: int
    group_size: int
    groups: int


def round_row(op: Round, row: int, scratch: Floats) -> None:
    for group in range(op.groups):
        start = group * op.group_size
        x, twins, size = op.x[row] + start, op.out[row] + start // 2, min(op.group_size, op.inputs - start)
        peaks, broken = splat(SMALLEST_PEAK), splat(0.0)
        for at in range(0, size, LANES):
            vector = load(x + at, size - at)
            peaks = at_least(peaks, absolute(vector))
            broken += vector * 0.0  # An integer has no NaN or infinity, so the scale carries them on.
        peak = largest(peaks)
        factor = splat(LARGEST_INT16 / peak)
        for at in range(0, size, 2 * LANES):
            first, second = load(x + at, size - at), load(x + at + LANES, size - at - LANES)
            store(twins + at // 2, _to_twins(first * factor, second * factor), (size - at) // 2)
        op.out[row][op.inputs // 2 + group] = peak / LARGEST_INT16 + total(broken)
