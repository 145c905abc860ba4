"""A mixture of experts: choosing them, sorting the pairs, the grouped product, and adding up each row's results.

The grouped product has no arithmetic of its own. It runs the ordinary product's kernel on each expert's rows, so it
serves every kind of weight, and a row gets the same bits however many others chose its expert.
"""

import math
from typing import NamedTuple

from baton_engine.kernels.cpu.language.extension import FloatMatrix, Floats, IntMatrix, Ints, Words, inline, stride
from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.threads import call_kernel, to_address
from baton_engine.kernels.cpu.language.vectors import (
    clamp_max,
    clamp_min,
    exp,
    first_lanes,
    load,
    lowest_bit,
    multiply_add,
    pad_to_lanes,
    reduce_max,
    reduce_sum,
    splat,
    store,
    to_bits,
    where,
)
from baton_engine.kernels.cpu.thread_pool import ARGUMENTS, CODE

LARGEST = 3.4028234663852886e38  # of float32
BARRED = -math.inf  # the value of an expert that is taken already, is outside the best groups, or is padding


class RouteArgs(NamedTuple):
    expert_ids: IntMatrix
    weights: FloatMatrix
    logits: FloatMatrix
    experts: int
    top_k: int
    sigmoid: bool
    bias: Floats
    has_bias: bool
    groups: int
    top_groups: int
    renormalize: bool
    eps: float
    scale: float
    expert_scales: Floats
    has_expert_scales: bool


@inline
def _take_best(values: Floats, count: int) -> int:
    """The first index of the highest value, which is then barred."""
    maxima = splat(BARRED)
    for at in range(0, count, LANES):
        maxima = clamp_min(maxima, where(first_lanes(count - at), load(values + at, count - at), BARRED))
    highest = reduce_max(maxima)
    for at in range(0, count, LANES):
        found = to_bits(load(values + at, count - at) >= highest) & to_bits(first_lanes(count - at))
        if found:
            index: int = at + lowest_bit(found)
            values[index] = BARRED
            return index
    return 0


@inline
def _write_scores(scores: Floats, logits: Floats, experts: int, sigmoid: bool) -> None:
    if sigmoid:
        for at in range(0, experts, LANES):
            store(scores + at, 1.0 / (exp(0.0 - load(logits + at, experts - at)) + 1.0))
        return
    maxima, sums = splat(BARRED), splat(0.0)
    for at in range(0, experts, LANES):
        maxima = clamp_min(maxima, where(first_lanes(experts - at), load(logits + at, experts - at), BARRED))
    highest = reduce_max(maxima)
    for at in range(0, experts, LANES):
        powers = where(first_lanes(experts - at), exp(load(logits + at, experts - at) - highest), 0.0)
        store(scores + at, powers)
        sums += powers
    total = reduce_sum(sums)
    for at in range(0, experts, LANES):
        store(scores + at, load(scores + at) / total)


@inline
def _bar_groups(values: Floats, group_values: Floats, groups: int, size: int, top_groups: int) -> None:
    for group in range(groups):
        members = values + group * size
        best, second = members[0], members[0] * 0
        for index in range(1, size):
            lower = min(best, members[index])
            best, second = max(best, members[index]), lower if index == 1 else max(second, lower)
        group_values[group] = max(best + second, -LARGEST)
    for _ in range(top_groups):
        _take_best(group_values, groups)
    for group in range(groups):
        if group_values[group] != BARRED:
            for index in range(size):
                values[group * size + index] = BARRED


