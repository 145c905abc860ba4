"""GPT-NeoX and Pythia: LayerNorm, partial rotary, and as a rule attention and the MLP side by side."""

from dataclasses import replace
from typing import Any

from baton_engine.models.config import Count, Fraction, LayerCount, Positive, read_config
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import LlamaKeys
from baton_engine.models.families.rotary import Theta, read_rotary
from baton_engine.models.layout import Layout
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import MlpSpec
from baton_engine.models.weight_spec import NormSpec

LAYER = "gpt_neox.layers.{}."
NAMES = {
    "embed": "gpt_neox.embed_in",
    "attention_norm": LAYER + "input_layernorm",
    **dict.fromkeys(("q", "k", "v"), LAYER + "attention.query_key_value"),
    "out": LAYER + "attention.dense",
    "mlp_norm": LAYER + "post_attention_layernorm",
    "up": LAYER + "mlp.dense_h_to_4h",
    "down": LAYER + "mlp.dense_4h_to_h",
    "final_norm": "gpt_neox.final_layer_norm",
    "head": "embed_out",
}
LAYOUT = Layout(
    "Hugging Face", NAMES, unused=r"\.attention\.(masked_)?bias$|\.inv_freq$", stacked_by_head=("q", "k", "v")
)


class GptNeoxKeys(LlamaKeys):
    vocab_size: Count = 50432
    hidden_size: Count = 6144
    intermediate_size: Count = 24576
    num_hidden_layers: LayerCount = 44
    num_attention_heads: Count = 64
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    use_parallel_residual: bool = True
    rotary_emb_base: Theta | None = None
    rotary_pct: Fraction | None = None
    partial_rotary_factor: Fraction = 0.25  # the same, under its later name

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        fraction = self.rotary_pct or self.partial_rotary_factor
        return read_rotary(self, head_size, rope_theta=self.rotary_emb_base, partial_rotary_factor=fraction)

    def mlp(self) -> MlpSpec:
        return replace(super().mlp(), gated=False, bias=True)


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, GptNeoxKeys)
    norm = NormSpec(keys.layer_norm_eps, centered=True, bias=True)
    attentions = [keys.attention(kv_heads=keys.num_attention_heads)] * keys.num_hidden_layers
    return keys.decoder(attentions, norm=norm, parallel_sublayers=keys.use_parallel_residual)


GPT_NEOX = Family("GPT-NeoX, Pythia", translate, [LAYOUT, LAYOUT.with_names(head="lm_head")], needs_float32_keys=True)
