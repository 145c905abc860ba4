"""Log-probabilities, ranks and the best tokens of each row, with no sort and no copy of the logits."""

import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.interface import LogprobsTensors
from baton_engine.kernels.triton.chip import Chip
from baton_engine.kernels.triton.sampling import first_best, row_scan


def gather_logprobs(chip: Chip, out: LogprobsTensors, logits: Tensor, ids: Tensor) -> None:
    chip.launch(
        _gather_logprobs, (len(logits),),
        out.logprobs, out.ranks, out.top_ids, out.top_ids.stride(0), out.top_logprobs, out.top_logprobs.stride(0),
        out.top_ids.shape[1], logits, logits.stride(0), ids, **row_scan(logits.shape[1]),
    )  # fmt: skip


@triton.jit(do_not_specialize=["logprobs", "ranks", "top_ids", "id_stride", "top_logprobs", "top_stride", "k", "ids"])
def _gather_logprobs(
    logprobs, ranks, top_ids, id_stride, top_logprobs, top_stride, k, all_logits, stride, ids,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits = all_logits + row * stride
    chosen = tl.load(logits + tl.maximum(tl.load(ids + row), 0))
    best, best_token = _next_best(logits, float("inf"), -1, VOCABULARY, CHUNK)
    mass, better = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.int32)
    for start in range(0, VOCABULARY, CHUNK):
        token = start + tl.arange(0, CHUNK)
        logit = tl.load(logits + token, token < VOCABULARY, other=-float("inf"))
        mass += tl.exp(logit - best)
        better += (logit > chosen).to(tl.int32)
    total = best + tl.log(tl.sum(mass))
    tl.store(logprobs + row, chosen - total)
    tl.store(ranks + row, tl.sum(better) + 1)
    for place in range(k):
        if place > 0:
            best, best_token = _next_best(logits, best, best_token, VOCABULARY, CHUNK)
        tl.store(top_ids + row * id_stride + place, best_token)
        tl.store(top_logprobs + row * top_stride + place, best - total)


@triton.jit
def _next_best(logits, last, last_token, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr):
    """What follows (last, last_token) in the order of falling logits and then rising tokens."""
    highest, tokens = tl.full((CHUNK,), -float("inf"), tl.float32), tl.full((CHUNK,), VOCABULARY - 1, tl.int32)
    for start in range(0, VOCABULARY, CHUNK):
        token = start + tl.arange(0, CHUNK)
        logit = tl.load(logits + token, token < VOCABULARY, other=-float("inf"))
        later = (logit < last) | ((logit == last) & (token > last_token))
        wins = later & ((logit > highest) | ((logit == highest) & (token < tokens)))
        highest, tokens = tl.where(wins, logit, highest), tl.where(wins, token, tokens)
    return first_best(highest, tokens, VOCABULARY)
