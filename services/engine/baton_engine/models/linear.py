"""The one linear layer: several projections of one input as one product, 8-bit or not, with any adapters added.

Under tensor parallelism a rank holds some of the outputs, or else some of the inputs, and then the ranks' products are
added up.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels, LoraWeights
from baton_engine.kernels.weight import Weight
from baton_engine.models.buffers import Columns
from baton_engine.models.sharding import Communicator
from baton_engine.models.weight_spec import WeightSpec


class LoraDelta(NamedTuple):
    """An adapter's change to one projection: x @ a.T @ b. For experts, both have a first axis of them."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [rank, outputs], with the scaling folded in

    @staticmethod
    def random(rank: int, outputs: int, inputs: int, generator: torch.Generator) -> "LoraDelta":
        """A small change."""
        a = torch.randn(rank, inputs, generator=generator) / inputs**0.5
        return LoraDelta(a, torch.randn(rank, outputs, generator=generator) / (8 * rank))


def empty_lora(kernels: Kernels, max_loras: int, max_rank: int, inputs: int, outputs: int) -> LoraWeights:
    """In host memory only the ranks that get loaded are ever touched."""
    device, dtype = kernels.device, kernels.activation_dtype
    return LoraWeights(
        a=torch.empty(max_loras, max_rank, inputs, dtype=dtype, device=device),
        b=torch.empty(max_loras, max_rank, outputs, dtype=dtype, device=device),
        ranks=torch.zeros(max_loras, dtype=torch.int32, device=device),
    )


class AdaptedLayer(Protocol):
    """A layer that holds adapters for its projections."""

    def adapter_bytes(self, max_loras: int, max_rank: int) -> int: ...

    def reserve_adapters(self, max_loras: int, max_rank: int) -> None: ...

    def set_random_adapter(self, rank: int, generator: torch.Generator) -> None: ...

    def set_adapter(self, index: int, changes: Mapping[WeightSpec, LoraDelta]) -> None: ...


class Linear:
    def __init__(self, kernels: Kernels, weights: Mapping[WeightSpec, Weight], comm: Communicator) -> None:
        parts = list(weights.values())
        self.widths = tuple(part.outputs for part in parts)
        self._kernels, self._weight_specs, self._inputs = kernels, list(weights), parts[0].inputs
        self._comm = comm
        self._is_partial = self._weight_specs[0].split == "inputs" and comm.shard.tp_size > 1
        # A checkpoint may hold them in different formats. Each run of adjacent ones in one format is one product.
        runs = [[parts[0]]]
        for part in parts[1:]:
            if runs[-1][0].can_join(part):
                runs[-1].append(part)
            else:
                runs.append([part])
        self._packed = [kernels.pack(Weight.join(run)) for run in runs]
        self._packed_widths = [sum(part.outputs for part in run) for run in runs]
        self._adapters: Sequence[LoraWeights] = ()

    def run(self, out: Columns, x: Tensor, adapter_indices: Tensor | None) -> None:
        if len(self._packed) == 1:
            self._kernels.linear(out.whole, x, self._packed[0])
        else:
            for columns, packed in zip(out.whole.split(self._packed_widths, dim=1), self._packed, strict=True):
                self._kernels.linear(columns, x, packed)
        if adapter_indices is not None:
            for part, lora in zip(out.parts, self._adapters, strict=False):
                self._kernels.add_lora(part, x, lora, adapter_indices)
        if self._is_partial:
            self._comm.all_reduce(out.whole)

    def adapter_bytes(self, max_loras: int, max_rank: int) -> int:
        elements = sum(self._inputs + width for width in self.widths)
        return max_loras * max_rank * elements * self._kernels.activation_dtype.itemsize

    def reserve_adapters(self, max_loras: int, max_rank: int) -> None:
        """Once, so that captured steps stay valid."""
        self._adapters = self._adapters or [
            empty_lora(self._kernels, max_loras, max_rank, self._inputs, width) for width in self.widths
        ]

    def set_random_adapter(self, rank: int, generator: torch.Generator) -> None:
        for lora, width in zip(self._adapters, self.widths, strict=True):
            lora.a[0, :rank], lora.b[0, :rank] = LoraDelta.random(rank, width, self._inputs, generator)
            lora.ranks[0] = rank

    def set_adapter(self, index: int, changes: Mapping[WeightSpec, LoraDelta]) -> None:
        for weight_spec, lora in zip(self._weight_specs, self._adapters, strict=True):
            rank = 0
            if change := changes.get(weight_spec):
                rank, shard = len(change.a), self._comm.shard
                lora.a[index, :rank] = change.a[:, shard.inputs(weight_spec)]
                lora.b[index, :rank] = change.b[:, shard.outputs(weight_spec)]
            lora.ranks[index] = rank
