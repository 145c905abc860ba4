"""Routing, sorting and combining for a mixture of experts in plain torch, and the layout of its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton_engine.kernels.routing import RouterOptions, Routing
from baton_engine.kernels.weight import Weight


@dataclass(frozen=True)
class ExpertStack:
    """One projection of several experts. If they are stored alike, each is a view of `joined`, for kernels."""

    experts: tuple[Weight, ...]  # each may have an input order of its own
    joined: Weight | None  # [experts * outputs, inputs], with no input order
    input_orders: Tensor | None  # [experts, width], if they are joined and have any

    @staticmethod
    def of(experts: Sequence[Weight]) -> "ExpertStack":
        unordered = [replace(expert, input_order=None) for expert in experts]
        orders = [expert.input_order for expert in experts if expert.input_order is not None]
        if len(orders) not in (0, len(experts)) or not all(unordered[0].can_join(each) for each in unordered):
            return ExpertStack(tuple(experts), None, None)
        joined, outputs = Weight.join(unordered), experts[0].outputs
        views = (
            replace(joined.take_rows(slice(index * outputs, (index + 1) * outputs)), input_order=expert.input_order)
            for index, expert in enumerate(experts)
        )
        return ExpertStack(tuple(views), joined, torch.stack(orders) if orders else None)


def route(routing: Routing, logits: Tensor, options: RouterOptions) -> None:
    scores = logits.sigmoid() if options.sigmoid else logits.softmax(1)
    values = logits
    if options.bias is not None or options.groups > 1:
        values = scores if options.bias is None else scores + options.bias
    lowest = torch.finfo(values.dtype).min
    values = values.nan_to_num(lowest, neginf=lowest)  # Only an expert that is barred gets -inf.
    if options.groups > 1:
        grouped = values.unflatten(1, (options.groups, -1))
        group_values = grouped.topk(min(2, grouped.shape[2])).values.sum(2).clamp_min(lowest)
        barred = _best_first(group_values)[:, options.top_groups :, None].expand(-1, -1, grouped.shape[2])
        values = grouped.scatter(1, barred, -torch.inf).flatten(1)
    ids = _best_first(values)[:, : routing.expert_ids.shape[1]]
    weights = scores.gather(1, ids)
    if options.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + options.eps)
    if options.expert_scales is not None:
        weights = weights * options.expert_scales[ids]
    routing.expert_ids.copy_(ids)
    routing.weights.copy_(weights * options.scale)


def _best_first(values: Tensor) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)


def sort_by_expert(routing: Routing, first_expert: int, adapter_indices: Tensor | None) -> None:
    held, top_k = len(routing.starts) - 1, routing.expert_ids.shape[1]
    experts = routing.expert_ids.flatten() - first_expert
    is_held = (experts >= 0) & (experts < held)
    sorted_experts, pairs = torch.where(is_held, experts, held).sort(stable=True)
    routing.places.copy_(torch.where(is_held, pairs.argsort(), -1).view(-1, top_k))
    routing.starts.copy_(torch.searchsorted(sorted_experts, torch.arange(held + 1, device=pairs.device)))
    routing.source_rows.copy_(torch.where(sorted_experts < held, pairs // top_k, 0))
    routing.adapter_indices.fill_(-1)
    if adapter_indices is not None:
        adapters = adapter_indices[pairs // top_k]
        is_adapted = (sorted_experts < held) & (adapters >= 0)
        routing.adapter_indices.copy_(torch.where(is_adapted, adapters * held + sorted_experts, -1))


def combine(out: Tensor, x: Tensor, routing: Routing, add: bool) -> None:
    total = out.float() if add else torch.zeros_like(out, dtype=torch.float32)
    for places, weights in zip(routing.places.T.long(), routing.weights.T, strict=True):
        total = total + torch.where(places[:, None] >= 0, x[places].float() * weights[:, None], 0)
    out.copy_(total)
