"""Position schemes: rotary tables with their scalings, ALiBi's slopes, and MPNet's bias for each distance."""

import logging
import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from baton_engine.kernels.interface import DISTANCE_MARGIN, Rotary
from baton_engine.sizes import power_of_two

log = logging.getLogger(__name__)

DISTANCE_BUCKETS, MAX_BUCKETED_DISTANCE = 32, 128  # MPNet's

CHUNK = 8192  # positions computed at once


class Scaling(Protocol):
    """Changes the rotary frequencies, as a rule by slowing some down so that the context is stretched."""

    def apply(self, frequencies: Tensor, theta: float, context: int) -> Tensor: ...


@dataclass(frozen=True)
class LinearScaling:
    factor: float

    def apply(self, frequencies: Tensor, theta: float, context: int) -> Tensor:
        return frequencies / self.factor


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_positions: int
    few_turns: float  # over the original context: slower waves are slowed fully
    many_turns: float  # and faster ones not at all

    def apply(self, frequencies: Tensor, theta: float, context: int) -> Tensor:
        turns = frequencies * (self.original_positions / math.tau)
        ramp = (self.many_turns - turns) / max(self.many_turns - self.few_turns, 1e-9)
        return _slow_down(frequencies, self.factor, ramp)


@dataclass(frozen=True)
class YarnScaling:
    """Like Llama 3's, but the ramp is linear in a frequency's index."""

    factor: float
    original_positions: int
    few_turns: float
    many_turns: float
    whole_indices: bool

    def apply(self, frequencies: Tensor, theta: float, context: int) -> Tensor:
        count = len(frequencies)
        first, last = (
            count * math.log(self.original_positions / (turns * math.tau), theta)
            for turns in (self.many_turns, self.few_turns)
        )
        if self.whole_indices:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * count - 1)
        return _slow_down(frequencies, self.factor, (torch.arange(count) - first) / (last - first or 1e-3))


@dataclass(frozen=True)
class LongRopeScaling:
    """Each frequency has a factor for short contexts and one for long ones.

    transformers switches when a sequence passes the original length, which makes its cached keys wrong. Here the
    server's context decides once, as in vLLM.
    """

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_positions: int

    def apply(self, frequencies: Tensor, theta: float, context: int) -> Tensor:
        if context <= self.original_positions:
            return frequencies / torch.tensor(self.short_factors)
        log.warning(
            "LongRoPE's factors for long contexts apply to every request. For those that transformers gives "
            "short requests, pass --max-model-len %d.",
            self.original_positions,
        )
        return frequencies / torch.tensor(self.long_factors)


@dataclass(frozen=True)
class ProportionalScaling:
    """Only the fastest frequencies turn at all."""

    factor: float
    turning: int

    def apply(self, frequencies: Tensor, theta: float, context: int) -> Tensor:
        return torch.where(torch.arange(len(frequencies)) < self.turning, frequencies / self.factor, 0)


def _slow_down(frequencies: Tensor, factor: float, ramp: Tensor) -> Tensor:
    """A frequency stays where the ramp is at most 0, and is divided by the whole factor where it is at least 1."""
    slowed = ramp.clamp(0, 1)
    return frequencies / factor * slowed + frequencies * (1 - slowed)


@dataclass(frozen=True)
class QueryScaling:
    """Llama 4's: queries grow with the logarithm of how often the original context has been filled."""

    beta: float
    original_positions: int

    def build(self, context: int, device: torch.device) -> Tensor:
        """Each position's factor, as float32 [context, 1]."""
        filled = torch.arange(context) // self.original_positions
        return (1 + self.beta * filled.float().log1p()).unsqueeze(1).to(device)


@dataclass(frozen=True)
class RotarySpec:
    size: int  # the columns of a head that get rotated, from its first on
    theta: float
    max_positions: int  # the longest context, which a scaling may have stretched
    scaling: Scaling | None = None
    magnitude: float = 1.0  # of the rotated queries and keys
    axes: tuple[int, ...] = ()  # M-RoPE: which of the three rows of positions each frequency reads
    query_scaling: QueryScaling | None = None

    def build(self, context: int, device: torch.device) -> Rotary:
        """In float32 throughout, as the models were trained: float64 would drift from them at far positions."""
        frequencies = 1 / self.theta ** (torch.arange(0, self.size, 2).float() / self.size)
        if self.scaling:
            frequencies = self.scaling.apply(frequencies, self.theta, context)
        table = torch.empty(context, self.size, device=device)
        for start in range(0, context, CHUNK):
            angles = torch.arange(start, min(start + CHUNK, context)).float().outer(frequencies)
            table[start : start + CHUNK] = torch.cat([angles.cos(), angles.sin()], dim=1) * self.magnitude
        return Rotary(table, torch.tensor(self.axes or [0] * len(frequencies), dtype=torch.int32, device=device))


def alibi_slopes(heads: int, bias_max: float) -> Tensor:
    """A head count that is no power of two takes every other slope of the next power, and then the ones between."""
    power = power_of_two(heads)
    slopes = [2 ** (-k * bias_max / power) for k in range(1, power + 1)]
    return torch.tensor(slopes if power == heads else (slopes[1::2] + slopes[::2])[:heads])


def bias_by_distance(buckets: Tensor, context: int) -> Tensor:
    """Spread MPNet's [DISTANCE_BUCKETS, heads] table out into the form of `AttentionOptions.distance_bias`.

    Keys after the query have the upper half of the buckets. Of each half, one half is for exact distances, and the
    other grows logarithmically up to MAX_BUCKETED_DISTANCE.
    """
    half, exact = DISTANCE_BUCKETS // 2, DISTANCE_BUCKETS // 4
    offsets = torch.arange(-context - DISTANCE_MARGIN, context + DISTANCE_MARGIN)
    distances = offsets.abs()
    share = torch.log(distances.clamp(min=exact) / exact) / math.log(MAX_BUCKETED_DISTANCE / exact)
    far = (exact + (share * (half - exact)).long()).clamp(max=half - 1)
    return buckets[torch.where(distances < exact, distances, far) + torch.where(offsets > 0, half, 0)].T.contiguous()
