"""Reads a config's rotary keys, in both spellings: `rope_parameters`, or `rope_theta` with `rope_scaling`."""

import math
from dataclasses import replace
from typing import Annotated, Any, Self

from msgspec import Meta, Struct, structs

from baton_engine.models.config import (
    ConfigError,
    Count,
    Fraction,
    NonNegative,
    Positive,
    read_keys,
    refuse,
    unimplemented,
)
from baton_engine.models.positions import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    ProportionalScaling,
    QueryScaling,
    RotarySpec,
    YarnScaling,
)

Theta = Annotated[float, Meta(gt=1, le=1e30)]


class RotaryKeys(Struct):
    """The keys at the top of a config."""

    max_position_embeddings: Count = 2048
    original_max_position_embeddings: Count | None = None
    rope_theta: Theta | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None

    def for_layer_type(self, sliding: bool, sliding_theta: float | None = None) -> Self:
        """For a family that scales only its full-attention layers. `rope_parameters` may have a section for each."""
        parameters = self.rope_parameters or {}
        if parameters.keys() & {"full_attention", "sliding_attention"}:
            parameters = parameters.get("sliding_attention" if sliding else "full_attention") or {}
            if not isinstance(parameters, dict):
                raise ConfigError("rope_parameters must have an object for each layer type")
        elif sliding:
            parameters = {"rope_theta": sliding_theta or parameters.get("rope_theta")}
        if not sliding:
            return structs.replace(self, rope_parameters=parameters)
        theta = sliding_theta or self.rope_theta
        return structs.replace(self, rope_parameters=parameters, rope_scaling=None, rope_theta=theta)


class RopeParameters(Struct):
    """The keys inside `rope_parameters` or `rope_scaling`."""

    rope_type: str = "default"
    rope_theta: Theta = 10000.0
    factor: Annotated[float, Meta(gt=0, le=4096)] | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_slow: Positive = 1.0
    beta_fast: Positive = 32.0
    truncate: bool = True
    attention_factor: Positive | None = None  # replaces the magnitude
    attn_factor: Positive = 1.0  # multiplies YaRN's magnitude
    apply_yarn_scaling: bool = True  # if not, the magnitude is 1
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    mrope_section: tuple[Count, Count, Count] | None = None
    partial_rotary_factor: Fraction = 1.0
    mrope_interleaved: bool = False
    llama_4_scaling_beta: NonNegative = 0.0


# Only some families obey these. The others refuse any value but this one.
OPTIONAL: dict[str, list[Any]] = {
    "partial_rotary_factor": [1],
    "mrope_interleaved": [False],
    "llama_4_scaling_beta": [0],
}
NO_EFFECT = {"type", "finetuned", "max_position_embeddings"}


