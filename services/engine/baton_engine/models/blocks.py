"""The blocks that layers are made of. Each reads the normalised residual stream and writes an update to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from baton_engine.kernels.interface import KVCache
from baton_engine.models.buffers import Rows
from baton_engine.models.interface import Batch
from baton_engine.models.parts import Norm, Parts
from baton_engine.models.positions import alibi_slopes
from baton_engine.models.spec import AttentionSpec, MlpSpec, Module


class Block(ABC):
    norm: Norm  # the decoder applies it, fused with adding the previous block's update
    projected_widths: tuple[int, ...]  # its columns of `Rows.projected`
    mixed_widths: tuple[int, ...]  # and of `Rows.mixed`
    block_bytes = 0  # its share of one block of the KV pool

    def allocate_cache(self, num_blocks: int) -> None:  # noqa: B027 (most blocks have none)
        """Reserve its part of the KV pool."""

    @abstractmethod
    def run(self, batch: Batch, rows: Rows) -> None:
        """Compute `rows.update` from `rows.normed`."""


class Attention(Block):
    def __init__(self, spec: AttentionSpec, modules: Mapping[str, Module], parts: Parts) -> None:
        self._spec, self._kernels, self._rotary = spec, parts.kernels, parts.rotary
        self.norm = parts.norm(modules["attention_norm"])
        self._qkv = parts.linear(modules["q"], modules["k"], modules["v"])
        self._out = parts.linear(modules["out"])
        self._qk_norms = (parts.norm(modules["q_norm"]), parts.norm(modules["k_norm"])) if spec.qk_norm else None
        self._slopes = None
        if spec.alibi_bias_max is not None:
            self._slopes = alibi_slopes(spec.heads, spec.alibi_bias_max).to(parts.kernels.device)
        self._cache: KVCache = None
        self.projected_widths, self.mixed_widths = self._qkv.widths, self._qkv.widths[:1]
        self.block_bytes = parts.kernels.block_bytes(spec.kv_heads, spec.head_size)

    def allocate_cache(self, num_blocks: int) -> None:
        self._cache = None  # the old pool goes first, so that both need not fit
        self._cache = self._kernels.new_cache(num_blocks, self._spec.kv_heads, self._spec.head_size)

    def run(self, batch: Batch, rows: Rows) -> None:
        spec, kernels = self._spec, self._kernels
        qkv, attended = rows.projected[self.projected_widths], rows.mixed[self.mixed_widths].whole
        q, k, v = qkv.parts
        self._qkv.run(qkv, rows.normed, batch.adapter_slots)
        if spec.clip:
            kernels.clamp(qkv.whole, spec.clip)
        if self._qk_norms:
            self._qk_norms[0].run(q, q)
            self._qk_norms[1].run(k, k)
        kernels.rotate_and_store(q, k, v, self._cache, batch.cache_indices, self._rotary, batch.positions)
        kernels.attention(attended, q, self._cache, batch.keys, spec.scale, spec.window, self._slopes)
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


BLOCKS: dict[type, Callable[[Any, Mapping[str, Module], Parts], Block]] = {AttentionSpec: Attention, MlpSpec: Mlp}
