"""What the families with recurrent layers share: putting those layers in, and reading Mamba2's keys and names."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import Literal, TypeAlias

from msgspec import Struct, field

from baton_engine.models.config import ConfigError, NonNegative
from baton_engine.models.recurrent_spec import RecurrentSpec
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import AttentionSpec


class Unlimited(Struct):
    """How transformers writes infinity, which JSON lacks."""

    spelling: Literal["Infinity"] = field(name="__float__")


StepLimits: TypeAlias = tuple[NonNegative, float | Unlimited | None] | None


def step_limits(limits: StepLimits) -> tuple[float, float]:
    lowest, highest = limits or (0.0, inf)
    return lowest, highest if isinstance(highest, float) else inf


def require_attention(is_attention: Sequence[bool]) -> None:
    if not any(is_attention):
        raise ConfigError("no layer is an attention layer, and Baton serves recurrent layers only beside those")


def with_recurrent(spec: DecoderSpec, recurrent: RecurrentSpec, is_attention: Sequence[bool]) -> DecoderSpec:
    """The same decoder with `recurrent` in place of the attention, in each layer for which `is_attention` is false."""
    require_attention(is_attention)
    layers = tuple(
        tuple(recurrent if isinstance(sublayer, AttentionSpec) and not keeps else sublayer for sublayer in layer)
        for layer, keeps in zip(spec.layers, is_attention, strict=True)
    )
    return replace(spec, layers=layers)


def mamba_names(module: str) -> dict[str, str]:
    """`module` is the name of a layer's Mamba2 mixer, with {} for the layer."""
    names = dict.fromkeys(("state_gate", "state_v", "state_k", "state_q", "state_step"), "in_proj")
    names |= {"state_out": "out_proj", "conv": "conv1d", "state_norm": "norm"}
    names |= {"log_decay": "A_log", "step_bias": "dt_bias", "skip": "D"}
    return {role: f"{module}.{name}" for role, name in names.items()}
