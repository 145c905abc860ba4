"""Draws a token from a row of logits without sorting it.

A token's cost is (best logit - its logit) / temperature. Each filter finds its edge by bisection and drops the
candidates beyond it, after a cheap bound has dropped most of them. Lists are padded with infinite costs.
"""

import math
from typing import NamedTuple

from baton_engine.kernels.cpu.language.extension import (
    VECTOR,
    FloatMatrix,
    Floats,
    IntMatrix,
    Ints,
    inline,
    primitive,
)
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.values import F32, I32, Address, Value
from baton_engine.kernels.cpu.language.vectors import (
    absolute,
    as_ints,
    at_least,
    at_most,
    exp,
    first_lanes,
    float_with_bits,
    from_bits,
    lane,
    largest,
    load,
    lowest_bit,
    splat,
    store,
    to_bits,
    total,
    where,
)
from baton_engine.kernels.cpu.operations.pool import padded

LARGEST_BITS = 0x7F7FFFFF  # of the largest finite float32


class Sample(NamedTuple):
    out: Ints
    logits: FloatMatrix
    temperature: Floats
    top_k: Ints
    top_p: Floats
    min_p: Floats
    typical_p: Floats
    noise_keys: IntMatrix
    edit_starts: Ints
    edit_ids: Ints
    edit_penalties: Floats
    edit_offsets: Floats
    mask_rows: Ints
    masks: IntMatrix
    vocabulary: int


def scratch_floats(vocabulary: int) -> int:
    return 4 * (padded(vocabulary) + LANES)


@primitive(VECTOR)
def _uniform(ids: Address, first_key: Value, second_key: Value) -> Value:
    """The uniform numbers behind `reference.sampling.gumbel_noise`, for a vector of token ids."""

    def mix(x: Value) -> Value:
        x = (x ^ (x >> 16)) * 0x21F0AAAD
        x = (x ^ (x >> 15)) * 0x735A2D97
        return x ^ (x >> 15)

    bits = mix(mix(ids.read(LANES) ^ first_key.convert("trunc", I32)) + second_key.convert("trunc", I32))
    return ((bits >> 9).convert("sitofp", F32) + 0.5) * 2.0**-23


@primitive()
def _number(ids: Address, first: Value) -> None:
    ids.write(first.vector(range(LANES), I32) + first.convert("trunc", I32))


@inline
def _edit(op: Sample, row: int, edited: Floats) -> float:
    """Copy a row with its edits and its mask. Return its best logit, or NaN if the row is broken."""
    logits, size, sound = op.logits[row], op.vocabulary, 0xFFFF
    for at in range(0, size, LANES):
        vector = load(logits + at, size - at)
        sound &= to_bits(vector < math.inf)
        store(edited + at, vector)
    store(edited + size, splat(-math.inf))
    for edit in range(op.edit_starts[row], op.edit_starts[row + 1]):
        token, penalty = op.edit_ids[edit], op.edit_penalties[edit]
        if 0 <= token < size:
            old = edited[token]
            edited[token] = (old / penalty if old > 0 else old * penalty) + op.edit_offsets[edit]
    if op.mask_rows[row] >= 0:
        mask = op.masks[op.mask_rows[row]]
        for at in range(0, size, LANES):
            store(edited + at, where(from_bits(mask[at >> 5] >> (at & 31)), load(edited + at), -math.inf))
    best = splat(-math.inf)
    for at in range(0, size, LANES):
        best = at_least(best, load(edited + at))
    return float(largest(best)) if sound == 0xFFFF else math.nan


@inline
def _edge(keys: Floats, weights: Floats, count: int, target: float) -> float:
    """The lowest key at which the weights up to it reach `target`. Floats that are not negative sort as their bits."""
    low, high = 0, LARGEST_BITS
    while low < high:
        middle = (low + high) >> 1
        limit, held = float_with_bits(middle), splat(0.0)
        for at in range(0, count, LANES):
            held += where(load(keys + at) <= limit, load(weights + at), 0.0)
        mass = total(held)
        low, high = (low, middle) if mass >= target and mass > 0 else (middle + 1, high)
    return float(float_with_bits(low))


@inline
def _keep(costs: Floats, ids: Ints, count: int, keys: Floats, limit: float) -> int:
    """Keep, in order, the candidates whose key is within `limit`."""
    kept = 0
    for at in range(0, count, LANES):
        bits = to_bits(load(keys + at) <= limit)
        while bits:
            index = at + lowest_bit(bits)
            costs[kept], ids[kept] = costs[index], ids[index]
            kept += 1
            bits &= bits - 1
    store(costs + kept, splat(math.inf))
    return kept