def read_rotary(keys: RotaryKeys, head_size: int, **defaults: Any) -> RotarySpec:
    """`defaults` are the family's, for keys of `RopeParameters`. It obeys a key of `OPTIONAL` by giving one."""
    section = "rope_scaling" if keys.rope_scaling else "rope_parameters"
    rope = _read_parameters(keys, section, defaults)
    size = head_size if rope.rope_type == "proportional" else int(head_size * rope.partial_rotary_factor)
    if size % 2 or not size:
        raise ConfigError(f"{size} columns of a head cannot be rotated in pairs; check head_dim")
    original = rope.original_max_position_embeddings or keys.max_position_embeddings
    spec = RotarySpec(
        size,
        rope.rope_theta,
        keys.max_position_embeddings,
        axes=_mrope_axes(rope, size // 2, section),
        query_scaling=QueryScaling(rope.llama_4_scaling_beta, original) if rope.llama_4_scaling_beta else None,
    )
    return _scaled(spec, rope, original, section)


def latent_score_factor(keys: RotaryKeys) -> float:
    """DeepSeek applies YaRN's magnitude to whole scores, since it rotates only a part of each query and key."""
    given = {key: value for part in (keys.rope_parameters, keys.rope_scaling) for key, value in (part or {}).items()}
    rope = read_keys({key: value for key, value in given.items() if value is not None}, RopeParameters)
    if given.get("rope_type", given.get("type", "default")) == "default":
        return 1
    original = rope.original_max_position_embeddings or keys.max_position_embeddings
    return _grown(rope.factor or keys.max_position_embeddings / original, rope.mscale_all_dim) ** 2


def _read_parameters(keys: RotaryKeys, section: str, defaults: dict[str, Any]) -> RopeParameters:
    given: dict[str, Any] = {}
    for part in filter(None, (keys.rope_parameters, keys.rope_scaling)):
        given |= {"rope_type": part.get("type", "default")} | part
    unknown = given.keys() - {*RopeParameters.__struct_fields__, *NO_EFFECT}
    refuse(given, {key: [] for key in sorted(unknown)}, f"{section}.")
    refuse(given, {key: neutral for key, neutral in OPTIONAL.items() if key not in defaults}, f"{section}.")
    outer = {"rope_theta": keys.rope_theta, "original_max_position_embeddings": keys.original_max_position_embeddings}
    present = {key: value for part in (defaults, outer, given) for key, value in part.items() if value is not None}
    return read_keys(present, RopeParameters)


def _mrope_axes(rope: RopeParameters, count: int, section: str) -> tuple[int, ...]:
    """For each of `count` frequencies, 0 if it reads time, 1 for height and 2 for width."""
    if (sections := rope.mrope_section) is None:
        return ()
    if rope.mrope_interleaved:  # The three take turns, and time gets the turns that the others have no use for.
        return tuple(index % 3 if index // 3 < sections[index % 3] else 0 for index in range(count))
    if sum(sections) != count:
        raise ConfigError(f"{section}.mrope_section must add up to half the head size, {count}")
    return tuple(axis for axis, length in enumerate(sections) for _ in range(length))


def _scaled(spec: RotarySpec, rope: RopeParameters, original: int, section: str) -> RotarySpec:
    kind = rope.rope_type
    if kind in ("su", "yarn") and rope.long_factor:  # the names in Phi-3's first configs
        kind = "longrope"
    if kind in ("linear", "llama3") and rope.factor is None:
        raise ConfigError(f"{section} lacks its factor")
    factor = rope.factor or spec.max_positions / original
    stretched = max(spec.max_positions, int(original * factor))
    match kind:
        case "default" | "mrope" | "dynamic":  # Dynamic scaling would begin only past `max_positions`.
            return spec
        case "linear":
            return replace(spec, scaling=LinearScaling(factor), max_positions=stretched)
        case "llama3":
            return replace(spec, scaling=Llama3Scaling(factor, original, rope.low_freq_factor, rope.high_freq_factor))
        case "yarn":
            yarn = YarnScaling(factor, original, rope.beta_slow, rope.beta_fast, rope.truncate)
            return replace(spec, scaling=yarn, magnitude=_yarn_magnitude(rope, factor), max_positions=stretched)
        case "longrope":
            if {len(rope.short_factor), len(rope.long_factor)} != {spec.size // 2}:
                raise ConfigError(f"{section}.short_factor and long_factor must each list {spec.size // 2} numbers")
            magnitude = rope.attention_factor or math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
            long_rope = LongRopeScaling(rope.short_factor, rope.long_factor, original)
            return replace(spec, scaling=long_rope, magnitude=magnitude)
        case "proportional":
            turning = int(rope.partial_rotary_factor * spec.size) // 2
            return replace(spec, scaling=ProportionalScaling(rope.factor or 1.0, turning))
    raise unimplemented(f"{section}.rope_type", kind)


def _grown(factor: float, rate: float) -> float:
    return 1 + 0.1 * rate * math.log(max(factor, 1))


def _yarn_magnitude(rope: RopeParameters, factor: float) -> float:
    if rope.attention_factor:
        return rope.attention_factor
    if not rope.apply_yarn_scaling:
        return rope.attn_factor
    if rope.mscale and rope.mscale_all_dim:
        return rope.attn_factor * _grown(factor, rope.mscale) / _grown(factor, rope.mscale_all_dim)
    return rope.attn_factor * _grown(factor, 1)
