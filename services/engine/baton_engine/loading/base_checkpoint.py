"""Tells whether a whole tensor that was saved with an adapter is only a copy of the base model's."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from baton_engine.loading.files import FLOATS, TensorFiles
from baton_engine.models.layout import CheckpointTensor
from baton_engine.models.weight_spec import WeightSpec

ROWS_AT_ONCE = 1024


class BaseCheckpoint:
    """The loaded weights may have been quantized or split, so it goes back to the files."""

    def __init__(self, paths: Sequence[Path], tensors: Sequence[CheckpointTensor], skipped: str | None) -> None:
        self._paths = paths
        self._stored = {stored.parts: stored for stored in tensors}
        self.skipped = skipped  # a pattern for the names of the tensors that were not loaded

    def holds(self, parts: tuple[WeightSpec, ...], is_bias: bool, values: Tensor) -> bool:
        """Whether the base has these values for that weight, after rounding to their type."""
        if (stored := self._stored.get(parts)) is None:  # The base's layout stacks its weights in another way.
            return False
        files, name = TensorFiles(self._paths), f"{stored.name}.bias" if is_bias else stored.weight_name
        info = files.tensors.get(name)
        if info is None or info.dtype not in FLOATS or info.shape != values.shape:
            return False
        pairs = zip(files.read(name).split(ROWS_AT_ONCE), values.split(ROWS_AT_ONCE), strict=True)
        return all(torch.equal(own.to(values.dtype), theirs) for own, theirs in pairs)