@inline
def _weigh(costs: Floats, weights: Floats, count: int) -> float:
    mass = splat(0.0)
    for at in range(0, count, LANES):
        vector = exp(0.0 - load(costs + at))
        store(weights + at, vector)
        mass += vector
    return float(total(mass))


@inline
def _top_k(costs: Floats, ids: Ints, count: int, k: int, ones: Floats, lows: Floats) -> int:
    # Deal the costs into more than k piles. The k-th lowest of the piles' lowest costs is no lower than the true edge.
    piles = min(padded(4 * k), padded(count))
    for at in range(0, piles, LANES):
        store(ones + at, splat(1.0))
        store(lows + at, splat(math.inf))
    pile = 0
    for at in range(0, count, LANES):
        store(lows + pile, at_most(load(lows + pile), load(costs + at)))
        pile = pile + LANES if pile + LANES < piles else 0
    count = _keep(costs, ids, count, costs, _edge(lows, ones, piles, float(k)))
    for at in range(0, count, LANES):
        store(ones + at, splat(1.0))
    return _keep(costs, ids, count, costs, _edge(costs, ones, count, float(k)))


@inline
def _top_p(costs: Floats, ids: Ints, count: int, share: float, weights: Floats) -> int:
    mass = _weigh(costs, weights, count)
    # Tokens that each hold under 1 / count of the mass to be dropped cannot add up to it.
    count = _keep(costs, ids, count, costs, max(0.0, -math.log((1 - share) * mass / count)))
    _weigh(costs, weights, count)
    return _keep(costs, ids, count, costs, _edge(costs, weights, count, share * mass))


@inline
def _typical(costs: Floats, ids: Ints, count: int, share: float, weights: Floats, keys: Floats) -> int:
    """A token's surprise differs from the entropy by as much as its cost differs from the mean cost."""
    mass, weighted = _weigh(costs, weights, count), splat(0.0)
    for at in range(0, count, LANES):
        weighted += where(load(costs + at) < math.inf, load(costs + at) * load(weights + at), 0.0)
    mean = total(weighted) / mass
    for at in range(0, count, LANES):
        store(keys + at, absolute(load(costs + at) - mean))
    return _keep(costs, ids, count, keys, _edge(keys, weights, count, share * mass))


@inline
def _draw(costs: Floats, ids: Ints, count: int, key: Ints) -> int:
    """The noise is below -log(1 - u), so most tokens are seen to lose without taking a logarithm."""
    winner, best = -1, -math.inf
    for at in range(0, count, LANES):
        uniform, cost = _uniform(ids + at, key[0], key[1]), load(costs + at)
        bits = to_bits(1.0 - uniform <= exp(0.01 - best - cost)) & to_bits(first_lanes(count - at))
        while bits:
            index = lowest_bit(bits)
            score = -math.log(-math.log(lane(uniform, index))) - costs[at + index]
            if score > best:
                winner, best = ids[at + index], score
            bits &= bits - 1
    return winner


def sample(op: Sample, row: int, scratch: Floats) -> None:
    count, temperature, length = op.vocabulary, op.temperature[row], padded(op.vocabulary) + LANES
    costs, weights, keys, ids = scratch, scratch + length, scratch + 2 * length, as_ints(scratch + 3 * length)
    best = _edit(op, row, costs)
    op.out[row] = -1
    if not -math.inf < best < math.inf:
        return
    if temperature == 0:
        for at in range(0, count, LANES):
            bits = to_bits(load(costs + at) >= best)
            if bits:
                op.out[row] = at + lowest_bit(bits)
                break
        return
    for at in range(0, count, LANES):
        store(costs + at, (best - load(costs + at)) / temperature)
        _number(ids + at, at)
    if 0 < op.top_k[row] < count:
        count = _top_k(costs, ids, count, op.top_k[row], weights, keys)
    if op.top_p[row] < 1:
        count = _top_p(costs, ids, count, op.top_p[row], weights)
    if op.min_p[row] > 0:
        count = _keep(costs, ids, count, costs, -math.log(float(op.min_p[row])))
    if op.typical_p[row] < 1:
        count = _typical(costs, ids, count, op.typical_p[row], weights, keys)
    op.out[row] = _draw(costs, ids, count, op.noise_keys[row])
