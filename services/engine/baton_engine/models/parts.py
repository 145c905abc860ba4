"""Turns a checkpoint's weights into the norms and linear layers that blocks are made of."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from baton_engine.kernels.interface import Kernels, Rotary
from baton_engine.kernels.weight import Weight
from baton_engine.models.linear import Linear, LowRank
from baton_engine.models.spec import Module, NormSpec


class WeightSource(Protocol):
    """A checkpoint whose tensors have all been accounted for."""

    def matrix(self, module: Module) -> Weight:
        """Where nothing needs converting it is a view of the file, so a slice of it reads only that slice."""

    def vector(self, module: Module) -> tuple[Tensor, Tensor | None]:
        """A norm's weight and bias, in float32."""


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
class Parts:
    """What a block's constructor draws on."""

    kernels: Kernels
    source: WeightSource
    norm_spec: NormSpec
    rotary: Rotary | None
    linears: list[Linear] = field(default_factory=list)  # all that were made, for adapters to be loaded into

    def norm(self, module: Module) -> Norm:
        weight, bias = self.source.vector(module)
        device = self.kernels.device
        return Norm(self.kernels, self.norm_spec, weight.to(device), None if bias is None else bias.to(device))

    def linear(self, *modules: Module) -> Linear:
        self.linears.append(Linear(self.kernels, {module: self.source.matrix(module) for module in modules}))
        return self.linears[-1]
