"""Multi-head latent attention (MLA) in its absorbed form, for prompts and decodes alike.

A head's key is its part of `kv_up` times a token's latent. Multiplying the query by that matrix instead gives the same
score, so attention runs on the cached latents as one KV head, and the other part of `kv_up` is applied to its result.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from baton_engine.kernels.interface import AttentionOptions, GroupedWeight, LoraWeights
from baton_engine.kernels.routing import Routing
from baton_engine.kernels.weight import Weight
from baton_engine.models.buffers import Activations, Scratch
from baton_engine.models.builder import LayerBuilder
from baton_engine.models.interface import Batch
from baton_engine.models.linear import LoraDelta, empty_lora
from baton_engine.models.sublayer_spec import LatentAttentionSpec
from baton_engine.models.sublayers import Sublayer, Weights
from baton_engine.models.weight_spec import WeightSpec


class AbsorbedProjection:
    """The two parts of `kv_up`, with their adapters. Each head has a matrix of its own, as an expert does.

    So they are grouped products over the pairs of a row and a head, in the order of `Activations.by_head`.
    """

    def __init__(self, spec: LatentAttentionSpec, weight_spec: WeightSpec, builder: LayerBuilder) -> None:
        self._spec, self._weight_spec, self._kernels = spec, weight_spec, builder.kernels
        self._own_rows, weight = builder.comm.shard.outputs(weight_spec), builder.source.matrix(weight_spec)
        size, unrotated = weight_spec.head_size, spec.unrotated_size
        heads = [weight.take_rows(slice(start, start + size)) for start in range(0, weight.outputs, size)]
        self.heads = len(heads)
        # Scales run along a row, so a quantized weight cannot stay quantized once it is transposed.
        keys = [Weight(head.take_rows(slice(unrotated)).dequantize(builder.source.dtype).T) for head in heads]
        self._keys = self._grouped(keys)
        self._values = self._grouped([head.take_rows(slice(unrotated, None)) for head in heads])
        # The widths of a and b for the queries, and for the values. All heads share the side that the latent is on.
        self._adapter_widths = [
            (self.heads * (spec.rotary.size + unrotated), spec.cache.head_size),
            (spec.latent_size, self.heads * spec.value_size),
        ]
        self._adapters: Sequence[LoraWeights] = ()

    def _grouped(self, weights: Sequence[Weight]) -> GroupedWeight:
        packed = [self._kernels.pack(weight.map(Tensor.contiguous)) for weight in weights]
        return self._kernels.group_experts(packed, top_k=len(packed))

    def absorb(
        self, out: Tensor, q: Tensor, scratch: Scratch, by_head: Routing, adapter_indices: Tensor | None
    ) -> None:
        """Turn each head's query into one for the cached keys. Its rotary part is only copied."""
        kernels, rotary_size = self._kernels, self._spec.rotary.size
        rotated, unrotated = self._by_pair(q).split([rotary_size, self._spec.unrotated_size], dim=1)
        results = scratch.repeated(self.heads)[rotary_size, self._spec.latent_size]
        kernels.gather_rows(results.parts[0], rotated, by_head.source_rows)
        kernels.grouped_linear(results.parts[1], unrotated, self._keys, by_head, gather=True)
        kernels.gather_rows(self._by_pair(out), results.whole, by_head.places[:, 0])
        if adapter_indices is not None and self._adapters:
            kernels.add_lora(out, q, self._adapters[0], adapter_indices)

    def expand(
        self, out: Tensor, x: Tensor, scratch: Scratch, by_head: Routing, adapter_indices: Tensor | None
    ) -> None:
        """Turn each head's mean of latents into its mean of values."""
        kernels, results = self._kernels, scratch.repeated(self.heads)[(self._spec.value_size,)].whole
        kernels.grouped_linear(results, self._by_pair(x), self._values, by_head, gather=True)
        kernels.gather_rows(self._by_pair(out), results, by_head.places[:, 0])
        if adapter_indices is not None and self._adapters:
            kernels.add_lora(out, x, self._adapters[1], adapter_indices)

    def _by_pair(self, x: Tensor) -> Tensor:
        return x.view(len(x) * self.heads, -1)

    def adapter_bytes(self, max_loras: int, max_rank: int) -> int:
        return max_loras * max_rank * sum(map(sum, self._adapter_widths)) * self._kernels.activation_dtype.itemsize

    def reserve_adapters(self, max_loras: int, max_rank: int) -> None:
        self._adapters = self._adapters or [
            replace(empty_lora(self._kernels, max_loras, max_rank, inputs, outputs), heads=self.heads)
            for inputs, outputs in self._adapter_widths
        ]

    def set_random_adapter(self, rank: int, generator: torch.Generator) -> None:
        outputs, inputs = self._weight_spec.shape
        self.set_adapter(0, {self._weight_spec: LoraDelta.random(rank, outputs, inputs, generator)})

    def set_adapter(self, index: int, changes: Mapping[WeightSpec, LoraDelta]) -> None:
        (queries, values), spec, rank = self._adapters, self._spec, 0
        if change := changes.get(self._weight_spec):
            rank, zero_rotary = len(change.a), (spec.rotary.size, 0)
            b = change.b[:, self._own_rows].unflatten(1, (self.heads, -1))
            # A query meets the keys' matrix transposed, so there a and b change places.
            queries.a[index, :rank] = functional.pad(b[..., : spec.unrotated_size], zero_rotary).flatten(1)
            queries.b[index, :rank] = functional.pad(change.a, zero_rotary)
            values.a[index, :rank] = change.a
            values.b[index, :rank] = b[..., spec.unrotated_size :].flatten(1)
        queries.ranks[index] = values.ranks[index] = rank


