"""Chooses each row's experts, sorts the pairs by expert, and adds up the experts' results, all on the device."""

import triton
import triton.language as tl
from torch import Tensor

from baton_engine.kernels.routing import RouterOptions, Routing
from baton_engine.kernels.triton.chip import TILE_ELEMENTS, Chip, wait_for_inputs
from baton_engine.sizes import ceil_div, power_of_two

LOWEST = tl.constexpr(-3.4028234663852886e38)  # what NaN counts as; only an expert that is barred or taken is lower


def route(chip: Chip, routing: Routing, logits: Tensor, options: RouterOptions) -> None:
    (rows, top_k), experts = routing.expert_ids.shape, logits.shape[1]
    chip.launch(
        _route, (rows,), routing.expert_ids, routing.weights, logits, logits.stride(0),
        options.bias, options.expert_scales, float(options.eps), float(options.scale),
        EXPERTS=experts, TOP_K=top_k, GROUPS=options.groups, TOP_GROUPS=options.top_groups, SIGMOID=options.sigmoid,
        RENORMALIZE=options.renormalize, COLUMNS=power_of_two(experts), CHOICES=power_of_two(top_k), num_warps=1,
    )  # fmt: skip


def sort_by_expert(chip: Chip, routing: Routing, first_expert: int, adapter_indices: Tensor | None) -> None:
    held, pairs = len(routing.starts) - 1, routing.expert_ids.numel()
    chip.launch(
        _sort_by_expert, (held + 1,), routing.places, routing.starts, routing.source_rows, routing.adapter_indices,
        routing.expert_ids, adapter_indices, pairs, first_expert, held,
        TOP_K=routing.expert_ids.shape[1], CHUNK=TILE_ELEMENTS // 2,
    )  # fmt: skip


def combine(chip: Chip, out: Tensor, x: Tensor, routing: Routing, add: bool) -> None:
    rows, width = out.shape
    columns = min(power_of_two(width), TILE_ELEMENTS // 2)
    chip.launch(
        _combine, (rows, ceil_div(width, columns)), out, out.stride(0), x, x.stride(0), routing.places, routing.weights,
        TOP_K=routing.places.shape[1], ADD=add, WIDTH=width, COLUMNS=columns,
    )  # fmt: skip


@triton.jit(do_not_specialize=["expert_ids", "weights"])
def _route(
    expert_ids, weights, all_logits, stride, bias, expert_scales, eps, scale,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr, COLUMNS: tl.constexpr, CHOICES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAP)
    row, expert, choice = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS), tl.arange(0, CHOICES)
    logits = tl.load(all_logits + row * stride + expert, expert < EXPERTS, other=-float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    values = logits
    if bias is not None:
        values = scores + tl.load(bias + expert, expert < EXPERTS, other=0)
    elif GROUPS > 1:
        values = scores
    values = tl.where(expert < EXPERTS, tl.where(values > LOWEST, values, LOWEST), -float("inf"))
    if GROUPS > 1:
        values = _bar_worse_groups(values, expert, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)

    ids, chosen, taken = tl.zeros((CHOICES,), tl.int32), tl.zeros((CHOICES,), tl.float32), expert >= EXPERTS
    for k in range(TOP_K):
        best = tl.min(tl.where((values == tl.max(values)) & ~taken, expert, EXPERTS - 1))
        ids = tl.where(choice == k, best, ids)
        chosen = tl.where(choice == k, tl.sum(tl.where(expert == best, scores, 0)), chosen)
        taken |= expert == best
        values = tl.where(taken, -float("inf"), values)
    if RENORMALIZE:
        chosen /= tl.sum(chosen) + eps
    if expert_scales is not None:
        chosen *= tl.load(expert_scales + ids)
    tl.store(expert_ids + row * TOP_K + choice, ids, choice < TOP_K)
    tl.store(weights + row * TOP_K + choice, chosen * scale, choice < TOP_K)


@triton.jit
def _bar_worse_groups(values, expert, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    group = expert // SIZE
    group_values = tl.full(values.shape, -float("inf"), tl.float32)  # for each expert, that of its group
    for each in range(GROUPS):
        own = tl.where(group == each, values, -float("inf"))
        total = tl.max(own)
        if SIZE > 1:
            best = tl.min(tl.where(own == total, expert, SIZE * GROUPS))
            total = tl.maximum(total + tl.max(tl.where(expert == best, -float("inf"), own)), LOWEST)
        group_values = tl.where(group == each, total, group_values)
    for _ in range(TOP_GROUPS):
        best_group = tl.min(tl.where(group_values == tl.max(group_values), group, GROUPS))
        group_values = tl.where(group == best_group, -float("inf"), group_values)
    return tl.where(group_values == -float("inf"), values, -float("inf"))


@triton.jit(
    do_not_specialize=[
        "places", "starts", "source_rows", "pair_adapters", "expert_ids", "row_adapters", "pairs", "first_expert",
        "held",
    ]
)  # fmt: skip
def _sort_by_expert(
    places, starts, source_rows, pair_adapters, expert_ids, row_adapters, pairs, first_expert, held,
    TOP_K: tl.constexpr, CHUNK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program counts the pairs that come before its expert's, then places its own. The last takes those not held."""
    wait_for_inputs(OVERLAP)
    own, earlier = tl.program_id(0), tl.zeros((CHUNK,), tl.int32)
    for first in range(0, pairs, CHUNK):
        earlier += (_held_experts(expert_ids, first, pairs, first_expert, held, CHUNK) < own).to(tl.int32)
    start = tl.sum(earlier)
    tl.store(starts + own, start)
    for first in range(0, pairs, CHUNK):
        pair = first + tl.arange(0, CHUNK)
        is_own = _held_experts(expert_ids, first, pairs, first_expert, held, CHUNK) == own
        place = start + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(places + pair, tl.where(own < held, place, -1), is_own)
        tl.store(source_rows + place, tl.where(own < held, pair // TOP_K, 0), is_own)
        adapters = tl.full((CHUNK,), -1, tl.int32)
        if row_adapters is not None:
            adapters = tl.load(row_adapters + pair // TOP_K, is_own, other=-1)
            adapters = tl.where(own < held, tl.where(adapters >= 0, adapters * held + own, -1), -1)
        tl.store(pair_adapters + place, adapters, is_own)
        start += tl.sum(is_own.to(tl.int32))


@triton.jit
def _held_experts(expert_ids, first, pairs, first_expert, held, CHUNK: tl.constexpr):
    """Each pair's index among the held experts; `held` if its expert is not, and more past the last pair."""
    pair = first + tl.arange(0, CHUNK)
    expert = tl.load(expert_ids + pair, pair < pairs, other=0) - first_expert
    return tl.where(pair < pairs, tl.where((expert >= 0) & (expert < held), expert, held), held + 1)


@triton.jit(do_not_specialize=["places", "weights"])
def _combine(
    out, out_stride, x, x_stride, places, weights,
    TOP_K: tl.constexpr, ADD: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    if ADD:
        total = tl.load(out + row * out_stride + column, column < WIDTH).to(tl.float32)
    for k in tl.static_range(TOP_K):
        place, weight = tl.load(places + row * TOP_K + k).to(tl.int64), tl.load(weights + row * TOP_K + k)
        term = tl.load(x + place * x_stride + column, column < tl.where(place >= 0, WIDTH, 0), other=0)
        total += term.to(tl.float32) * tl.where(place >= 0, weight, 0)
    tl.store(out + row * out_stride + column, total, column < WIDTH)
