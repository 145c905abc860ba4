"""The sublayers, such as attention and the MLP. Each computes an update to the residual stream."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from torch import Tensor

from baton_engine.kernels.interface import AttentionOptions
from baton_engine.models.buffers import Activations
from baton_engine.models.builder import LayerBuilder, ShardedNorm
from baton_engine.models.interface import Batch
from baton_engine.models.positions import alibi_slopes
from baton_engine.models.sublayer_spec import (
    AttentionSpec,
    CrossAttentionSpec,
    CrossMlpSpec,
    MlpSpec,
    PerLayerInputSpec,
)
from baton_engine.models.weight_spec import WeightSpec

Weights: TypeAlias = Mapping[str, WeightSpec]  # of one layer, by role


class Sublayer(ABC):
    projected_width: int  # the columns that it needs of `Activations.projected`
    intermediate_width: int  # and of `Activations.intermediate`
    routed_heads = 0  # the heads that it needs `Activations.by_head` to sort
    reads_media = False  # its update is then zero for a row with no media, so a step with none leaves it out

    @abstractmethod
    def run(self, x: Tensor, batch: Batch, buffers: Activations) -> None:
        """Compute `buffers.update` from x."""


class Attention(Sublayer):
    def __init__(self, spec: AttentionSpec, layer: int, weights: Weights, builder: LayerBuilder) -> None:
        self._spec, self._kernels = spec, builder.kernels
        shard = builder.comm.shard
        joined = ("q", "k", "v") if spec.gate_by_head else ("q", "k", "v", "output_gate")
        self._roles = [role for role in joined if role in weights]
        self._head_gate = builder.linear(weights["output_gate"]) if spec.gate_by_head else None
        self._projections = builder.linear(*(weights[role] for role in self._roles))
        self._out = builder.linear(weights["out"])
        widths = dict(zip(self._roles, self._projections.widths, strict=True))
        self.projected_width, self.intermediate_width = sum(widths.values()), widths["q"]

        self._norms, self._sharded_norms = {}, {}  # by the role of the projection
        for role in [role for role in ("q", "k") if role in weights and spec.qk_norm]:
            if spec.qk_norm == "weightless":
                self._norms[role] = builder.weightless_norm(spec.head_size)
            elif spec.qk_norm == "whole" and shard.tp_size > 1:
                norm = builder.norm(weights[f"{role}_norm"])
                self._sharded_norms[role] = ShardedNorm(norm, builder.comm, shard.slices(weights[role]))
                self.intermediate_width = spec.heads * spec.head_size
            else:
                self._norms[role] = builder.norm(weights[f"{role}_norm"])
        self._value_norm = builder.weightless_norm(spec.head_size) if spec.value_norm else None

        self._rotary = builder.rotary(spec.rotary) if spec.rotary else None
        query_scaling = spec.rotary.query_scaling if spec.rotary else None
        self._query_factors = builder.query_factors(query_scaling) if query_scaling else None
        slopes = None
        if spec.alibi_bias_max is not None:
            # A slope depends on how many heads the whole model has.
            slopes = alibi_slopes(spec.heads, spec.alibi_bias_max).chunk(shard.tp_size)[shard.tp_rank]
            slopes = slopes.to(builder.kernels.device, copy=True)
        sinks = builder.vector(weights["sinks"]).chunk(shard.tp_size)[shard.tp_rank].clone() if spec.sinks else None
        distance_bias = builder.distance_bias if spec.distance_bias else None
        self._options = AttentionOptions(
            spec.scale, slopes=slopes, soft_cap=spec.soft_cap, sinks=sinks, distance_bias=distance_bias
        )
        self._cache = builder.kv_pool.layer_cache(layer if spec.kv_source is None else spec.kv_source, spec.cache)

    def run(self, x: Tensor, batch: Batch, buffers: Activations) -> None:
        spec, kernels, pool, group = self._spec, self._kernels, self._cache.pool, self._cache.group
        projected = buffers.projected[self._projections.widths]
        self._projections.run(projected, x, batch.adapter_indices)
        if spec.clip:
            kernels.clamp(projected.whole, spec.clip)
        parts = dict(zip(self._roles, projected.parts, strict=True))
        self._normalize(parts, buffers)

        q = parts["q"]
        if spec.kv_source is None:
            kernels.rotate_and_store(
                q, parts["k"], parts["v"], pool, batch.cache_indices[group], self._rotary, batch.positions
            )
        elif self._rotary:
            kernels.rotate(q, spec.head_size, self._rotary, batch.positions)
        if self._query_factors is not None:
            kernels.gather_rows(buffers.row_factors, self._query_factors, batch.positions[0])
            kernels.scale(q, 1.0, buffers.row_factors[:, 0])

        attended = buffers.intermediate[(q.shape[1],)].whole
        kernels.attention(attended, q, pool, batch.attn_metadata[group], self._options)
        if self._head_gate:
            gates = buffers.floats(self._head_gate.widths[0])
            self._head_gate.run(gates, x, batch.adapter_indices)
            kernels.activate(gates.whole, gates.whole, spec.gate_activation)
            kernels.scale(attended.view(-1, spec.head_size), 1.0, gates.whole.view(-1))
        elif spec.output_gate:
            kernels.activate(attended, parts["output_gate"], spec.gate_activation, attended)
        self._out.run(buffers.update, attended, batch.adapter_indices)

    def _normalize(self, parts: dict[str, Tensor], buffers: Activations) -> None:
        """Normalise the projections in place. Values that are made from the keys are added to `parts`."""
        if self._value_norm and "k" in parts:
            if self._spec.values_from_keys:
                # They reach the cache before attention's result overwrites this buffer.
                parts["v"] = buffers.intermediate[(parts["k"].shape[1],)].whole
                self._value_norm.run(parts["v"], parts["k"])
            else:
                self._value_norm.run(parts["v"], parts["v"])
        for role, norm in self._norms.items():
            norm.run(parts[role], parts[role])
        for role, sharded_norm in self._sharded_norms.items():
            sharded_norm.run(parts[role], buffers.intermediate)


class Mlp(Sublayer):
    def __init__(self, spec: MlpSpec, layer: int, weights: Weights, builder: LayerBuilder, reduce: bool = True) -> None:
        self._spec, self._kernels = spec, builder.kernels
        self._up = builder.linear(weights["gate"], weights["up"]) if spec.gated else builder.linear(weights["up"])
        self._down = builder.linear(weights["down"], reduce=reduce)
        self.projected_width, self.intermediate_width = sum(self._up.widths), self._up.widths[0]

    def run(self, x: Tensor, batch: Batch, buffers: Activations) -> None:
        projected, activated = (
            buffers.projected[self._up.widths],
            buffers.intermediate[(self.intermediate_width,)].whole,
        )
        self._up.run(projected, x, batch.adapter_indices)
        multiplier = projected.parts[1] if self._spec.gated else None
        self._kernels.activate(activated, projected.parts[0], self._spec.activation, multiplier)
        self._down.run(buffers.update, activated, batch.adapter_indices)


class PerLayerInput(Sublayer):
    """A small gated MLP, in which the gate multiplies this layer's slice of `Activations.per_layer_inputs`."""

    def __init__(self, spec: PerLayerInputSpec, layer: int, weights: Weights, builder: LayerBuilder) -> None:
        self._spec, self._kernels = spec, builder.kernels
        self._gate, self._out = builder.linear(weights["per_layer_gate"]), builder.linear(weights["per_layer_out"])
        self._columns = slice(layer * spec.size, (layer + 1) * spec.size)
        self.projected_width = self.intermediate_width = spec.size

    def run(self, x: Tensor, batch: Batch, buffers: Activations) -> None:
        gate, activated = buffers.projected[self._gate.widths], buffers.intermediate[self._gate.widths].whole
        self._gate.run(gate, x, batch.adapter_indices)
        self._kernels.activate(activated, gate.whole, self._spec.activation, buffers.per_layer_inputs[:, self._columns])
        self._out.run(buffers.update, activated, batch.adapter_indices)


