"""Turns a checkpoint's weights into the norms, linear layers and caches that blocks are made of."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels, KVCache, Rotary
from baton_engine.kernels.weight import Weight
from baton_engine.models.linear import Linear, LowRank
from baton_engine.models.sharding import Ranks
from baton_engine.models.spec import Module, NormSpec


class WeightSource(Protocol):
    """A checkpoint whose tensors have all been accounted for."""

    def matrix(self, module: Module) -> Weight:
        """This rank's share of it, and only that is read."""

    def vector(self, module: Module) -> tuple[Tensor, Tensor | None]:
        """A norm's weight and bias, in float32."""

    def plain(self, module: Module, dtype: torch.dtype) -> tuple[Tensor, Tensor | None] | None:
        """A copy of a weight and its bias, with any scales applied. None if the layout leaves it to be computed."""


class AdapterSource(Protocol):
    """Reads adapters for one model. Both methods raise `RequestError` for one that does not fit."""

    slots: int
    max_rank: int

    def check(self, path: str) -> None: ...

    def read(self, path: str) -> dict[Module, LowRank]: ...


@dataclass(frozen=True)
class Norm:
    kernels: Kernels
    spec: NormSpec
    weight: Tensor
    bias: Tensor | None

    def run(self, out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
        self.kernels.norm(out, x, self.weight, self.bias, self.spec.eps, self.spec.centered, residual)


@dataclass(frozen=True)
class NormOverShards:
    """A norm over all the outputs of a projection, of which this shard has some."""

    norm: Norm
    ranks: Ranks
    spans: list[slice]

    def run(self, x: Tensor, scratch: Tensor) -> None:
        """In place. `scratch` has at least as many columns as the whole projection."""
        whole, own = scratch[:, : len(self.norm.weight)], self.spans[self.ranks.share.shard]
        whole[:, own] = x
        self.ranks.join_columns(whole, self.spans)
        self.norm.run(whole, whole)
        x.copy_(whole[:, own])


class LayerCache:
    """One layer's part of the KV pool."""

    def __init__(self, kernels: Kernels, kv_heads: int, head_size: int) -> None:
        self._kernels, self._shape = kernels, (kv_heads, head_size)
        self.block_bytes = kernels.block_bytes(kv_heads, head_size)
        self.pool: KVCache = None

    def allocate(self, num_blocks: int) -> None:
        self.pool = None  # the old pool goes first, so that both need not fit
        self.pool = self._kernels.new_cache(num_blocks, *self._shape)


@dataclass(frozen=True)
class Parts:
    """What a block's constructor draws on."""

    kernels: Kernels
    source: WeightSource
    norm_spec: NormSpec
    rotary: Rotary | None
    ranks: Ranks
    linears: list[Linear] = field(default_factory=list)  # all that were made, for adapters to be loaded into
    caches: dict[tuple[int, int, int], LayerCache] = field(default_factory=dict)
    _cache_users: Counter[tuple[int, int, bool]] = field(default_factory=Counter)

    def norm(self, module: Module) -> Norm:
        weight, bias = self.source.vector(module)
        device = self.kernels.device
        return Norm(self.kernels, self.norm_spec, weight.to(device), None if bias is None else bias.to(device))

    def linear(self, *modules: Module) -> Linear:
        weights = {module: self.source.matrix(module) for module in modules}
        self.linears.append(Linear(self.kernels, weights, self.ranks))
        return self.linears[-1]

    def tanh_gate(self, module: Module) -> float:
        return math.tanh(self.source.vector(module)[0].item())

    def cache(self, kv_heads: int, head_size: int, cross: bool = False) -> LayerCache:
        """Cross-attention keys have block ids of their own, so the nth cross block shares the nth self block's."""
        self._cache_users[kv_heads, head_size, cross] += 1
        key = kv_heads, head_size, self._cache_users[kv_heads, head_size, cross]
        return self.caches.setdefault(key, LayerCache(self.kernels, kv_heads, head_size))
