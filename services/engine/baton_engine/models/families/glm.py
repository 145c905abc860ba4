"""Dense GLM-4: half of each head is rotated, in adjacent pairs. GLM-4-0414 adds a norm after each sublayer."""

from dataclasses import replace
from typing import Any

from baton_engine.models.config import Count, Fraction, LayerCount, Positive, read_config
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import HUGGING_FACE, LAYER, LlamaKeys, text_layouts
from baton_engine.models.families.rotary import read_rotary
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec

LAYOUT = replace(HUGGING_FACE, paired_rotary=True).with_names(
    **dict.fromkeys(("gate", "up"), LAYER + "mlp.gate_up_proj"),
    attention_post_norm=LAYER + "post_self_attn_layernorm",
    mlp_post_norm=LAYER + "post_mlp_layernorm",
)


class GlmKeys(LlamaKeys):
    vocab_size: Count = 151552
    intermediate_size: Count = 13696
    num_hidden_layers: LayerCount = 40
    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 128
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1.5625e-7
    attention_bias: bool = True
    partial_rotary_factor: Fraction = 0.5

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        return read_rotary(self, head_size, partial_rotary_factor=self.partial_rotary_factor)


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, GlmKeys)
    spec = keys.decoder([keys.attention(out_bias=False)] * keys.num_hidden_layers)
    return replace(spec, post_norm=spec.norm) if config["model_type"] == "glm4" else spec


GLM4 = Family("GLM-4, dense", translate, text_layouts(LAYOUT), overflows_float16=True)
