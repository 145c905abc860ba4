"""Draws tokens on the device, with the reference's noise, no sort and no word to the host.

A token's cost is (best logit - its logit) / temperature. Each filter keeps the tokens within some distance of a
centre on that scale, and its edge is found by bisection over a row that stays in the L2 cache.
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


def row_scan(vocab_size: int) -> dict[str, int]:
    """The constants of a kernel in which one program reads a whole row of logits, a chunk at a time."""
    chunk = min(power_of_two(vocab_size), 8192)
    return {"VOCABULARY": vocab_size, "CHUNK": chunk, "num_warps": max(1, chunk // 512)}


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
        out, edited, rows.temperature, rows.top_k, rows.top_p, rows.min_p, rows.typical_p,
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
    out, edited, temperatures, top_ks, top_ps, min_ps, typical_ps, noise_keys, key_stride, word_stride,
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
        source = (logits, best, temperature)
        top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
        min_p, typical_p = tl.load(min_ps + row), tl.load(typical_ps + row)
        limit, centre, radius = LARGEST, 0.0, LARGEST  # A token stays if cost <= limit and |cost - centre| <= radius.
        if (top_k > 0) & (top_k < VOCABULARY):
            limit = _edge(source, limit, 0.0, top_k.to(tl.float32), False, VOCABULARY, CHUNK)
        if top_p < 1:
            mass, _ = _moments(source, limit, VOCABULARY, CHUNK)
            limit = tl.minimum(limit, _edge(source, limit, 0.0, top_p * mass, True, VOCABULARY, CHUNK))
        limit = tl.minimum(limit, -tl.log(min_p))
        if typical_p < 1:
            # A token's surprise less the entropy equals its cost less the mean cost.
            mass, centre = _moments(source, limit, VOCABULARY, CHUNK)
            radius = _edge(source, limit, centre, typical_p * mass, True, VOCABULARY, CHUNK)
        key = noise_keys + row * key_stride
        first, second = tl.load(key).to(tl.uint32, bitcast=True), tl.load(key + word_stride).to(tl.uint32, bitcast=True)
        highest = tl.full((CHUNK,), -float("inf"), tl.float32)
        for start in range(0, VOCABULARY, CHUNK):
            token, cost = _costs(source, start, VOCABULARY, CHUNK)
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
def _costs(source, start, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr):
    logits, best, temperature = source
    token = start + tl.arange(0, CHUNK)
    logit = tl.load(logits + token, token < VOCABULARY, other=-float("inf"))
    # Rounded exactly, so that every pass gets the same bits and a token at an edge stays on its side.
    return token, tl.div_rn(best - logit, temperature)


@triton.jit
def _moments(source, limit, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr):
    """The mass of the tokens within `limit`, and their mean cost."""
    mass, weighted = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for start in range(0, VOCABULARY, CHUNK):
        _, cost = _costs(source, start, VOCABULARY, CHUNK)
        weight = tl.exp(-cost)
        mass += tl.where(cost <= limit, weight, 0)
        weighted += tl.where(cost <= limit, weight * cost, 0)
    return tl.sum(mass), tl.sum(weighted) / tl.sum(mass)


@triton.jit
def _edge(source, limit, centre, target, BY_MASS: tl.constexpr, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr):
    """The least distance from `centre` within which there is a token, and `target` in mass or in number.

    Floats that are not negative are ordered as their bits are, so the search is exact and takes at most 31 rounds.
    It takes far fewer, since each bound moves on to the nearest distance that a token really has.
    """
    low, high = tl.zeros((), tl.int32), tl.full((), LARGEST_BITS, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        held = tl.zeros((CHUNK,), tl.float32)
        below, above = tl.full((CHUNK,), -1, tl.int32), tl.full((CHUNK,), LARGEST_BITS, tl.int32)
        for start in range(0, VOCABULARY, CHUNK):
            _, cost = _costs(source, start, VOCABULARY, CHUNK)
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