def route(args: RouteArgs, row: int, scratch: Floats) -> None:
    experts, logits, ids, weights = args.experts, args.logits[row], args.expert_ids[row], args.weights[row]
    scores, values = scratch, scratch + pad_to_lanes(experts)
    _write_scores(scores, logits, experts, args.sigmoid)
    for at in range(0, experts, LANES):
        value = load(scores + at) if args.has_bias or args.groups > 1 else load(logits + at, experts - at)
        if args.has_bias:
            value += load(args.bias + at, experts - at)
        store(values + at, clamp_max(clamp_min(splat(-LARGEST), value), LARGEST))  # NaN becomes the lowest number.
    if args.groups > 1:
        _bar_groups(values, values + pad_to_lanes(experts), args.groups, experts // args.groups, args.top_groups)
    total = args.eps
    for choice in range(args.top_k):
        ids[choice] = _take_best(values, experts)
        total += scores[ids[choice]]
    for choice in range(args.top_k):
        weight = scores[ids[choice]] / total if args.renormalize else scores[ids[choice]]
        if args.has_expert_scales:
            weight *= args.expert_scales[ids[choice]]
        weights[choice] = weight * args.scale


class SortArgs(NamedTuple):
    expert_ids: Ints
    places: Ints
    starts: Ints
    source_rows: Ints
    adapter_indices: Ints
    row_adapters: Ints
    has_adapters: bool
    pairs: int
    top_k: int
    first_expert: int
    held: int


def sort_by_expert(args: SortArgs, item: int, scratch: Floats) -> None:
    """A counting sort, as one work item. `starts` first holds where each expert's run ends, and fills it backwards."""
    starts, held = args.starts, args.held
    for expert in range(held + 1):
        starts[expert] = 0
    for pair in range(args.pairs):
        args.source_rows[pair], args.adapter_indices[pair], args.places[pair] = 0, -1, -1
        if 0 <= args.expert_ids[pair] - args.first_expert < held:
            starts[args.expert_ids[pair] - args.first_expert] += 1
    for expert in range(held):
        starts[expert + 1] += starts[expert]
    for pair in range(args.pairs - 1, -1, -1):
        expert, row = args.expert_ids[pair] - args.first_expert, pair // args.top_k
        if 0 <= expert < held:
            starts[expert] -= 1
            args.places[pair], args.source_rows[starts[expert]] = starts[expert], row
            if args.has_adapters and args.row_adapters[row] >= 0:
                args.adapter_indices[starts[expert]] = args.row_adapters[row] * held + expert


class PlanArgs(NamedTuple):
    """A product is an encoded operation of `length` words. The `_word` fields say where its arguments lie."""

    plan: Words  # the number of products, and then the products
    templates: Words  # a product for each expert, on no rows
    starts: Ints
    out: FloatMatrix
    x: FloatMatrix
    held: int
    max_rows: int
    length: int
    out_word: int
    x_word: int
    rows_word: int
    step_stride_word: int
    step_stride: int  # 0 for a product in floats, which has none


def plan_products(args: PlanArgs, item: int, scratch: Floats) -> None:
    """List a product for each expert that has rows, or several of equal size if it has more than `max_rows`."""
    count = 0
    for expert in range(args.held):
        first, rows = args.starts[expert], args.starts[expert + 1] - args.starts[expert]
        blocks = (rows + args.max_rows - 1) // args.max_rows
        for block in range(blocks):
            product, row = args.plan + 1 + count * args.length, first + rows * block // blocks
            for word in range(args.length):
                product[word] = args.templates[expert * args.length + word]
            product[args.out_word], product[args.out_word + 1] = to_address(args.out[row]), stride(args.out)
            product[args.x_word], product[args.x_word + 1] = to_address(args.x[row]), stride(args.x)
            product[args.rows_word] = first + rows * (block + 1) // blocks - row
            if args.step_stride:
                product[args.step_stride_word] = args.step_stride
            count += 1
    args.plan[0] = count


class RunPlanArgs(NamedTuple):
    plan: Words
    length: int
    product_items: int  # the work items of each product
    shares: int


def run_plan(args: RunPlanArgs, share: int, scratch: Floats) -> None:
    """A captured step has a fixed number of work items, so each takes an equal share of whatever was planned."""
    total = args.plan[0] * args.product_items
    for at in range(total * share // args.shares, total * (share + 1) // args.shares):
        index, item = divmod(at, args.product_items)
        product = args.plan + 1 + index * args.length
        call_kernel(product[CODE], product + ARGUMENTS, item, to_address(scratch))


class CombineArgs(NamedTuple):
    out: FloatMatrix
    x: FloatMatrix
    places: IntMatrix
    weights: FloatMatrix
    top_k: int
    width: int
    add: bool


def combine(args: CombineArgs, row: int, scratch: Floats) -> None:
    out, places, weights = args.out[row], args.places[row], args.weights[row]
    for at in range(0, args.width, LANES):
        count = args.width - at
        total = load(out + at, count) if args.add else splat(0.0)
        for choice in range(args.top_k):
            if places[choice] >= 0:
                total = multiply_add(load(args.x[places[choice]] + at, count), splat(weights[choice]), total)
        store(out + at, total, count)
