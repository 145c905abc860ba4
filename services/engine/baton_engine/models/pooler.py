"""The head of a model that embeds or classifies: it pools each input's hidden states, and runs a few small layers."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels, PoolKind
from baton_engine.kernels.weight import Weight
from baton_engine.models.spec import DenseSpec, HeadNormSpec, PoolingSpec
from baton_engine.models.weight_spec import WeightSpec
from baton_shared.model.pooling import PoolingMode

ReadWeight: TypeAlias = Callable[[WeightSpec], tuple[Tensor, Tensor | None]]  # gives it whole, with its float32 bias


class Dense:
    def __init__(self, spec: DenseSpec, kernels: Kernels, read: ReadWeight) -> None:
        self._spec, self._kernels = spec, kernels
        self._weight, *self._shortcut = (kernels.pack(Weight(*read(each))) for each in spec.weight_specs())

    def run(self, x: Tensor) -> Tensor:
        spec, kernels, x = self._spec, self._kernels, x.to(self._kernels.activation_dtype)
        out = x.new_empty(len(x), spec.outputs, dtype=torch.float32)
        kernels.linear(out, x, self._weight)
        if spec.activation == "tanh":
            kernels.soft_cap(out, 1.0)
        elif spec.activation:
            kernels.activate(out, out, spec.activation)
        if self._shortcut:
            projected = torch.empty_like(out)
            kernels.linear(projected, x, self._shortcut[0])
            kernels.add(out, out, projected)
        elif spec.residual:
            kernels.add(out, out, x.float())
        return out


class HeadNorm:
    def __init__(self, spec: HeadNormSpec, kernels: Kernels, read: ReadWeight) -> None:
        weight, bias = read(spec.weight_specs()[0])
        self._norm, self._kernels = spec.norm, kernels
        self._weight = weight.to(kernels.device, torch.float32)
        self._bias = None if bias is None else bias.to(kernels.device)

    def run(self, x: Tensor) -> Tensor:
        self._kernels.norm(x, x, self._weight, self._bias, self._norm.eps, self._norm.centered)
        return x


class Pooler:
    """It is never captured, and gives each step's result new memory, so that the next step may start meanwhile."""

    def __init__(self, spec: PoolingSpec, kernels: Kernels, read: ReadWeight) -> None:
        self._modes, self._kernels = spec.modes, kernels
        self._steps = [
            Dense(step, kernels, read) if isinstance(step, DenseSpec) else HeadNorm(step, kernels, read)
            for step in spec.steps
        ]

    def spans(self, inputs: Sequence[tuple[int, int, int]]) -> list[list[tuple[int, int, int]]]:
        """For each mode, the rows that it reads of each input. Both are in the form that `Kernels.pool` takes."""
        return [[_rows_of(mode, *each) for each in inputs] for mode in self._modes]

    def run(self, hidden: Tensor, spans: Tensor) -> Tensor:
        """float32 [inputs, output size]. `spans` is what the method of that name gave, on the device."""
        x = hidden.new_empty(spans.shape[1], len(self._modes) * hidden.shape[1], dtype=torch.float32)
        for mode, part, rows in zip(self._modes, x.chunk(len(self._modes), dim=1), spans, strict=True):
            kind: PoolKind = "mean" if mode == "cls" or mode == "lasttoken" else mode
            self._kernels.pool(part, hidden, rows, kind)
        for step in self._steps:
            x = step.run(x)
        return x


def _rows_of(mode: PoolingMode, origin: int, start: int, stop: int) -> tuple[int, int, int]:
    if mode == "cls":
        return origin, start, start + 1
    return origin, stop - 1 if mode == "lasttoken" else start, stop
