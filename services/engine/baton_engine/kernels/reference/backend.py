"""Each operation of the kernel interface as a few lines of torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from baton_engine.kernels.interface import (
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    AttentionMetadata,
    AttentionOptions,
    Kernels,
    LogprobsTensors,
    LoraWeights,
    PoolKind,
    Rotary,
    SamplingMetadata,
    Target,
    storage_dtypes,
)
from baton_engine.kernels.recurrence import ConvWeights, ScanWeights, StateMetadata
from baton_engine.kernels.reference import experts, recurrence, sampling
from baton_engine.kernels.reference.attention import PagedKV, paged_attention, rotate
from baton_engine.kernels.reference.experts import ExpertStack
from baton_engine.kernels.routing import RouterOptions, Routing
from baton_engine.kernels.weight import Weight
from baton_shared.prefix import BLOCK_SIZE

# Elements of a quantized weight. Each takes 12 bytes while it is dequantized, so a whole head would take gigabytes.
MAX_DEQUANTIZED = 1 << 24

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "clamped_swiglu": lambda x: functional.silu(SWIGLU_ALPHA * x.clamp(max=SWIGLU_LIMIT)) / SWIGLU_ALPHA,
}


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.activation_dtype, self.kv_dtype = storage_dtypes("reference", target)

    def pack(self, weight: Weight) -> Weight:
        packed = weight.map(lambda tensor: tensor.to(self.device, copy=True).contiguous())
        return packed if weight.scales is not None else replace(packed, values=packed.values.to(self.activation_dtype))

    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int, latent_size: int = 0) -> PagedKV:
        keys = torch.empty(num_blocks, BLOCK_SIZE, kv_heads, head_size, dtype=self.kv_dtype, device=self.device)
        return PagedKV(keys, None if latent_size else torch.empty_like(keys), latent_size)

    def view_cache(self, memory: Tensor, kv_heads: int, head_size: int, latent_size: int = 0) -> PagedKV:
        parts = memory.view(self.kv_dtype).unflatten(1, (-1, BLOCK_SIZE, kv_heads, head_size))
        return PagedKV(parts[:, 0], None if latent_size else parts[:, 1], latent_size)

    def embed(self, out: Tensor, table: Weight, ids: Tensor, first_id: int = 0, add: bool = False) -> None:
        rows = ids.long() - first_id
        inside = (rows >= 0) & (rows < table.outputs)
        found = torch.where(inside[:, None], table.take_rows(torch.where(inside, rows, 0)).dequantize(out.dtype), 0)
        out.copy_(out + found if add else found)

    def norm(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        centered: bool,
        residual: Tensor | None = None,
    ) -> None:
        if residual is not None:
            x = residual.add_(x)
        groups = x.float().unflatten(1, (-1, len(weight)))
        if centered:
            groups = groups - groups.mean(-1, keepdim=True)
        groups = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + eps) * weight
        out.copy_((groups if bias is None else groups + bias).flatten(1))

    def linear(self, out: Tensor, x: Tensor, weight: Weight) -> None:
        step = weight.outputs if weight.scales is None else max(1, MAX_DEQUANTIZED // weight.inputs)
        for start in range(0, weight.outputs, step):
            part = weight.take_rows(slice(start, start + step))
            bias = None if part.bias is None else part.bias.to(x.dtype)
            out[:, start : start + step] = functional.linear(x, part.dequantize(x.dtype), bias)

    def add_lora(self, out: Tensor, x: Tensor, lora: LoraWeights, adapter_indices: Tensor) -> None:
        for index in adapter_indices.unique().tolist():
            if index >= 0 and (rank := int(lora.ranks[index])):
                rows = adapter_indices == index
                a = lora.a[index, :rank].unflatten(1, (-1, x.shape[1] // lora.heads))  # [rank, heads or 1, inputs]
                b = lora.b[index, :rank].unflatten(1, (-1, out.shape[1] // lora.heads))
                by_head = x[rows].unflatten(1, (lora.heads, -1)).transpose(0, 1)
                out[rows] += (by_head @ a.permute(1, 2, 0) @ b.transpose(0, 1)).transpose(0, 1).flatten(1)

    def group_experts(self, experts: Sequence[Weight], top_k: int) -> ExpertStack:
        return ExpertStack.of(experts)

    def route(self, routing: Routing, logits: Tensor, options: RouterOptions) -> None:
        experts.route(routing, logits, options)

    def sort_by_expert(self, routing: Routing, first_expert: int, adapter_indices: Tensor | None) -> None:
        experts.sort_by_expert(routing, first_expert, adapter_indices)

    def grouped_linear(self, out: Tensor, x: Tensor, weight: ExpertStack, routing: Routing, gather: bool) -> None:
        for expert, (start, stop) in zip(weight.experts, pairwise(routing.starts.tolist()), strict=True):
            if stop > start:
                rows = x[routing.source_rows[start:stop].long()] if gather else x[start:stop]
                ReferenceKernels.linear(self, out[start:stop], rows, expert)

    def combine(self, out: Tensor, x: Tensor, routing: Routing, add: bool) -> None:
        experts.combine(out, x, routing, add)

    def activate(self, out: Tensor, x: Tensor, kind: Activation, multiplier: Tensor | None = None) -> None:
        result = ACTIVATIONS[kind](x.float())
        if kind == "clamped_swiglu" and multiplier is not None:
            multiplier = multiplier.float().clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
        out.copy_(result if multiplier is None else result * multiplier)

    def add(self, out: Tensor, x: Tensor, y: Tensor) -> None:
        out.copy_(x + y)

    def clamp(self, x: Tensor, limit: float) -> None:
        x.clamp_(-limit, limit)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        x.copy_(cap * torch.tanh(x.float() / cap))

    def scale(self, x: Tensor, factor: float, row_factors: Tensor | None = None) -> None:
        x.mul_(factor if row_factors is None else factor * row_factors[:, None])

    def gather_rows(self, out: Tensor, x: Tensor, rows: Tensor) -> None:
        out.copy_(x[rows.long()])

    def pool(self, out: Tensor, x: Tensor, spans: Tensor, kind: PoolKind) -> None:
        for pooled, (origin, start, stop) in zip(out, spans.tolist(), strict=True):
            rows = x[start:stop].float()
            if kind == "max":
                pooled.copy_(rows.amax(0))
            elif kind == "weightedmean":
                weights = torch.arange(start, stop, device=x.device) - origin + 1.0
                pooled.copy_(weights @ rows / weights.sum())
            else:
                pooled.copy_(rows.sum(0) / (len(rows) if kind == "mean" else len(rows) ** 0.5))

    def rotate(self, q: Tensor, head_size: int, rotary: Rotary, positions: Tensor) -> None:
        q.copy_(rotate(q, head_size, rotary, positions))

    def rotate_and_store(
        self,
        q: Tensor | None,
        k: Tensor,
        v: Tensor | None,
        cache: PagedKV,
        cache_indices: Tensor,
        rotary: Rotary | None = None,
        positions: Tensor | None = None,
    ) -> None:
        if rotary is not None:
            assert positions is not None
            k = rotate(k, cache.head_size, rotary, positions)
            if q is not None:
                q.copy_(rotate(q, cache.head_size, rotary, positions))
        cache.store(k, v, cache_indices)

    def attention(
        self, out: Tensor, q: Tensor, cache: PagedKV, metadata: AttentionMetadata, options: AttentionOptions
    ) -> None:
        paged_attention(out, q, cache, metadata, options)

    def causal_conv(
        self,
        out: Tensor,
        x: Tensor,
        weights: ConvWeights,
        pages: Tensor,
        metadata: StateMetadata,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        recurrence.causal_conv(out, x, weights, pages, metadata, gates)

    def recurrent_scan(
        self,
        out: Tensor,
        qkv: tuple[Tensor, Tensor, Tensor],
        steps: Tensor,
        betas: Tensor | None,
        weights: ScanWeights,
        pages: Tensor,
        metadata: StateMetadata,
    ) -> None:
        recurrence.recurrent_scan(out, qkv, steps, betas, weights, pages, metadata)

    def sample(self, out: Tensor, logits: Tensor, rows: SamplingMetadata) -> None:
        out.copy_(sampling.sample(logits, rows))

    def gather_logprobs(self, out: LogprobsTensors, logits: Tensor, ids: Tensor) -> None:
        sampling.gather_logprobs(out, logits, ids)
