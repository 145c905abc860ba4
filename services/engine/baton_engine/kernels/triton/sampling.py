"""Draws tokens on the device, with the reference's noise, no sort and no word to the host.

A token's cost is (best logit - its logit) / temperature. Each filter keeps the tokens within some distance of a
centre on that scale, and its edge is found by bisection. One pass over the vocabulary first sets aside the candidates,
the few tokens that may pass the filters, so that the bisections read only those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.interface import SamplingMetadata
from baton_engine.kernels.triton.chip import TILE_ELEMENTS, Chip
from baton_engine.sizes import ceil_div, power_of_two

LARGEST = tl.constexpr(3.4028234663852886e38)
LARGEST_BITS = tl.constexpr(0x7F7FFFFF)
EDITS = tl.constexpr(256)
BOUND_ROUNDS = tl.constexpr(9)  # They find the bound for top_k to within 1/8 of a unit of cost.
FARTHEST_BOUND = tl.constexpr(64.0)


def row_scan(vocab_size: int) -> dict[str, int]:
    """The constants of a kernel in which one program reads a whole row of logits, a chunk at a time."""
    chunk = min(power_of_two(vocab_size), 4096)  # A longer one would spill registers.
    return {"VOCABULARY": vocab_size, "CHUNK": chunk, "num_warps": max(1, chunk // 256)}


def sample(chip: Chip, out: Tensor, logits: Tensor, rows: SamplingMetadata) -> None:
    count, vocab_size = logits.shape
    edited = torch.empty(count, vocab_size, dtype=torch.float32, device=logits.device)
    chip.launch(
        _mask, (count, ceil_div(vocab_size, TILE_ELEMENTS)),
        edited, logits, logits.stride(0), rows.mask_rows, rows.masks, rows.masks.stride(0),
        VOCABULARY=vocab_size, CHUNK=TILE_ELEMENTS,
    )  # fmt: skip
    chip.launch(
        _edit, (count,),
        edited, rows.edit_starts, rows.edit_ids, rows.edit_penalties, rows.edit_offsets, VOCABULARY=vocab_size,
    )  # fmt: skip
    chip.launch(
        _draw, (count,),
        out, edited, torch.empty_like(edited, dtype=torch.int16),
        rows.temperature, rows.top_k, rows.top_p, rows.min_p, rows.typical_p,
        rows.noise_keys, *rows.noise_keys.stride(), **row_scan(vocab_size),
    )  # fmt: skip


@triton.jit(do_not_specialize=["mask_rows", "masks", "mask_stride"])
def _mask(edited, logits, stride, mask_rows, masks, mask_stride, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr):
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    live, mask_row = token < VOCABULARY, tl.load(mask_rows + row).to(tl.int64)
    logit = tl.load(logits + row * stride + token, live)
    if mask_row >= 0:
        allowed = (tl.load(masks + mask_row * mask_stride + token // 32, live) >> (token % 32)) & 1
        # NaN and +inf pass the mask, so that `_draw` sees that the row is broken.
        logit = tl.where((allowed == 0) & (logit < float("inf")), -float("inf"), logit)
    tl.store(edited + row * VOCABULARY + token, logit, live)


@triton.jit(do_not_specialize=["starts", "ids", "penalties", "offsets"])
def _edit(edited, starts, ids, penalties, offsets, VOCABULARY: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    stop = tl.load(starts + row + 1)
    for start in range(tl.load(starts + row), stop, EDITS):
        edit = start + tl.arange(0, EDITS)
        live = edit < stop
        target = edited + row * VOCABULARY + tl.load(ids + edit, live, other=0)
        logit, penalty = tl.load(target, live, other=0), tl.load(penalties + edit, live, other=1)
        logit = tl.where(logit > 0, tl.div_rn(logit, penalty), logit * penalty)
        tl.store(target, logit + tl.load(offsets + edit, live), live)


@triton.jit(
    do_not_specialize=["out", "temperatures", "top_ks", "top_ps", "min_ps", "typical_ps", "noise_keys", "key_stride"]
)
def _draw(
    out, edited, origins, temperatures, top_ks, top_ps, min_ps, typical_ps, noise_keys, key_stride, word_stride,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits, temperature = edited + row * VOCABULARY, tl.load(temperatures + row)
    highest, tokens = tl.full((CHUNK,), -float("inf"), tl.float32), tl.zeros((CHUNK,), tl.int32)
    for start in range(0, VOCABULARY, CHUNK):
        token = start + tl.arange(0, CHUNK)
        logit = tl.load(logits + token, token < VOCABULARY, other=-float("inf"))
        logit = tl.where(logit != logit, float("inf"), logit)
        highest, tokens = tl.maximum(highest, logit), tl.where(logit > highest, token, tokens)
    best, chosen = first_best(highest, tokens, VOCABULARY)
    if tl.abs(best) > LARGEST:
        chosen = -1
    elif temperature != 0:
        top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
        min_p, typical_p = tl.load(min_ps + row), tl.load(typical_ps + row)
        has_top_k, origins = (top_k > 0) & (top_k < VOCABULARY), origins + row * VOCABULARY
        if has_top_k:
            bound = _bound_top_k(tl.div_rn(best - highest, temperature), top_k)
        else:
            # The best token has a mass of 1, so all tokens beyond the first bound hold less than 1 - top_p together.
            bound = tl.minimum(tl.minimum(1 + tl.log(VOCABULARY / (1 - top_p)), -tl.log(min_p)), LARGEST)
        counts, mass = _keep_candidates(logits, origins, best, temperature, bound, VOCABULARY, CHUNK)
        candidates = (logits, counts, tl.max(counts))
        limit, centre, radius = bound, 0.0, LARGEST  # A token stays if cost <= limit and |cost - centre| <= radius.
        if has_top_k:
            limit = _edge(candidates, limit, 0.0, top_k.to(tl.float32), False, CHUNK)
            mass, _ = _moments(candidates, limit, CHUNK)
        if top_p < 1:
            limit = tl.minimum(limit, _edge(candidates, limit, 0.0, top_p * mass, True, CHUNK))
        limit = tl.minimum(limit, -tl.log(min_p))
        if typical_p < 1:
            # A token's surprise less the entropy equals its cost less the mean cost.
            mass, centre = _moments(candidates, limit, CHUNK)
            radius = _edge(candidates, limit, centre, typical_p * mass, True, CHUNK)
        key = noise_keys + row * key_stride
        first, second = tl.load(key).to(tl.uint32, bitcast=True), tl.load(key + word_stride).to(tl.uint32, bitcast=True)
        highest, lane = tl.full((CHUNK,), -float("inf"), tl.float32), tl.arange(0, CHUNK)
        for depth in range(candidates[2]):
            cost = _costs(candidates, depth, CHUNK)
            token = tl.load(origins + depth * CHUNK + lane, depth < counts, other=0).to(tl.int32) * CHUNK + lane
            kept = (cost <= limit) & (tl.abs(cost - centre) <= radius)
            noisy = tl.where(kept, _gumbel_noise(token, first, second) - cost, -float("inf"))
            highest, tokens = tl.maximum(highest, noisy), tl.where(noisy > highest, token, tokens)
        _, chosen = first_best(highest, tokens, VOCABULARY)
    tl.store(out + row, chosen)


@triton.jit
def first_best(values, tokens, VOCABULARY: tl.constexpr):
    """The highest value, and the lowest token that has it."""
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, tokens, VOCABULARY - 1))


@triton.jit
def _bound_top_k(lowest_costs, top_k):
    """A cost within which there are at least `top_k` tokens, found from the best token of each lane alone."""
    low, high, bound = 0.0, FARTHEST_BOUND, LARGEST
    for _ in range(BOUND_ROUNDS):
        middle = (low + high) / 2
        enough = tl.sum((lowest_costs <= middle).to(tl.int32)) >= top_k
        low, high = tl.where(enough, low, middle), tl.where(enough, middle, high)
        bound = tl.where(enough, middle, bound)
    return bound


@triton.jit
def _keep_candidates(logits, origins, best, temperature, bound, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr):
    """Overwrite the start of the row with the costs that are within `bound`. Returns (their counts, the row's mass).

    Token t belongs to lane t % CHUNK. A lane's nth candidate goes to element n * CHUNK + lane, and the same element of
    `origins` says which chunk it came from. So no lane needs to know where another's candidates went.
    """
    lane = tl.arange(0, CHUNK)
    counts, mass = tl.zeros((CHUNK,), tl.int32), tl.zeros((CHUNK,), tl.float32)
    for start in range(0, VOCABULARY, CHUNK):
        logit = tl.load(logits + start + lane, start + lane < VOCABULARY, other=-float("inf"))
        cost = tl.div_rn(best - logit, temperature)
        tl.debug_barrier()  # Every thread has read this chunk before any writes to it.
        tl.store(logits + counts * CHUNK + lane, cost, cost <= bound)
        tl.store(origins + counts * CHUNK + lane, start // CHUNK, cost <= bound)
        counts, mass = counts + (cost <= bound).to(tl.int32), mass + tl.exp(-cost)
    tl.debug_barrier()
    return counts, tl.sum(mass)


@triton.jit
def _costs(candidates, depth, CHUNK: tl.constexpr):
    """The cost of each lane's candidate number `depth`, or infinity where it has none."""
    costs, counts, _ = candidates
    return tl.load(costs + depth * CHUNK + tl.arange(0, CHUNK), depth < counts, other=float("inf"))


@triton.jit
def _moments(candidates, limit, CHUNK: tl.constexpr):
    """The mass of the tokens within `limit`, and their mean cost."""
    mass, weighted = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for depth in range(candidates[2]):
        cost = _costs(candidates, depth, CHUNK)
        weight = tl.exp(-cost)
        mass += tl.where(cost <= limit, weight, 0)
        weighted += tl.where(cost <= limit, weight * cost, 0)
    return tl.sum(mass), tl.sum(weighted) / tl.sum(mass)


@triton.jit
def _edge(candidates, limit, centre, target, BY_MASS: tl.constexpr, CHUNK: tl.constexpr):
    """The least distance from `centre` within which there is a token, and `target` in mass or in number.

    Floats that are not negative are ordered as their bits are, so the search is exact and takes at most 31 rounds.
    It takes far fewer, since each bound moves on to the nearest distance that a token really has.
    """
    low, high = tl.zeros((), tl.int32), tl.full((), LARGEST_BITS, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        held = tl.zeros((CHUNK,), tl.float32)
        below, above = tl.full((CHUNK,), -1, tl.int32), tl.full((CHUNK,), LARGEST_BITS, tl.int32)
        for depth in range(candidates[2]):
            cost = _costs(candidates, depth, CHUNK)
            distance = tl.where(cost <= limit, tl.abs(cost - centre), LARGEST).to(tl.int32, bitcast=True)
            inside = distance <= middle
            held += tl.where(inside, tl.exp(-cost) if BY_MASS else 1.0, 0)
            below = tl.where(inside, tl.maximum(below, distance), below)
            above = tl.where(inside, above, tl.minimum(above, distance))
        nearest = tl.max(below)
        if (tl.sum(held) >= target) & (nearest >= 0):
            high = nearest
        else:
            low = tl.min(above)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def _gumbel_noise(token, first, second):
    """The same function as `reference.sampling.gumbel_noise`."""
    bits = _mix(_mix(token.to(tl.uint32) ^ first) + second)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * (1 / (1 << 23))))


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)
