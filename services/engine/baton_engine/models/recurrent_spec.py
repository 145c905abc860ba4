"""The sublayers that keep a state of fixed size in place of KV: gated delta nets, Mamba2 and short convolutions.

Each projects its input into several parts, and passes some of those through a causal convolution.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import ClassVar

from baton_engine.kernels.recurrence import MAX_CONV_SIZE, MAX_KEY_SIZE
from baton_engine.models.config import ConfigError
from baton_engine.models.weight_spec import NormSpec, WeightSpec


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec(ABC):
    name: ClassVar[str] = "recurrent"
    convolved: ClassVar[tuple[str, ...]]  # the roles of the parts that the convolution reads, which are adjacent

    conv_size: int
    conv_bias: bool = False
    bias: bool = False  # of the projections

    def __post_init__(self) -> None:
        if not 2 <= self.conv_size <= MAX_CONV_SIZE:
            raise ConfigError(f"the convolution spans {self.conv_size} tokens, and Baton takes 2 to {MAX_CONV_SIZE}")

    @abstractmethod
    def projections(self, hidden: int) -> dict[str, tuple[int, int]]:
        """(width, head size) of each part, by role. The output projection reads the columns of `state_v`."""

    def divides(self, tp_size: int) -> bool:
        return True

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        parts, sharded = self.projections(hidden), partial(WeightSpec, bias=self.bias, layer=layer)
        channels, (inner, inner_head_size) = sum(parts[role][0] for role in self.convolved), parts["state_v"]
        return [
            *(sharded(role, (width, hidden), split="outputs", head_size=size) for role, (width, size) in parts.items()),
            sharded("state_out", (hidden, inner), split="inputs", head_size=inner_head_size),
            WeightSpec("conv", (channels, 1, self.conv_size), self.conv_bias, layer),
        ]


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec(RecurrentSpec):
    """output_gate * conv(input_gate * v), with no activation."""

    convolved = ("state_v",)

    def projections(self, hidden: int) -> dict[str, tuple[int, int]]:
        return dict.fromkeys(("state_input_gate", "state_gate", "state_v"), (hidden, 0))


@dataclass(frozen=True, kw_only=True)
class ScanSpec(RecurrentSpec):
    """The convolution's output, after SiLU, is the q, k and v of a scan. `ScanWeights` has its formula."""

    heads: int
    key_heads: int  # Mamba2's groups
    key_size: int  # Mamba2's state size
    value_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.key_heads:
            raise ConfigError(f"the {self.heads} heads of a recurrent layer cannot share {self.key_heads} keys evenly")
        if self.key_size > MAX_KEY_SIZE:
            raise ConfigError(f"a recurrent head has keys of {self.key_size}, and Baton takes up to {MAX_KEY_SIZE}")

    def _by_head(self, layer: int, *roles: str) -> list[WeightSpec]:
        return [WeightSpec(role, (self.heads,), layer=layer, is_parameter=True) for role in roles]


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(ScanSpec):
    """q and k have unit length. Each head's result is normalised, and then multiplied by the SiLU of a gate."""

    convolved = ("state_q", "state_k", "state_v")

    def projections(self, hidden: int) -> dict[str, tuple[int, int]]:
        """The value heads of one key head stay together, as Qwen3-Next stores them."""
        group = self.heads // self.key_heads
        keys = self.key_heads * self.key_size, self.key_size
        values = self.heads * self.value_size, group * self.value_size
        by_head = dict.fromkeys(("state_beta", "state_step"), (self.heads, group))
        return {"state_q": keys, "state_k": keys, "state_v": values, "state_gate": values} | by_head

    def divides(self, tp_size: int) -> bool:
        return self.key_heads % tp_size == 0

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        own_norm = NormSpec(norm.eps).weight_spec("state_norm", self.value_size, layer)
        return [*super().weight_specs(hidden, norm, layer), *self._by_head(layer, "log_decay", "step_bias"), own_norm]


@dataclass(frozen=True, kw_only=True)
class MambaSpec(ScanSpec):
    """Mamba2. The result is multiplied by the SiLU of a gate, and then normalised over the heads of each key."""

    convolved = ("state_v", "state_k", "state_q")

    step_limits: tuple[float, float] = (0.0, inf)

    def projections(self, hidden: int) -> dict[str, tuple[int, int]]:
        keys, values = (self.key_heads * self.key_size, self.key_size), (self.heads * self.value_size, self.value_size)
        return {
            "state_gate": values,
            "state_v": values,
            "state_k": keys,
            "state_q": keys,
            "state_step": (self.heads, 1),
        }

    def divides(self, tp_size: int) -> bool:
        """A single key head is copied to every rank."""
        return self.heads % tp_size == 0 and (self.key_heads == 1 or self.key_heads % tp_size == 0)

    def weight_specs(self, hidden: int, norm: NormSpec, layer: int) -> list[WeightSpec]:
        own_norm = NormSpec(norm.eps).weight_spec("state_norm", self.heads * self.value_size, layer)
        by_head = self._by_head(layer, "log_decay", "step_bias", "skip")
        return [*super().weight_specs(hidden, norm, layer), *by_head, own_norm]
