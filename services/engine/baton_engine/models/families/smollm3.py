"""SmolLM3: Llama with no position scheme at all in every fourth layer."""

from typing import Any

from baton_engine.models.config import Count, LayerCount, read_config
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import LlamaKeys, text_layouts
from baton_engine.models.families.rotary import Theta
from baton_engine.models.spec import DecoderSpec


class SmolLm3Keys(LlamaKeys):
    vocab_size: Count = 128256
    hidden_size: Count = 2048
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    rope_theta: Theta | None = 2e6
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    no_rope_layers: list[bool] | None = None  # despite its name, true for a layer that is rotated
    no_rope_layer_interval: Count = 4


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, SmolLm3Keys)
    by_interval = [(layer + 1) % keys.no_rope_layer_interval != 0 for layer in range(keys.num_hidden_layers)]
    rotated = keys.one_per_layer("no_rope_layers", keys.no_rope_layers or by_interval)
    layers = keys.sliding_layers(lambda layer: keys.use_sliding_window and not rotated[layer])
    return keys.decoder(
        keys.attention(sliding) if is_rotated else keys.attention(sliding, rotary=None)
        for sliding, is_rotated in zip(layers, rotated, strict=True)
    )


SMOLLM3 = Family("SmolLM3", translate, text_layouts())
