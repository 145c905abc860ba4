"""Log-probabilities of a row of logits: of one given token, with its rank, and of the best few."""

import math
from typing import NamedTuple

from baton_engine.kernels.cpu.language.extension import FloatMatrix, Floats, IntMatrix, Ints
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.vectors import (
    at_least,
    exp,
    first_lanes,
    largest,
    load,
    splat,
    to_bits,
    total,
    where,
)


class Score(NamedTuple):
    logprobs: Floats
    ranks: Ints
    top_ids: IntMatrix
    top_logprobs: FloatMatrix
    logits: FloatMatrix
    ids: Ints
    vocabulary: int
    k: int


def score(op: Score, row: int, scratch: Floats) -> None:
    logits, size, k = op.logits[row], op.vocabulary, op.k
    chosen = logits[max(0, op.ids[row])] if op.ids[row] < size else -math.inf
    top_ids, top, found = op.top_ids[row], op.top_logprobs[row], 0
    peak, better, mass = splat(-math.inf), splat(0.0), splat(0.0)
    for at in range(0, size, LANES):
        vector = where(first_lanes(size - at), load(logits + at, size - at), -math.inf)
        peak = at_least(peak, vector)
        better += where(vector > chosen, 1.0, 0.0)
        if found < k or (k > 0 and to_bits(vector > top[k - 1])):
            for token in range(at, min(at + LANES, size)):
                place = found
                while place > 0 and logits[token] > top[place - 1]:
                    if place < k:
                        top[place], top_ids[place] = top[place - 1], top_ids[place - 1]
                    place -= 1
                if place < k:
                    top[place], top_ids[place] = logits[token], token
                found = min(found + 1, k)
    best = largest(peak)
    for at in range(0, size, LANES):
        mass += where(first_lanes(size - at), exp(load(logits + at, size - at) - best), 0.0)
    log_total = best + math.log(float(total(mass)))
    op.logprobs[row], op.ranks[row] = chosen - log_total, 1 + int(total(better))
    for place in range(found):
        top[place] -= log_total
