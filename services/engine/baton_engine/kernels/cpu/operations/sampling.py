"""Draws a token from a row of logits without sorting it, and gathers a row's log-probabilities.

A token's cost is (best logit - its logit) / temperature. Each filter finds its threshold by bisection and drops the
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
from baton_engine.kernels.cpu.language.values import F32, I32, Pointer, Value
from baton_engine.kernels.cpu.language.vectors import (
    absolute,
    as_ints,
    clamp_max,
    clamp_min,
    exp,
    extract_lane,
    first_lanes,
    float_with_bits,
    from_bits,
    load,
    lowest_bit,
    pad_to_lanes,
    reduce_max,
    reduce_sum,
    splat,
    store,
    to_bits,
    where,
)

LARGEST_BITS = 0x7F7FFFFF  # of the largest finite float32


class SampleArgs(NamedTuple):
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
    return 4 * (pad_to_lanes(vocabulary) + LANES)


@primitive(VECTOR)
def _uniform(ids: Pointer, first_key: Value, second_key: Value) -> Value:
    """The uniform numbers behind `reference.sampling.gumbel_noise`, for a vector of token ids."""

    def mix(x: Value) -> Value:
        x = (x ^ (x >> 16)) * 0x21F0AAAD
        x = (x ^ (x >> 15)) * 0x735A2D97
        return x ^ (x >> 15)

    bits = mix(mix(ids.read(LANES) ^ first_key.convert("trunc", I32)) + second_key.convert("trunc", I32))
    return ((bits >> 9).convert("sitofp", F32) + 0.5) * 2.0**-23


@primitive()
def _store_arange(ids: Pointer, first: Value) -> None:
    ids.write(first.vector(range(LANES), I32) + first.convert("trunc", I32))


@inline
def _apply_edits_and_mask(args: SampleArgs, row: int, edited: Floats) -> float:
    """Copy a row with its edits and its mask. Return its best logit, or NaN if the row holds NaN or +inf."""
    logits, size, valid_lanes = args.logits[row], args.vocabulary, 0xFFFF
    for at in range(0, size, LANES):
        vector = load(logits + at, size - at)
        valid_lanes &= to_bits(vector < math.inf)
        store(edited + at, vector)
    store(edited + size, splat(-math.inf))
    for edit in range(args.edit_starts[row], args.edit_starts[row + 1]):
        token, penalty = args.edit_ids[edit], args.edit_penalties[edit]
        if 0 <= token < size:
            old = edited[token]
            edited[token] = (old / penalty if old > 0 else old * penalty) + args.edit_offsets[edit]
    if args.mask_rows[row] >= 0:
        mask = args.masks[args.mask_rows[row]]
        for at in range(0, size, LANES):
            store(edited + at, where(from_bits(mask[at >> 5] >> (at & 31)), load(edited + at), -math.inf))
    best = splat(-math.inf)
    for at in range(0, size, LANES):
        best = clamp_min(best, load(edited + at))
    return float(reduce_max(best)) if valid_lanes == 0xFFFF else math.nan


@inline
def _threshold(keys: Floats, weights: Floats, count: int, target: float) -> float:
    """The lowest key at which the weights up to it reach `target`.

    The bisection runs over the bits of a float, since floats that are not negative sort as their bits do.
    """
    low, high = 0, LARGEST_BITS
    while low < high:
        middle = (low + high) >> 1
        limit, masses = float_with_bits(middle), splat(0.0)
        for at in range(0, count, LANES):
            masses += where(load(keys + at) <= limit, load(weights + at), 0.0)
        mass = reduce_sum(masses)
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
def _exponentiate(costs: Floats, weights: Floats, count: int) -> float:
    """Write exp(-cost) for each candidate, which is its probability but for a common factor, and return the sum."""
    mass = splat(0.0)
    for at in range(0, count, LANES):
        vector = exp(0.0 - load(costs + at))
        store(weights + at, vector)
        mass += vector
    return float(reduce_sum(mass))


@inline
def _top_k(costs: Floats, ids: Ints, count: int, k: int, ones: Floats, minima: Floats) -> int:
    # Split the costs into more than k buckets. The k-th lowest of the buckets' minima is a bound on the threshold.
    buckets = min(pad_to_lanes(4 * k), pad_to_lanes(count))
    for at in range(0, buckets, LANES):
        store(ones + at, splat(1.0))
        store(minima + at, splat(math.inf))
    bucket = 0
    for at in range(0, count, LANES):
        store(minima + bucket, clamp_max(load(minima + bucket), load(costs + at)))
        bucket = bucket + LANES if bucket + LANES < buckets else 0
    count = _keep(costs, ids, count, costs, _threshold(minima, ones, buckets, float(k)))
    for at in range(0, count, LANES):
        store(ones + at, splat(1.0))
    return _keep(costs, ids, count, costs, _threshold(costs, ones, count, float(k)))


@inline
def _top_p(costs: Floats, ids: Ints, count: int, p: float, weights: Floats) -> int:
    mass = _exponentiate(costs, weights, count)
    # Tokens that each hold under 1 / count of the mass to be dropped cannot add up to it.
    count = _keep(costs, ids, count, costs, max(0.0, -math.log((1 - p) * mass / count)))
    _exponentiate(costs, weights, count)
    return _keep(costs, ids, count, costs, _threshold(costs, weights, count, p * mass))


@inline
def _typical(costs: Floats, ids: Ints, count: int, p: float, weights: Floats, keys: Floats) -> int:
    """A token's surprise differs from the entropy by as much as its cost differs from the mean cost."""
    mass, weighted = _exponentiate(costs, weights, count), splat(0.0)
    for at in range(0, count, LANES):
        weighted += where(load(costs + at) < math.inf, load(costs + at) * load(weights + at), 0.0)
    mean = reduce_sum(weighted) / mass
    for at in range(0, count, LANES):
        store(keys + at, absolute(load(costs + at) - mean))
    return _keep(costs, ids, count, keys, _threshold(keys, weights, count, p * mass))


