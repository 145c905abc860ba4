"""Attention's softmax, taken a chunk of keys at a time.

Each chunk gives a query a *partial* result that depends on no other chunk, and the partials are merged in the order of
their keys. So the bits are the same whether one thread takes all of a row's chunks or many threads share them.

A partial is a vector of the highest score, a vector whose lanes add up to the total weight, and then the weighted sums
of the values. Scores are in base 2.
"""

import math

from baton_engine.kernels.cpu.language.extension import Floats, inline
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.vectors import (
    clamp_min,
    exp2,
    first_lanes,
    load,
    multiply_add,
    reduce_max,
    reduce_sum,
    splat,
    store,
    where,
)

HIGHEST, TOTAL, SUMS = 0, LANES, 2 * LANES  # where each part of a partial starts


@inline
def start_partial(partial: Floats, width: int, sink: float) -> None:
    """The result before any key. A sink is the highest score so far, so its weight is 1; without one it is -inf."""
    store(partial + HIGHEST, splat(sink))
    for at in range(TOTAL, SUMS + width, LANES):
        store(partial + at, splat(0.0))
    if sink != -math.inf:
        partial[TOTAL] = 1.0


@inline
def find_highest(scores: Floats, start: int, end: int, partial: Floats) -> None:
    """Begin a chunk's partial. The scores that share a vector with those from `start` to `end` become -inf."""
    first, last = start & -LANES, (end - 1) & -LANES
    if first < start:
        store(scores + first, where(first_lanes(start - first), -math.inf, load(scores + first)))
    if end < last + LANES:
        store(scores + last, where(first_lanes(end - last), load(scores + last), -math.inf))
    highest = splat(-math.inf)
    for at in range(first, end, LANES):
        highest = clamp_min(highest, load(scores + at))
    store(partial + HIGHEST, splat(reduce_max(highest)))


@inline
def weigh_scores(scores: Floats, start: int, end: int, partial: Floats, width: int) -> None:
    """Then turn the scores into weights, and set the partial's sums to zero."""
    highest, total = load(partial + HIGHEST), splat(0.0)
    for at in range(start & -LANES, end, LANES):
        weights = exp2(load(scores + at) - highest)
        store(scores + at, weights)
        total += weights
    store(partial + TOTAL, total)
    for at in range(SUMS, SUMS + width, LANES):
        store(partial + at, splat(0.0))


@inline
def merge_partial(merged: Floats, partial: Floats, first_column: int, width: int) -> None:
    """Add a later chunk's partial, from `first_column` of its sums on, to that of all chunks before it."""
    old, new = load(merged + HIGHEST), load(partial + HIGHEST)
    highest = clamp_min(old, new)
    old_factor, new_factor = exp2(old - highest), exp2(new - highest)
    store(merged + HIGHEST, highest)
    store(merged + TOTAL, multiply_add(load(partial + TOTAL), new_factor, load(merged + TOTAL) * old_factor))
    for at in range(SUMS, SUMS + width, LANES):
        store(merged + at, multiply_add(load(partial + first_column + at), new_factor, load(merged + at) * old_factor))


@inline
def write_result(out: Floats, partial: Floats, first_column: int, width: int, has_keys: bool) -> None:
    """Without keys it is zero, and the partial may hold anything."""
    factor = 1 / reduce_sum(load(partial + TOTAL))
    for at in range(0, width, LANES):
        store(out + at, load(partial + SUMS + first_column + at) * factor if has_keys else splat(0.0), width - at)
