"""The means to read a config strictly, so that no key that changes the maths is passed over."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from baton_engine.kernels.interface import Activation

Keys = TypeVar("Keys", bound=msgspec.Struct)

Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]
LayerCount = Annotated[int, msgspec.Meta(ge=1, le=1024)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}

# Published configs are full of keys that nothing reads, such as notes from training. So a key that a family does not
# read is refused only if its name says that it changes the maths. The first pattern that matches gives the values at
# which it changes nothing.
OFF: Sequence[Any] = (False, [], {})
NEUTRAL_VALUES: dict[str, Sequence[Any]] = {
    r"^is_causal$": [True],
    r"^(attention_multiplier|query_pre_attn_scalar)$": [],
    r"_multiplier$|^logits?_scal(e|ing)$|^qk_scale|^partial_rotary_factor$|^rotary_pct$": [1],
    r"softcap|bidirectional|(^|_)experts$|moe_block|alibi$|clip_qkv|parallel_residual|kv_shared|^per_layer_": OFF,
    r"^add_cross_attention$|chunk_attention|attention_chunk|llama_4_scaling|no_rope_|layer_rope|rope_interleave": OFF,
}


class ConfigError(Exception):
    """What is wrong with a config, as a clause. The loader says which file it is about."""


def read_keys(config: Mapping[str, Any], keys: type[Keys]) -> Keys:
    """Check the keys that a struct declares, and fill in its defaults."""
    try:
        return msgspec.convert(config, keys, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"a key is wrong: {str(error).replace('`$.', '`')}") from None


def read_config(config: Mapping[str, Any], keys: type[Keys]) -> Keys:
    """`read_keys` for a decoder's config. It also refuses the keys that matter and that the struct does not read."""
    for key in config:
        neutral = next((values for pattern, values in NEUTRAL_VALUES.items() if re.search(pattern, key)), None)
        if neutral is not None and key not in keys.__struct_encode_fields__:
            refuse(config, {key: neutral})
    return read_keys(config, keys)


def refuse(config: Mapping[str, Any], neutral: Mapping[str, Sequence[Any]], section: str = "") -> None:
    """Each of these keys must be absent, null, or have one of the values at which it changes nothing."""
    for key, values in neutral.items():
        if (value := config.get(key)) is not None and value not in values:
            raise unimplemented(section + key, value)


def unimplemented(key: str, value: Any) -> ConfigError:
    return ConfigError(
        f"{key} is {json.dumps(value)[:80]}, which changes what the model computes and is not implemented"
    )


def activation(key: str, name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise unimplemented(key, name)
    return ACTIVATIONS[name]


def quotient(whole_key: str, whole: int, part_key: str, part: int) -> int:
    if whole % part:
        raise ConfigError(f"{whole_key} ({whole}) is not a multiple of {part_key} ({part})")
    return whole // part
