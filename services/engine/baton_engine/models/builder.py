"""Turns a checkpoint's weights into the norms, linear layers and caches that sublayers are made of."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels, PackedWeight, Rotary
from baton_engine.kernels.weight import Weight
from baton_engine.models.buffers import Scratch
from baton_engine.models.expert_linear import ExpertLinear
from baton_engine.models.kv_pool import KVPool
from baton_engine.models.linear import AdaptedLayer, Linear
from baton_engine.models.positions import QueryScaling, RotarySpec, bias_by_distance
from baton_engine.models.sharding import Communicator
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.state_pool import StatePool
from baton_engine.models.weight_spec import NormSpec, WeightSpec


class WeightSource(Protocol):
    """A checkpoint whose tensors have all been accounted for."""

    dtype: torch.dtype  # of the matrices that are not quantized

    def matrix(self, weight_spec: WeightSpec) -> Weight:
        """This rank's shard of it, and only that is read."""

    def expert_matrices(self, *weight_specs: WeightSpec) -> Iterator[list[Weight]]:
        """For each expert that this rank holds, its shard of these matrices."""

    def vector(self, weight_spec: WeightSpec) -> tuple[Tensor, Tensor | None]:
        """A vector and its bias, in float32."""

    def plain(self, weight_spec: WeightSpec, dtype: torch.dtype) -> tuple[Tensor, Tensor | None] | None:
        """A copy of a weight and its bias, with any scales applied. None if the layout leaves it to be computed."""

    def experts(self, weight_spec: WeightSpec, transposed: bool) -> Iterator[Weight]:
        """Each matrix of a stack, which is [experts, outputs, inputs] unless it is `transposed`."""


@dataclass(frozen=True)
class Norm:
    kernels: Kernels
    spec: NormSpec
    weight: Tensor
    bias: Tensor | None

    def run(self, out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
        """With `residual`, first add x to it in place, and normalise that sum."""
        self.kernels.norm(out, x, self.weight, self.bias, self.spec.eps, self.spec.centered, residual)


@dataclass(frozen=True)
class ShardedNorm:
    """A norm over all the outputs of a projection, of which this rank has only some."""

    norm: Norm
    comm: Communicator
    slices: list[slice]

    def run(self, x: Tensor, scratch: Scratch) -> None:
        """In place. `scratch` has room for the whole projection."""
        whole, own = scratch[(len(self.norm.weight),)].whole, self.slices[self.comm.shard.tp_rank]
        whole[:, own] = x
        self.comm.all_gather_columns(whole, self.slices)
        self.norm.run(whole, whole)
        x.copy_(whole[:, own])


class LayerBuilder:
    """Builds the parts of sublayers, and remembers those that layers share or that the decoder manages afterwards."""

    def __init__(self, kernels: Kernels, source: WeightSource, spec: DecoderSpec, context: int, comm: Communicator):
        self.kernels, self.comm = kernels, comm
        self.source, self._norm_spec, self._context = source, spec.norm, context
        self.linears: list[AdaptedLayer] = []  # all that were made, for adapters to be loaded into
        self.expert_linears: list[ExpertLinear] = []
        layers = comm.shard.layers(len(spec.layers))
        self.kv_pool = KVPool(kernels, spec.cache_groups(context), context, layers, comm.shard.tp_size)
        self.state_pool = StatePool(kernels, spec, comm.shard)
        self._outer_weights = spec.outer_weights()
        self._rotaries: dict[RotarySpec, Rotary] = {}
        self._query_factors: dict[QueryScaling, Tensor] = {}

    def norm(self, weight_spec: WeightSpec) -> Norm:
        assert weight_spec.norm is not None
        weight, bias = self.source.vector(weight_spec)
        weight = weight + weight_spec.norm.weight_offset  # in float32, since bfloat16 would lose a small weight
        device = self.kernels.device
        return Norm(self.kernels, weight_spec.norm, weight.to(device), None if bias is None else bias.to(device))

    def weightless_norm(self, width: int) -> Norm:
        return Norm(self.kernels, self._norm_spec, torch.ones(width, device=self.kernels.device), None)

    def linear(self, *weight_specs: WeightSpec, reduce: bool = True) -> Linear:
        """Without `reduce`, a product that is split by its inputs is left for the caller to add up over the ranks."""
        weights = {weight_spec: self.source.matrix(weight_spec) for weight_spec in weight_specs}
        linear = Linear(self.kernels, weights, self.comm if reduce else Communicator(self.comm.shard))
        self.linears.append(linear)
        return linear

    def expert_linear(self, top_k: int, *weight_specs: WeightSpec) -> ExpertLinear:
        experts = self.source.expert_matrices(*weight_specs)
        self.expert_linears.append(ExpertLinear(self.kernels, weight_specs, experts, top_k, self.comm.shard))
        return self.expert_linears[-1]

    def vector(self, weight_spec: WeightSpec) -> Tensor:
        return self.source.vector(weight_spec)[0].to(self.kernels.device)

    def table(self, weight_spec: WeightSpec) -> PackedWeight:
        return self.kernels.pack(self.source.matrix(weight_spec))

    def on_host(self, weight_spec: WeightSpec) -> tuple[Tensor, Tensor | None]:
        """A small weight and its bias, whole and in float32, for a sublayer that shards it by itself."""
        return self.source.vector(weight_spec)

    def scalar(self, weight_spec: WeightSpec) -> float:
        return self.source.vector(weight_spec)[0].item()

    def rotary(self, spec: RotarySpec) -> Rotary:
        if spec not in self._rotaries:
            self._rotaries[spec] = spec.build(self._context, self.kernels.device)
        return self._rotaries[spec]

    @cached_property
    def distance_bias(self) -> Tensor:
        """For this rank's heads. All layers share it."""
        by_head = bias_by_distance(self.source.vector(self._outer_weights["distance_bias"])[0], self._context)
        return by_head.chunk(self.comm.shard.tp_size)[self.comm.shard.tp_rank].to(self.kernels.device, copy=True)

    def query_factors(self, scaling: QueryScaling) -> Tensor:
        if scaling not in self._query_factors:
            self._query_factors[scaling] = scaling.build(self._context, self.kernels.device)
        return self._query_factors[scaling]
