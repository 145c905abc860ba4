"""Holds the LoRA adapters of a model's linear layers."""

from collections.abc import Sequence
from typing import Protocol

import torch

from baton_engine.models.linear import Linear, LoraDelta
from baton_engine.models.spec import WeightSpec
from baton_engine.sizes import spell_bytes
from baton_shared.errors import RequestError

TRIAL_RANK = 4


class AdapterSource(Protocol):
    """Reads adapters for one model. Both methods raise `RequestError` for one that does not fit."""

    max_loras: int
    max_rank: int

    def check(self, path: str) -> None: ...

    def read(self, path: str) -> dict[WeightSpec, LoraDelta]: ...


class Adapters:
    def __init__(self, source: AdapterSource, linears: Sequence[Linear]) -> None:
        self._source, self._linears = source, linears
        self.bytes = sum(linear.adapter_bytes(source.max_loras, source.max_rank) for linear in linears)

    def check(self, path: str) -> None:
        self._source.check(path)

    def load_random(self) -> None:
        """It changes every projection a little, and the first real adapter at index 0 replaces it whole."""
        rank, generator = min(TRIAL_RANK, self._source.max_rank), torch.Generator().manual_seed(0)
        for linear in self._linears:
            linear.reserve_adapters(self._source.max_loras, self._source.max_rank)
            linear.set_random_adapter(rank, generator)

    def load(self, index: int, path: str) -> None:
        """An adapter that is refused leaves the one at that index as it was."""
        changes = self._source.read(path)
        try:
            for linear in self._linears:
                linear.reserve_adapters(self._source.max_loras, self._source.max_rank)
        except torch.OutOfMemoryError:
            raise RequestError(
                f"Adapters need {spell_bytes(self.bytes)} of device memory, which is not free. "
                "Start the server with a lower --max-loras, --max-lora-rank or --kv-cache-tokens."
            ) from None
        for linear in self._linears:
            linear.set_adapter(index, changes)