class LatentAttention(Sublayer):
    def __init__(self, spec: LatentAttentionSpec, layer: int, weights: Weights, builder: LayerBuilder) -> None:
        self._spec, self._kernels = spec, builder.kernels
        self._down = builder.linear(*(weights[role] for role in ("q_down", "kv_down") if role in weights))
        self._q_norm = builder.norm(weights["q_latent_norm"]) if spec.query_rank else None
        self._kv_norm = builder.norm(weights["kv_latent_norm"])
        self._q = builder.linear(weights["q_up" if spec.query_rank else "q"])
        self._kv_up = AbsorbedProjection(spec, weights["kv_up"], builder)
        builder.linears.append(self._kv_up)
        self._out = builder.linear(weights["out"])
        self._rotary, query_scaling = builder.rotary(spec.rotary), spec.rotary.query_scaling
        self._query_factors = builder.query_factors(query_scaling) if query_scaling else None
        self._options = AttentionOptions(spec.scale)
        self._cache = builder.kv_pool.layer_cache(layer, spec.cache)

        self.routed_heads = heads = self._kv_up.heads
        self._absorbed_width, self._values_width = heads * spec.cache.head_size, heads * spec.value_size
        self.intermediate_width = self._absorbed_width
        self.projected_width = max(
            self._absorbed_width + sum(self._q.widths + self._down.widths), 2 * self._values_width
        )

    def run(self, x: Tensor, batch: Batch, buffers: Activations) -> None:
        kernels, pool, group, adapters = self._kernels, self._cache.pool, self._cache.group, batch.adapter_indices
        assert buffers.by_head is not None
        absorbed = buffers.projected[(self._absorbed_width,)].whole
        q, k = self._project(x, batch, buffers, buffers.projected.after(self._absorbed_width))
        self._kv_up.absorb(absorbed, q, buffers.intermediate, buffers.by_head, adapters)
        kernels.rotate_and_store(absorbed, k, None, pool, batch.cache_indices[group], self._rotary, batch.positions)

        attended = buffers.intermediate[(self.routed_heads * self._spec.latent_size,)].whole
        kernels.attention(attended, absorbed, pool, batch.attn_metadata[group], self._options)
        values = buffers.projected[(self._values_width,)].whole
        self._kv_up.expand(values, attended, buffers.projected.after(self._values_width), buffers.by_head, adapters)
        self._out.run(buffers.update, values, adapters)

    def _project(self, x: Tensor, batch: Batch, buffers: Activations, scratch: Scratch) -> tuple[Tensor, Tensor]:
        """The queries, and the key to be cached. Each head starts with its rotary part, which is not yet rotated."""
        q, down = scratch[self._q.widths], scratch.after(self._q.widths[0])[self._down.widths]
        self._down.run(down, x, batch.adapter_indices)
        k = down.parts[-1]
        latent = k[:, self._spec.rotary.size :]
        self._kv_norm.run(latent, latent)
        if self._q_norm:
            x = down.parts[0]
            self._q_norm.run(x, x)
        self._q.run(q, x, batch.adapter_indices)
        if self._query_factors is not None:
            self._kernels.gather_rows(buffers.row_factors, self._query_factors, batch.positions[0])
            self._kernels.scale(q.whole, 1.0, buffers.row_factors[:, 0])
        return q.whole, k


LATENT_SUBLAYERS: dict[type, Callable[[Any, int, Weights, LayerBuilder], Sublayer]] = {
    LatentAttentionSpec: LatentAttention,
}
