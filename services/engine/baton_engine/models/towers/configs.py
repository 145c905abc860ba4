"""Turns a section of a config into transformers' class for it, and gives its layers Baton's attention function."""

from typing import Any

from msgspec import Struct
from transformers import AttentionInterface

from baton_engine.models.config import ConfigError, LayerCount, read_keys
from baton_engine.models.towers.layers import RUNNING_LAYERS

ATTENTION = "baton"
AttentionInterface.register(ATTENTION, lambda _, *qkv, **options: (RUNNING_LAYERS.get().attend(*qkv, **options), None))


class Depths(Struct):
    """Every other size costs nothing on the meta device, and is then held against the tensors."""

    depth: LayerCount = 1
    encoder_layers: LayerCount = 1
    num_global_layers: LayerCount = 1
    num_hidden_layers: LayerCount = 1


def tower_config(kind: Any, config: dict[str, Any], section: str | None = None) -> Any:
    keys = (config.get(section) or {}) if section else config
    if not isinstance(keys, dict):
        raise ConfigError(f"{section} must be an object")
    read_keys(keys, Depths)
    # A config can name attention code on the Hub, and choose what a model returns. Neither is up to it.
    settled = ("implementation", "output_attentions", "output_hidden_states", "return_dict", "quantization_config")
    keys = {key: value for key, value in keys.items() if not any(word in key for word in settled)}
    return kind(**keys, attn_implementation=ATTENTION)
