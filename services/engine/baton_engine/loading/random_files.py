"""Stands in for a checkpoint's files under --load-format dummy, which measures speed and memory with no download."""

from collections.abc import Iterable
from math import prod
from zlib import crc32

import torch
from torch import Tensor

from baton_engine.loading.files import FLOATS, TensorFiles
from baton_engine.models.layout import CheckpointTensor
from baton_shared.model.headers import TensorInfo

RANDOM_NOTICE = "THE WEIGHTS ARE RANDOM (--load-format dummy). Speed and memory are real, but every answer is nonsense."


class RandomFiles(TensorFiles):
    """A tensor's values depend only on its name, so all ranks and replicas have the same model."""

    def __init__(self, tensors: Iterable[CheckpointTensor], dtype: torch.dtype) -> None:
        self._dtype = dtype
        spelling = next(name for name, each in FLOATS.items() if each == dtype)
        self.tensors = {}
        for stored in tensors:
            self.tensors[stored.weight_name] = TensorInfo("", spelling, stored.file_shape)
            if stored.bias:
                self.tensors[stored.bias_name] = TensorInfo("", spelling, stored.bias_shape)

    def read(self, name: str) -> Tensor:
        return self._random(name, self.tensors[name].shape)

    def read_expert(self, name: str, expert: int) -> Tensor:
        return self._random(f"{expert}.{name}", self.tensors[name].shape[1:])

    def _random(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Matrices keep the activations near their size, so that 16-bit types do not overflow."""
        if len(shape) == 1:
            return torch.full(shape, 0.0 if name.endswith("bias") else 1.0, dtype=self._dtype)
        bound, generator = prod(shape[1:]) ** -0.5, torch.Generator().manual_seed(crc32(name.encode()))
        return torch.empty(shape, dtype=self._dtype).uniform_(-bound, bound, generator=generator)
