"""The blocks that layers are made of. Each reads the normalised residual stream and writes an update to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from baton_engine.models.buffers import Rows
from baton_engine.models.interface import Batch
from baton_engine.models.parts import Norm, NormOverShards, Parts
from baton_engine.models.positions import alibi_slopes
from baton_engine.models.spec import AttentionSpec, CrossAttentionSpec, CrossMlpSpec, MlpSpec, Module


class Block(ABC):
    norm: Norm  # the decoder applies it, fused with adding the previous block's update
    projected_widths: tuple[int, ...]  # its columns of `Rows.projected`
    mixed_widths: tuple[int, ...]  # and of `Rows.mixed`
    reads_media = False  # its update is then zero for a row with no media, so a step with none leaves it out

    @abstractmethod
    def run(self, batch: Batch, rows: Rows) -> None:
        """Compute `rows.update` from `rows.normed`."""


class Attention(Block):
    def __init__(self, spec: AttentionSpec, modules: Mapping[str, Module], parts: Parts) -> None:
        self._spec, self._kernels, self._rotary = spec, parts.kernels, parts.rotary
        self.norm = parts.norm(modules["attention_norm"])
        self._qkv = parts.linear(modules["q"], modules["k"], modules["v"])
        self._out = parts.linear(modules["out"])
        share = parts.ranks.share
        self._qk_norms = [parts.norm(modules[f"{role}_norm"]) for role in "qk" if spec.qk_norm]
        self._qk_norms_over_shards = [
            NormOverShards(norm, parts.ranks, share.spans(modules[role]))
            for role, norm in zip("qk", self._qk_norms, strict=False)
            if spec.qk_norm == "whole" and share.shards > 1
        ]
        self._slopes = None
        if spec.alibi_bias_max is not None:
            # A slope depends on how many heads the whole model has.
            slopes = alibi_slopes(spec.heads, spec.alibi_bias_max).chunk(share.shards)[share.shard]
            self._slopes = slopes.to(parts.kernels.device, copy=True)
        self._cache = parts.cache(self._qkv.widths[1] // spec.head_size, spec.head_size)
        self.projected_widths, self.mixed_widths = self._qkv.widths, self._qkv.widths[:1]

    def run(self, batch: Batch, rows: Rows) -> None:
        spec, kernels, pool = self._spec, self._kernels, self._cache.pool
        qkv, attended = rows.projected[self.projected_widths], rows.mixed[self.mixed_widths].whole
        q, k, v = qkv.parts
        self._qkv.run(qkv, rows.normed, batch.adapter_slots)
        if spec.clip:
            kernels.clamp(qkv.whole, spec.clip)
        if self._qk_norms_over_shards:
            self._qk_norms_over_shards[0].run(q, rows.update.whole)
            self._qk_norms_over_shards[1].run(k, rows.update.whole)
        elif self._qk_norms:
            self._qk_norms[0].run(q, q)
            self._qk_norms[1].run(k, k)
        kernels.rotate_and_store(q, k, v, pool, batch.cache_indices, self._rotary, batch.positions)
        kernels.attention(attended, q, pool, batch.keys, spec.scale, spec.window, self._slopes)
        self._out.run(rows.update, attended, batch.adapter_slots)


class Mlp(Block):
    def __init__(self, spec: MlpSpec, modules: Mapping[str, Module], parts: Parts) -> None:
        self._spec, self._kernels = spec, parts.kernels
        self.norm = parts.norm(modules["mlp_norm"])
        self._up = parts.linear(modules["gate"], modules["up"]) if spec.gated else parts.linear(modules["up"])
        self._down = parts.linear(modules["down"])
        self.projected_widths, self.mixed_widths = self._up.widths, self._up.widths[:1]

    def run(self, batch: Batch, rows: Rows) -> None:
        up, activated = rows.projected[self.projected_widths], rows.mixed[self.mixed_widths].whole
        self._up.run(up, rows.normed, batch.adapter_slots)
        self._kernels.activate(activated, up.whole, self._spec.activation, self._spec.gated)
        self._down.run(rows.update, activated, batch.adapter_slots)


class CrossAttention(Block):
    reads_media = True

    def __init__(self, spec: CrossAttentionSpec, modules: Mapping[str, Module], parts: Parts) -> None:
        self._spec, self._kernels = spec, parts.kernels
        self.norm = parts.norm(modules["cross_norm"])
        self._q = parts.linear(modules["cross_q"])
        self._kv = parts.linear(modules["cross_k"], modules["cross_v"])
        self._out = parts.linear(modules["cross_out"])
        self._q_norm = parts.norm(modules["cross_q_norm"]) if spec.qk_norm else None
        self._k_norm = parts.norm(modules["cross_k_norm"]) if spec.qk_norm else None
        self._gate = parts.tanh_gate(modules["cross_tanh_gate"]) if spec.tanh_gate else 1.0
        self._cache = parts.cache(self._kv.widths[0] // spec.head_size, spec.head_size, cross=True)
        self.projected_widths, self.mixed_widths = max(self._q.widths, self._kv.widths, key=sum), self._q.widths

    def store(self, states: Tensor, cache_indices: Tensor, adapter_slots: Tensor | None, rows: Rows) -> None:
        """Write the keys and values of some rows of a tower's output."""
        kv = rows.projected[self._kv.widths]
        k, v = kv.parts
        self._kv.run(kv, states, adapter_slots)
        if self._k_norm:
            self._k_norm.run(k, k)
        self._kernels.rotate_and_store(None, k, v, self._cache.pool, cache_indices)

    def run(self, batch: Batch, rows: Rows) -> None:
        assert batch.cross_keys is not None
        q, attended = rows.projected[self._q.widths], rows.mixed[self.mixed_widths].whole
        self._q.run(q, rows.normed, batch.adapter_slots)
        if self._q_norm:
            self._q_norm.run(q.whole, q.whole)
        self._kernels.attention(attended, q.whole, self._cache.pool, batch.cross_keys, self._spec.head_size**-0.5)
        self._out.run(rows.update, attended, batch.adapter_slots)
        # A row with no keys has attended to zeros, so only a bias needs taking back.
        self._kernels.scale(rows.update.whole, self._gate, batch.cross_rows if self._spec.bias else None)


class CrossMlp(Mlp):
    reads_media = True

    def __init__(self, spec: CrossMlpSpec, modules: Mapping[str, Module], parts: Parts) -> None:
        super().__init__(spec, modules, parts)
        self._gate = parts.tanh_gate(modules["mlp_tanh_gate"])

    def run(self, batch: Batch, rows: Rows) -> None:
        super().run(batch, rows)
        self._kernels.scale(rows.update.whole, self._gate, batch.cross_rows)


BLOCKS: dict[type, Callable[[Any, Mapping[str, Module], Parts], Block]] = {
    AttentionSpec: Attention,
    MlpSpec: Mlp,
    CrossAttentionSpec: CrossAttention,
    CrossMlpSpec: CrossMlp,
}
