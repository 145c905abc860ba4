"""Mistral, which is Llama with a sliding window in some or all layers, and Ministral 3, which scales its queries."""

from typing import Any

from baton_engine.models.config import Count, LayerCount, Positive, read_config
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import MISTRAL_NATIVE, LlamaKeys, text_layouts
from baton_engine.models.families.rotary import read_rotary
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec

MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1,
    "llama_4_scaling_beta": 0.1,
}


class MistralKeys(LlamaKeys):
    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: int | None = 4096


class Ministral3Keys(MistralKeys):
    vocab_size: Count = 131072
    num_hidden_layers: LayerCount = 34
    head_dim: Count | None = 128
    max_position_embeddings: Count = 262144
    rms_norm_eps: Positive = 1e-5
    sliding_window: int | None = None

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        if self.rope_parameters or self.rope_scaling:
            return read_rotary(self, head_size, llama_4_scaling_beta=0)
        return read_rotary(self, head_size, **MINISTRAL3_ROPE)


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, Ministral3Keys if config.get("model_type") == "ministral3" else MistralKeys)
    return keys.decoder(keys.attention(sliding) for sliding in keys.sliding_layers(lambda _: True))


MISTRAL = Family("Mistral", translate, [*text_layouts(), MISTRAL_NATIVE])
MINISTRAL3 = Family("Ministral 3", translate, MISTRAL.layouts)
