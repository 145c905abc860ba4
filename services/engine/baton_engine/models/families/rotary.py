"""Reads a config's rotary keys, in both spellings: `rope_parameters`, or `rope_theta` with `rope_scaling`."""

import math
from typing import Annotated, Any

from msgspec import Meta, Struct

from baton_engine.models.families.family import ConfigError, Count, Positive, read_keys, refuse, unimplemented
from baton_engine.models.positions import LinearScaling, Llama3Scaling, RotarySpec, YarnScaling


class RotaryKeys(Struct):
    rope_type: str = "default"
    rope_theta: Annotated[float, Meta(gt=1, le=1e30)] = 10000.0
    factor: Annotated[float, Meta(gt=0, le=4096)] | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_slow: Positive = 1.0
    beta_fast: Positive = 32.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    mrope_section: tuple[Count, Count, Count] | None = None


HARMLESS: dict[str, list[Any]] = {
    "partial_rotary_factor": [1],
    "finetuned": [True, False],
    "mrope_interleaved": [False],
}


def read_rotary(config: dict[str, Any], size: int, max_positions: int) -> tuple[RotarySpec, int]:
    """Also returns the longest context, which a scaling may stretch past `max_position_embeddings`."""
    section, keys = _gather(config)
    if size % 2:
        raise ConfigError(f"heads of {size} columns cannot be rotated in pairs; check head_dim")
    sections = keys.mrope_section or ()
    if sections and sum(sections) != size // 2:
        raise ConfigError(f"{section}.mrope_section must add up to half the head size, {size // 2}")
    if keys.rope_type in ("default", "mrope"):
        return RotarySpec(size, keys.rope_theta, sections=sections), max_positions
    if keys.rope_type not in ("linear", "llama3", "yarn"):
        raise unimplemented(f"{section}.rope_type", keys.rope_type)
    original = keys.original_max_position_embeddings or max_positions
    if keys.factor is None and keys.rope_type != "yarn":
        raise ConfigError(f"{section} lacks its factor")
    factor = keys.factor or max_positions / original
    if keys.rope_type == "llama3":
        llama3 = Llama3Scaling(factor, original, keys.low_freq_factor, keys.high_freq_factor)
        return RotarySpec(size, keys.rope_theta, llama3, sections=sections), max_positions
    stretched = max(max_positions, int(original * factor))
    if keys.rope_type == "linear":
        return RotarySpec(size, keys.rope_theta, LinearScaling(factor), sections=sections), stretched
    yarn = YarnScaling(factor, original, keys.beta_slow, keys.beta_fast, keys.truncate)
    return RotarySpec(size, keys.rope_theta, yarn, _yarn_magnitude(keys, factor), sections), stretched


def _gather(config: dict[str, Any]) -> tuple[str, RotaryKeys]:
    section = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given: dict[str, Any] = {}
    for name in ("rope_parameters", "rope_scaling"):
        part = config.get(name) or {}
        if not isinstance(part, dict):
            raise ConfigError(f"{name} must be an object")
        given |= {"rope_type": part.get("type", "default")} | part if part else {}
    given.pop("type", None)
    refuse(
        given, {key: HARMLESS.get(key, []) for key in given if key not in RotaryKeys.__struct_fields__}, f"{section}."
    )
    outer = {key: config.get(key) for key in ("rope_theta", "original_max_position_embeddings")}
    present = {key: value for part in (outer, given) for key, value in part.items() if value is not None}
    return section, read_keys(present, RotaryKeys)


def _yarn_magnitude(keys: RotaryKeys, factor: float) -> float:
    def grown(rate: float) -> float:
        return 1 + 0.1 * rate * math.log(max(factor, 1))

    if keys.attention_factor:
        return keys.attention_factor
    return grown(keys.mscale) / grown(keys.mscale_all_dim) if keys.mscale and keys.mscale_all_dim else grown(1)