@inline
def _draw(costs: Floats, ids: Ints, count: int, key: Ints) -> int:
    """The Gumbel-max draw. The noise is below -log(1 - u), which rules most tokens out without a logarithm."""
    winner, best = -1, -math.inf
    for at in range(0, count, LANES):
        uniform, cost = _uniform(ids + at, key[0], key[1]), load(costs + at)
        bits = to_bits(1.0 - uniform <= exp(0.01 - best - cost)) & to_bits(first_lanes(count - at))
        while bits:
            index = lowest_bit(bits)
            noisy = -math.log(-math.log(extract_lane(uniform, index))) - costs[at + index]
            if noisy > best:
                winner, best = ids[at + index], noisy
            bits &= bits - 1
    return winner


def sample(args: SampleArgs, row: int, scratch: Floats) -> None:
    count, temperature = args.vocabulary, args.temperature[row]
    length = pad_to_lanes(count) + LANES
    costs, weights, keys, ids = scratch, scratch + length, scratch + 2 * length, as_ints(scratch + 3 * length)
    best = _apply_edits_and_mask(args, row, costs)
    args.out[row] = -1
    if not -math.inf < best < math.inf:
        return
    if temperature == 0:
        for at in range(0, count, LANES):
            bits = to_bits(load(costs + at) >= best)
            if bits:
                args.out[row] = at + lowest_bit(bits)
                break
        return
    for at in range(0, count, LANES):
        store(costs + at, (best - load(costs + at)) / temperature)
        _store_arange(ids + at, at)
    if 0 < args.top_k[row] < count:
        count = _top_k(costs, ids, count, args.top_k[row], weights, keys)
    if args.top_p[row] < 1:
        count = _top_p(costs, ids, count, args.top_p[row], weights)
    if args.min_p[row] > 0:
        count = _keep(costs, ids, count, costs, -math.log(float(args.min_p[row])))
    if args.typical_p[row] < 1:
        count = _typical(costs, ids, count, args.typical_p[row], weights, keys)
    args.out[row] = _draw(costs, ids, count, args.noise_keys[row])


class LogprobsArgs(NamedTuple):
    logprobs: Floats
    ranks: Ints
    top_ids: IntMatrix
    top_logprobs: FloatMatrix
    logits: FloatMatrix
    ids: Ints
    vocabulary: int
    k: int


def gather_logprobs(args: LogprobsArgs, row: int, scratch: Floats) -> None:
    logits, size, k = args.logits[row], args.vocabulary, args.k
    chosen = logits[max(0, args.ids[row])] if args.ids[row] < size else -math.inf
    top_ids, top, found = args.top_ids[row], args.top_logprobs[row], 0
    maxima, better, mass = splat(-math.inf), splat(0.0), splat(0.0)
    for at in range(0, size, LANES):
        vector = where(first_lanes(size - at), load(logits + at, size - at), -math.inf)
        maxima = clamp_min(maxima, vector)
        better += where(vector > chosen, 1.0, 0.0)
        if found < k or (k > 0 and to_bits(vector > top[k - 1])):
            for token in range(at, min(at + LANES, size)):  # an insertion sort into the best k so far
                rank = found
                while rank > 0 and logits[token] > top[rank - 1]:
                    if rank < k:
                        top[rank], top_ids[rank] = top[rank - 1], top_ids[rank - 1]
                    rank -= 1
                if rank < k:
                    top[rank], top_ids[rank] = logits[token], token
                found = min(found + 1, k)
    best = reduce_max(maxima)
    for at in range(0, size, LANES):
        mass += where(first_lanes(size - at), exp(load(logits + at, size - at) - best), 0.0)
    log_total = best + math.log(float(reduce_sum(mass)))
    args.logprobs[row], args.ranks[row] = chosen - log_total, 1 + int(reduce_sum(better))
    for rank in range(found):
        top[rank] -= log_total
