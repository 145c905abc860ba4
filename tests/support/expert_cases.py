"""Cases for `kernel_cases.check`: products with encoded weights, and the kernels of a mixture of experts."""

from dataclasses import replace
from functools import partial

import torch

from baton_engine.kernels.routing import RouterOptions, Routing
from tests.support.encoded_weights import FORMS, encoded_weight


def any_weight(rig, form, outputs, inputs, bias):
    if form not in FORMS:
        return rig.weight(outputs, inputs, form, bias)
    return encoded_weight(form, outputs, inputs, rig.generator, rig.random(outputs) if bias else None)[0]


def encoded_linear(rig, form):
    results = []
    for outputs, inputs, counts in [(45, 83, [3, 70]), (64, 1024, [1])]:
        weight = rig.kernels.pack(any_weight(rig, form, outputs, inputs, bias=outputs == 45))
        for rows in counts:
            results.append(rig.matrix(rows, outputs))
            rig.kernels.linear(results[-1], rig.matrix(rows, inputs), weight)
    results.append(rig.matrix(3, 1024))
    rig.kernels.embed(results[-1], weight, rig.ints([63, 0, 64]))
    return results


def zeroed_routing(rig, rows, top_k, held):
    routing = Routing.empty(rows, top_k, held, rig.kernels.device)
    for tensor in vars(routing).values():
        tensor.zero_()
    return routing


def route(rig, experts, top_k, bias=False, expert_scales=False, **rule):
    """Coarse logits, so that experts tie, and a row of equal ones."""
    logits, routing = (rig.random(6, experts) * 4).round() / 4, zeroed_routing(rig, 6, top_k, experts)
    logits[5] = 0
    options = RouterOptions(
        bias=rig.floats(rig.random(experts, scale=0.1)) if bias else None,
        expert_scales=rig.floats(rig.random(experts)) if expert_scales else None,
        **rule,
    )
    rig.kernels.route(routing, rig.floats(logits), options)
    return [routing.expert_ids, routing.weights]


def experts_layer(rig, form, choices, held=range(6)):
    """Sort, multiply twice and combine. Row r uses the experts `choices[r]`."""
    kernels, (rows, top_k) = rig.kernels, torch.tensor(choices).shape
    routing = zeroed_routing(rig, rows, top_k, len(held))
    routing = replace(routing, expert_ids=rig.ints(choices), weights=rig.floats(rig.random(rows, top_k, scale=0.5)))
    kernels.sort_by_expert(routing, held.start, rig.ints(torch.arange(rows) % 3 - 1))
    results, x = [routing.places, routing.starts, routing.source_rows, routing.adapter_indices], rig.matrix(rows, 128)
    for outputs, gather in [(64, True), (40, False)]:
        experts = [kernels.pack(any_weight(rig, form, outputs, x.shape[1], bias=not gather)) for _ in held]
        results.append(rig.matrix(rows * top_k, outputs))
        kernels.grouped_linear(results[-1], x, kernels.group_experts(experts, top_k), routing, gather)
        x = results[-1]
    for add in (False, True):
        results.append(rig.matrix(rows, 40))
        kernels.combine(results[-1], x, routing, add)
    return results


SOME_EMPTY = [[0, 5], [5, 2], [2, 0], [5, 0], [3, 5]]
ENCODED_CASES = {f"encoded-{form}": partial(encoded_linear, form=form) for form in FORMS}
EXPERT_CASES = {
    "route-softmax": partial(route, experts=12, top_k=3),
    "route-plain-softmax": partial(route, experts=60, top_k=4, renormalize=False, expert_scales=True),
    "route-groups": partial(
        route, experts=24, top_k=5, sigmoid=True, bias=True, groups=6, top_groups=2, scale=2.5, eps=1e-20
    ),
    "experts-all-rows-on-one": partial(experts_layer, form="bfloat16", choices=[[4]] * 37),
    "experts-partly-held": partial(experts_layer, form="bfloat16", choices=SOME_EMPTY, held=range(2, 5)),
    "experts-none-held": partial(experts_layer, form="bfloat16", choices=SOME_EMPTY, held=range(6, 8)),
    **{
        f"experts-{form}": partial(experts_layer, form=form, choices=SOME_EMPTY)
        for form in ("bfloat16", "fp8-groups", "q4_k", "mxfp4", "gptq-act-order")
    },
}
