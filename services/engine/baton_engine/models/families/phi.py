"""Phi-3 and Phi-4: Llama with stacked projections, and in some models partial rotary, LongRoPE or a sliding window."""

from typing import Any

from baton_engine.models.config import Count, Fraction, Positive, read_config
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import HUGGING_FACE, LAYER, LlamaKeys, text_layouts
from baton_engine.models.families.rotary import read_rotary
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec

LAYOUT = HUGGING_FACE.with_names(
    **dict.fromkeys(("q", "k", "v"), LAYER + "self_attn.qkv_proj"),
    **dict.fromkeys(("gate", "up"), LAYER + "mlp.gate_up_proj"),
)


class Phi3Keys(LlamaKeys):
    vocab_size: Count = 32064
    hidden_size: Count = 3072
    intermediate_size: Count = 8192
    max_position_embeddings: Count = 4096
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: Fraction | None = None

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        return read_rotary(
            self, head_size, partial_rotary_factor=self.partial_rotary_factor, original_max_position_embeddings=4096
        )


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, Phi3Keys)
    return keys.decoder([keys.attention(sliding=True)] * keys.num_hidden_layers)


PHI3 = Family("Phi-3, Phi-4", translate, text_layouts(LAYOUT))
