"""What a family is, and the means to read its config strictly."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec

from baton_engine.kernels.interface import Activation
from baton_engine.models.layout import Layout
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.towers.tower import Tower

Keys = TypeVar("Keys")

Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
LayerCount = Annotated[int, msgspec.Meta(ge=1, le=1024)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}

# Keys that change the maths in some family or fork, with the values at which they change nothing.
UNIMPLEMENTED: dict[str, Sequence[Any]] = {
    "add_cross_attention": [False],
    "attention_chunk_size": [],
    "attention_multiplier": [],
    "attn_logit_softcapping": [0],
    "dual_chunk_attention_config": [],
    "embedding_multiplier": [1],
    "final_logit_softcapping": [0],
    "is_causal": [True],
    "llama_4_scaling": [],
    "logits_scaling": [1],
    "no_rope_layers": [[]],
    "num_experts": [0],
    "num_local_experts": [0],
    "partial_rotary_factor": [1],
    "per_layer_config": [{}],
    "residual_multiplier": [1],
    "rope_interleaved": [False],
    "use_bidirectional_attention": [False],
}


class ConfigError(Exception):
    """What is wrong with a config, as a clause. The loader says which file it is about."""


@dataclass(frozen=True)
class Family:
    title: str
    translate: Callable[[dict[str, Any]], DecoderSpec]
    layouts: Sequence[Layout]
    tower: Callable[[], type[Tower]] | None = None  # a function, so that only such a model imports transformers


def read_keys(config: Mapping[str, Any], keys: type[Keys]) -> Keys:
    """Check the keys that a struct declares, and fill in its defaults."""
    try:
        return msgspec.convert(config, keys, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"a key is wrong: {str(error).replace('`$.', '`')}") from None


def refuse(config: Mapping[str, Any], harmless: Mapping[str, Sequence[Any]], section: str = "") -> None:
    """Each of these keys must be absent, null, or have one of its harmless values."""
    for key, values in harmless.items():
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