class CrossAttention(Sublayer):
    reads_media = True

    def __init__(self, spec: CrossAttentionSpec, layer: int, weights: Weights, builder: LayerBuilder) -> None:
        self._spec, self._kernels = spec, builder.kernels
        self._q = builder.linear(weights["cross_q"])
        self._kv = builder.linear(weights["cross_k"], weights["cross_v"])
        self._out = builder.linear(weights["cross_out"])
        self._q_norm = builder.norm(weights["cross_q_norm"]) if spec.qk_norm else None
        self._k_norm = builder.norm(weights["cross_k_norm"]) if spec.qk_norm else None
        self._gate = math.tanh(builder.scalar(weights["cross_tanh_gate"])) if spec.tanh_gate else 1.0
        self._options = AttentionOptions(spec.head_size**-0.5)
        self._cache = builder.kv_pool.layer_cache(layer, spec.cache)
        self.intermediate_width = self._q.widths[0]
        self.projected_width = max(self.intermediate_width, sum(self._kv.widths))

    def store(
        self, states: Tensor, cache_indices: Tensor, adapter_indices: Tensor | None, buffers: Activations
    ) -> None:
        """Write the keys and values of some rows of a tower's output."""
        kv = buffers.projected[self._kv.widths]
        k, v = kv.parts
        self._kv.run(kv, states, adapter_indices)
        if self._k_norm:
            self._k_norm.run(k, k)
        self._kernels.rotate_and_store(None, k, v, self._cache.pool, cache_indices[self._cache.group])

    def run(self, x: Tensor, batch: Batch, buffers: Activations) -> None:
        q, attended = buffers.projected[self._q.widths], buffers.intermediate[self._q.widths].whole
        self._q.run(q, x, batch.adapter_indices)
        if self._q_norm:
            self._q_norm.run(q.whole, q.whole)
        self._kernels.attention(
            attended, q.whole, self._cache.pool, batch.attn_metadata[self._cache.group], self._options
        )
        self._out.run(buffers.update, attended, batch.adapter_indices)
        # A row with no keys has attended to zeros, so its update is zero already unless there is a bias.
        self._kernels.scale(buffers.update.whole, self._gate, batch.cross_rows if self._spec.bias else None)


class CrossMlp(Mlp):
    reads_media = True

    def __init__(self, spec: CrossMlpSpec, layer: int, weights: Weights, builder: LayerBuilder) -> None:
        super().__init__(spec, layer, weights, builder)
        self._gate = math.tanh(builder.scalar(weights["mlp_tanh_gate"]))

    def run(self, x: Tensor, batch: Batch, buffers: Activations) -> None:
        super().run(x, batch, buffers)
        self._kernels.scale(buffers.update.whole, self._gate, batch.cross_rows)


SUBLAYERS: dict[type, Callable[[Any, int, Weights, LayerBuilder], Sublayer]] = {
    AttentionSpec: Attention,
    MlpSpec: Mlp,
    PerLayerInputSpec: PerLayerInput,
    CrossAttentionSpec: CrossAttention,
    CrossMlpSpec: CrossMlp,
}
