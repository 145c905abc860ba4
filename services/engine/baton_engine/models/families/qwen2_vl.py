"""Qwen2-VL and Qwen2.5-VL: a Qwen2 whose positions have three rows (M-RoPE). They differ only in the tower."""

from typing import Any

from baton_engine.models.config import ConfigError
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import HUGGING_FACE
from baton_engine.models.families.nested import as_in_memory, in_text_config
from baton_engine.models.families.qwen import translate_qwen2
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import AttentionSpec
from baton_engine.models.towers.tower import Tower

LAYOUTS = [HUGGING_FACE, as_in_memory(HUGGING_FACE)]
DEFAULTS = {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "max_window_layers": 80,
    "rope_theta": 1e6,
}


def translate(config: dict[str, Any]) -> DecoderSpec:
    spec = translate_qwen2(config)
    attention = spec.layers[0][0]
    if not (isinstance(attention, AttentionSpec) and attention.rotary and attention.rotary.axes):
        raise ConfigError("the rotary section lacks mrope_section")
    return spec


def qwen2_tower() -> type[Tower]:
    from baton_engine.models.towers.qwen2_vl import Qwen2VlTower

    return Qwen2VlTower


def qwen2_5_tower() -> type[Tower]:
    from baton_engine.models.towers.qwen2_vl import Qwen25VlTower

    return Qwen25VlTower


QWEN2_VL = Family("Qwen2-VL", in_text_config(translate, **DEFAULTS), LAYOUTS, qwen2_tower)
QWEN2_5_VL = Family("Qwen2.5-VL", in_text_config(translate, **DEFAULTS), LAYOUTS, qwen2_5_tower)
