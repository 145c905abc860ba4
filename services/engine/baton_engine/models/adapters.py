"""Holds the LoRA adapters of a model's linear layers."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias

import torch

from baton_engine.models.expert_linear import ExpertLinear
from baton_engine.models.linear import AdaptedLayer, LoraDelta
from baton_engine.models.weight_spec import WeightSpec
from baton_engine.sizes import spell_bytes
from baton_shared.errors import RequestError

TRIAL_RANK = 4


AdapterWeights: TypeAlias = dict[WeightSpec, LoraDelta]


class AdapterSource(Protocol):
    """Reads adapters for one model. Both methods raise `RequestError` for one that does not fit."""

    max_loras: int
    max_rank: int

    def check(self, path: str) -> None: ...

    def read(self, path: str) -> AdapterWeights: ...


class Adapters:
    def __init__(
        self, source: AdapterSource, linears: Sequence[AdaptedLayer], experts: Sequence[ExpertLinear] = ()
    ) -> None:
        self._source, self._linears, self._experts = source, linears, experts
        self.bytes = sum(linear.adapter_bytes(source.max_loras, source.max_rank) for linear in linears)

    def check(self, path: str) -> None:
        self._source.check(path)

    def read(self, path: str) -> AdapterWeights:
        return self._source.read(path)

    def load_random(self) -> None:
        """It changes every projection a little, and the first real adapter at index 0 replaces it whole."""
        rank, generator = min(TRIAL_RANK, self._source.max_rank), torch.Generator().manual_seed(0)
        for linear in self._linears:
            linear.reserve_adapters(self._source.max_loras, self._source.max_rank)
            linear.set_random_adapter(rank, generator)

    def load(self, index: int, changes: AdapterWeights) -> bool:
        """An adapter that is refused leaves the one at that index as it was. Returns whether any memory has moved."""
        try:
            for linear in self._linears:
                linear.reserve_adapters(self._source.max_loras, self._source.max_rank)
        except torch.OutOfMemoryError:
            raise RequestError(
                f"Adapters need {spell_bytes(self.bytes)} of device memory, which is not free. "
                "Start the server with a lower --max-loras, --max-lora-rank or --kv-cache-tokens."
            ) from None
        moved = self._make_room_in_experts(changes)
        for linear in self._linears:
            linear.set_adapter(index, changes)
        for experts in self._experts:
            experts.set_adapter(index, changes)
        return moved

    def _make_room_in_experts(self, changes: Mapping[WeightSpec, LoraDelta]) -> bool:
        """In all layers or in none."""
        try:
            larger = [experts.larger_adapters(self._source.max_loras, changes) for experts in self._experts]
        except torch.OutOfMemoryError:
            raise RequestError(
                "This adapter changes the experts, and the device memory for that is not free. "
                "Start the server with a lower --max-loras, --gpu-memory-utilization or --kv-cache-tokens."
            ) from None
        for experts, own in zip(self._experts, larger, strict=True):
            experts.adapters |= own
        return any(larger)
