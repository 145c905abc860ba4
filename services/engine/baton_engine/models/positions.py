"""Position schemes that need no weights: rotary tables with their scalings, and ALiBi's slopes."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from baton_engine.kernels.interface import Rotary
from baton_engine.sizes import power_of_two

CHUNK = 8192  # positions computed at once


class Scaling(Protocol):
    """Stretches a context by slowing some frequencies down."""

    @property
    def factor(self) -> float: ...

    def slowed(self, frequencies: Tensor, theta: float) -> Tensor:
        """For each frequency, from 0 if it stays to 1 if it is divided by the whole factor."""


@dataclass(frozen=True)
class LinearScaling:
    factor: float

    def slowed(self, frequencies: Tensor, theta: float) -> Tensor:
        return torch.ones_like(frequencies)


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_positions: int
    few_turns: float  # over the original context: slower waves are slowed fully
    many_turns: float  # and faster ones not at all

    def slowed(self, frequencies: Tensor, theta: float) -> Tensor:
        turns = frequencies * (self.original_positions / math.tau)
        return ((self.many_turns - turns) / max(self.many_turns - self.few_turns, 1e-9)).clamp(0, 1)


@dataclass(frozen=True)
class YarnScaling:
    """Like Llama 3's, but the ramp is linear in a frequency's index."""

    factor: float
    original_positions: int
    few_turns: float
    many_turns: float
    whole_indices: bool

    def slowed(self, frequencies: Tensor, theta: float) -> Tensor:
        count = len(frequencies)
        first, last = (
            count * math.log(self.original_positions / (turns * math.tau), theta)
            for turns in (self.many_turns, self.few_turns)
        )
        if self.whole_indices:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * count - 1)
        return ((torch.arange(count) - first) / (last - first or 1e-3)).clamp(0, 1)


@dataclass(frozen=True)
class RotarySpec:
    size: int
    theta: float
    scaling: Scaling | None = None
    magnitude: float = 1.0  # of the rotated queries and keys
    sections: tuple[int, ...] = ()  # M-RoPE: how many frequencies read each row of the positions

    def build(self, positions: int, device: torch.device) -> Rotary:
        """In float32 throughout, as the models were trained: float64 would drift from them at far positions."""
        frequencies = 1 / self.theta ** (torch.arange(0, self.size, 2).float() / self.size)
        if self.scaling:
            slowed = self.scaling.slowed(frequencies, self.theta)
            frequencies = frequencies / self.scaling.factor * slowed + frequencies * (1 - slowed)
        table = torch.empty(positions, self.size, device=device)
        for start in range(0, positions, CHUNK):
            angles = torch.arange(start, min(start + CHUNK, positions)).float().outer(frequencies)
            table[start : start + CHUNK] = torch.cat([angles.cos(), angles.sin()], dim=1) * self.magnitude
        axes = [axis for axis, count in enumerate(self.sections or [self.size // 2]) for _ in range(count)]
        return Rotary(table, torch.tensor(axes, dtype=torch.int32, device=device))


def alibi_slopes(heads: int, bias_max: float) -> Tensor:
    """A head count that is no power of two takes every other slope of the next power, and then the ones between."""
    power = power_of_two(heads)
    slopes = [2 ** (-k * bias_max / power) for k in range(1, power + 1)]
    return torch.tensor(slopes if power == heads else (slopes[1::2] + slopes[::2])[:heads])
