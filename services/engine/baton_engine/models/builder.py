"""Turns a checkpoint's weights into the norms, linear layers and caches that sublayers are made of."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels, KVCache, Rotary
from baton_engine.kernels.weight import Weight
from baton_engine.models.linear import Linear, LoraDelta
from baton_engine.models.sharding import Communicator
from baton_engine.models.spec import NormSpec, WeightSpec


class WeightSource(Protocol):
    """A checkpoint whose tensors have all been accounted for."""

    def matrix(self, weight_spec: WeightSpec) -> Weight:
        """This rank's shard of it, and only that is read."""

    def vector(self, weight_spec: WeightSpec) -> tuple[Tensor, Tensor | None]:
        """A norm's weight and bias, in float32."""

    def plain(self, weight_spec: WeightSpec, dtype: torch.dtype) -> tuple[Tensor, Tensor | None] | None:
        """A copy of a weight and its bias, with any scales applied. None if the layout leaves it to be computed."""


class AdapterSource(Protocol):
    """Reads adapters for one model. Both methods raise `RequestError` for one that does not fit."""

    slots: int
    max_rank: int

    def check(self, path: str) -> None: ...

    def read(self, path: str) -> dict[WeightSpec, LoraDelta]: ...


@dataclass(frozen=True)
class Norm:
    kernels: Kernels
    spec: NormSpec
    weight: Tensor
    bias: Tensor | None

    def run(self, out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
        self.kernels.norm(out, x, self.weight, self.bias, self.spec.eps, self.spec.centered, residual)


@dataclass(frozen=True)
class ShardedNorm:
    """A norm over all the outputs of a projection, of which this shard has some."""

    norm: Norm
    comm: Communicator
    slices: list[slice]

    def run(self, x: Tensor, scratch: Tensor) -> None:
        """In place. `scratch` has at least as many columns as the whole projection."""
        whole, own = scratch[:, : len(self.norm.weight)], self.slices[self.comm.shard.tp_rank]
        whole[:, own] = x
        self.comm.all_gather_columns(whole, self.slices)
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
class LayerBuilder:
    """Builds the parts of a sublayer, and remembers those that the decoder manages afterwards."""

    kernels: Kernels
    source: WeightSource
    norm_spec: NormSpec
    rotary: Rotary | None
    comm: Communicator
    linears: list[Linear] = field(default_factory=list)  # all that were made, for adapters to be loaded into
    caches: dict[tuple[int, int, int], LayerCache] = field(default_factory=dict)
    _cache_users: Counter[tuple[int, int, bool]] = field(default_factory=Counter)

    def norm(self, weight_spec: WeightSpec) -> Norm:
        weight, bias = self.source.vector(weight_spec)
        device = self.kernels.device
        return Norm(self.kernels, self.norm_spec, weight.to(device), None if bias is None else bias.to(device))

    def linear(self, *weight_specs: WeightSpec) -> Linear:
        weights = {weight_spec: self.source.matrix(weight_spec) for weight_spec in weight_specs}
        self.linears.append(Linear(self.kernels, weights, self.comm))
        return self.linears[-1]

    def tanh_gate(self, weight_spec: WeightSpec) -> float:
        return math.tanh(self.source.vector(weight_spec)[0].item())

    def cache(self, kv_heads: int, head_size: int, cross: bool = False) -> LayerCache:
        """Cross-attention keys have block ids of their own, so the nth cross layer shares the nth self layer's."""
        self._cache_users[kv_heads, head_size, cross] += 1
        key = kv_heads, head_size, self._cache_users[kv_heads, head_size, cross]
        return self.caches.setdefault(key, LayerCache(self.kernels, kv_heads, head_size))
