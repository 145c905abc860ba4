"""GPT-2: learned positions, LayerNorm, biases everywhere, and matrices that are stored transposed."""

from typing import Any

from msgspec import Struct

from baton_engine.models.config import Count, LayerCount, Positive, activation, quotient, read_config
from baton_engine.models.families.family import Family
from baton_engine.models.layout import Layout
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import AttentionSpec, MlpSpec
from baton_engine.models.weight_spec import NormSpec

LAYOUT = Layout(
    "Hugging Face",
    {
        "embed": "transformer.wte",
        "positions": "transformer.wpe",
        "attention_norm": "transformer.h.{}.ln_1",
        **dict.fromkeys("qkv", "transformer.h.{}.attn.c_attn"),
        "out": "transformer.h.{}.attn.c_proj",
        "mlp_norm": "transformer.h.{}.ln_2",
        "up": "transformer.h.{}.mlp.c_fc",
        "down": "transformer.h.{}.mlp.c_proj",
        "final_norm": "transformer.ln_f",
        "head": "lm_head",
    },
    unused=r"\.attn\.(masked_)?bias$",  # the causal mask
    transposed=True,
)


class Gpt2Keys(Struct):
    vocab_size: Count = 50257
    n_positions: Count = 1024
    n_embd: Count = 768
    n_layer: LayerCount = 12
    n_head: Count = 12
    n_inner: Count | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, Gpt2Keys)
    head_size = quotient("n_embd", keys.n_embd, "n_head", keys.n_head)
    kind = activation("activation_function", keys.activation_function)
    mlp = MlpSpec(keys.n_inner or 4 * keys.n_embd, kind, gated=False, bias=True)

    def attention(layer: int) -> AttentionSpec:
        scale = head_size**-0.5 if keys.scale_attn_weights else 1.0
        if keys.scale_attn_by_inverse_layer_idx:
            scale /= layer + 1
        return AttentionSpec(keys.n_head, keys.n_head, head_size, scale, qkv_bias=True, out_bias=True)

    return DecoderSpec(
        vocab_size=keys.vocab_size,
        hidden_size=keys.n_embd,
        max_positions=keys.n_positions,
        norm=NormSpec(keys.layer_norm_epsilon, centered=True, bias=True),
        layers=tuple((attention(layer), mlp) for layer in range(keys.n_layer)),
        tied=keys.tie_word_embeddings,
        learned_positions=True,
    )


GPT2 = Family("GPT-2", translate, [LAYOUT, LAYOUT.with_prefix("transformer.", "")])
