"""The sublayers, such as attention and the MLP. Each reads the normalised residual stream and writes an update."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from baton_engine.kernels.interface import AttentionOptions
from baton_engine.models.buffers import Activations
from baton_engine.models.builder import LayerBuilder, Norm, ShardedNorm
from baton_engine.models.interface import Batch
from baton_engine.models.positions import alibi_slopes
from baton_engine.models.spec import AttentionSpec, CrossAttentionSpec, CrossMlpSpec, MlpSpec, WeightSpec


class Sublayer(ABC):
    norm: Norm  # the decoder applies it, fused with adding the previous sublayer's update
    projected_widths: tuple[int, ...]  # its columns of `Activations.projected`
    mixed_widths: tuple[int, ...]  # and of `Activations.mixed`
    reads_media = False  # its update is then zero for a row with no media, so a step with none leaves it out

    @abstractmethod
    def run(self, batch: Batch, buffers: Activations) -> None:
        """Compute `buffers.update` from `buffers.normed`."""


class Attention(Sublayer):
    def __init__(self, spec: AttentionSpec, weights: Mapping[str, WeightSpec], builder: LayerBuilder) -> None:
        self._spec, self._kernels, self._rotary = spec, builder.kernels, builder.rotary
        self.norm = builder.norm(weights["attention_norm"])
        self._qkv = builder.linear(weights["q"], weights["k"], weights["v"])
        self._out = builder.linear(weights["out"])
        shard = builder.comm.shard
        self._qk_norms = [builder.norm(weights[f"{role}_norm"]) for role in "qk" if spec.qk_norm]
        self._sharded_qk_norms = [
            ShardedNorm(norm, builder.comm, shard.slices(weights[role]))
            for role, norm in zip("qk", self._qk_norms, strict=False)
            if spec.qk_norm == "whole" and shard.tp_size > 1
        ]
        self._slopes = None
        if spec.alibi_bias_max is not None:
            # A slope depends on how many heads the whole model has.
            slopes = alibi_slopes(spec.heads, spec.alibi_bias_max).chunk(shard.tp_size)[shard.tp_rank]
            self._slopes = slopes.to(builder.kernels.device, copy=True)
        self._cache = builder.cache(self._qkv.widths[1] // spec.head_size, spec.head_size)
        self.projected_widths, self.mixed_widths = self._qkv.widths, self._qkv.widths[:1]

    def run(self, batch: Batch, buffers: Activations) -> None:
        spec, kernels, pool = self._spec, self._kernels, self._cache.pool
        qkv, attended = buffers.projected[self.projected_widths], buffers.mixed[self.mixed_widths].whole
        q, k, v = qkv.parts
        self._qkv.run(qkv, buffers.normed, batch.adapter_slots)
        if spec.clip:
            kernels.clamp(qkv.whole, spec.clip)
        if self._sharded_qk_norms:
            self._sharded_qk_norms[0].run(q, buffers.update.whole)
            self._sharded_qk_norms[1].run(k, buffers.update.whole)
        elif self._qk_norms:
            self._qk_norms[0].run(q, q)
            self._qk_norms[1].run(k, k)
        kernels.rotate_and_store(q, k, v, pool, batch.cache_indices, self._rotary, batch.positions)
        kernels.attention(attended, q, pool, batch.keys, AttentionOptions(spec.scale, self._slopes, window=spec.window))
        self._out.run(buffers.update, attended, batch.adapter_slots)


class Mlp(Sublayer):
    def __init__(self, spec: MlpSpec, weights: Mapping[str, WeightSpec], builder: LayerBuilder) -> None:
        self._spec, self._kernels = spec, builder.kernels
        self.norm = builder.norm(weights["mlp_norm"])
        self._up = builder.linear(weights["gate"], weights["up"]) if spec.gated else builder.linear(weights["up"])
        self._down = builder.linear(weights["down"])
        self.projected_widths, self.mixed_widths = self._up.widths, self._up.widths[:1]

    def run(self, batch: Batch, buffers: Activations) -> None:
        up, activated = buffers.projected[self.projected_widths], buffers.mixed[self.mixed_widths].whole
        self._up.run(up, buffers.normed, batch.adapter_slots)
        self._kernels.activate(activated, up.parts[0], self._spec.activation, up.parts[1] if self._spec.gated else None)
        self._down.run(buffers.update, activated, batch.adapter_slots)


class CrossAttention(Sublayer):
    reads_media = True

    def __init__(self, spec: CrossAttentionSpec, weights: Mapping[str, WeightSpec], builder: LayerBuilder) -> None:
        self._spec, self._kernels = spec, builder.kernels
        self.norm = builder.norm(weights["cross_norm"])
        self._q = builder.linear(weights["cross_q"])
        self._kv = builder.linear(weights["cross_k"], weights["cross_v"])
        self._out = builder.linear(weights["cross_out"])
        self._q_norm = builder.norm(weights["cross_q_norm"]) if spec.qk_norm else None
        self._k_norm = builder.norm(weights["cross_k_norm"]) if spec.qk_norm else None
        self._gate = builder.tanh_gate(weights["cross_tanh_gate"]) if spec.tanh_gate else 1.0
        self._cache = builder.cache(self._kv.widths[0] // spec.head_size, spec.head_size, cross=True)
        self.projected_widths, self.mixed_widths = max(self._q.widths, self._kv.widths, key=sum), self._q.widths

    def store(self, states: Tensor, cache_indices: Tensor, adapter_slots: Tensor | None, buffers: Activations) -> None:
        """Write the keys and values of some rows of a tower's output."""
        kv = buffers.projected[self._kv.widths]
        k, v = kv.parts
        self._kv.run(kv, states, adapter_slots)
        if self._k_norm:
            self._k_norm.run(k, k)
        self._kernels.rotate_and_store(None, k, v, self._cache.pool, cache_indices)

    def run(self, batch: Batch, buffers: Activations) -> None:
        assert batch.cross_keys is not None
        q, attended = buffers.projected[self._q.widths], buffers.mixed[self.mixed_widths].whole
        self._q.run(q, buffers.normed, batch.adapter_slots)
        if self._q_norm:
            self._q_norm.run(q.whole, q.whole)
        self._kernels.attention(
            attended, q.whole, self._cache.pool, batch.cross_keys, AttentionOptions(self._spec.head_size**-0.5)
        )
        self._out.run(buffers.update, attended, batch.adapter_slots)
        # A row with no keys has attended to zeros, so only a bias needs taking back.
        self._kernels.scale(buffers.update.whole, self._gate, batch.cross_rows if self._spec.bias else None)


class CrossMlp(Mlp):
    reads_media = True

    def __init__(self, spec: CrossMlpSpec, weights: Mapping[str, WeightSpec], builder: LayerBuilder) -> None:
        super().__init__(spec, weights, builder)
        self._gate = builder.tanh_gate(weights["mlp_tanh_gate"])

    def run(self, batch: Batch, buffers: Activations) -> None:
        super().run(batch, buffers)
        self._kernels.scale(buffers.update.whole, self._gate, batch.cross_rows)


SUBLAYERS: dict[type, Callable[[Any, Mapping[str, WeightSpec], LayerBuilder], Sublayer]] = {
    AttentionSpec: Attention,
    MlpSpec: Mlp,
    CrossAttentionSpec: CrossAttention,
    CrossMlpSpec: CrossMlp,
}
