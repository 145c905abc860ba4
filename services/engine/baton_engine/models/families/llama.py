"""Llama 2 and 3, SmolLM2, and the translation that their relatives adjust."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from msgspec import Struct

from baton_engine.models.families.family import (
    ConfigError,
    Count,
    Family,
    LayerCount,
    Positive,
    activation,
    quotient,
    read_keys,
    unimplemented,
)
from baton_engine.models.families.rotary import read_rotary
from baton_engine.models.layout import Layout
from baton_engine.models.spec import AttentionSpec, DecoderSpec, MlpSpec, NormSpec

HUGGING_FACE = Layout(
    "Hugging Face",
    {
        "embed": "model.embed_tokens",
        "attention_norm": "model.layers.{}.input_layernorm",
        "q": "model.layers.{}.self_attn.q_proj",
        "k": "model.layers.{}.self_attn.k_proj",
        "v": "model.layers.{}.self_attn.v_proj",
        "q_norm": "model.layers.{}.self_attn.q_norm",
        "k_norm": "model.layers.{}.self_attn.k_norm",
        "out": "model.layers.{}.self_attn.o_proj",
        "mlp_norm": "model.layers.{}.post_attention_layernorm",
        "gate": "model.layers.{}.mlp.gate_proj",
        "up": "model.layers.{}.mlp.up_proj",
        "down": "model.layers.{}.mlp.down_proj",
        "final_norm": "model.norm",
        "head": "lm_head",
    },
    unused=r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$",
)
MISTRAL_NATIVE = Layout(
    "Mistral-native",
    {
        "embed": "tok_embeddings",
        "attention_norm": "layers.{}.attention_norm",
        "q": "layers.{}.attention.wq",
        "k": "layers.{}.attention.wk",
        "v": "layers.{}.attention.wv",
        "out": "layers.{}.attention.wo",
        "mlp_norm": "layers.{}.ffn_norm",
        "gate": "layers.{}.feed_forward.w1",
        "up": "layers.{}.feed_forward.w3",
        "down": "layers.{}.feed_forward.w2",
        "final_norm": "norm",
        "head": "output",
    },
    unused=r"rope\.freqs$",
    paired_rotary=True,
)
# A model that was saved without its head class has no prefix.
LAYOUTS = [HUGGING_FACE, HUGGING_FACE.with_prefix("model.", "")]


class LlamaKeys(Struct):
    """The defaults are those of transformers, which leaves them out when it saves a nested config."""

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def windows(self, first_sliding_layer: int) -> list[int]:
        """Each layer's window. `layer_types` decides where the config has it."""
        layers = range(self.num_hidden_layers)
        if self.layer_types is not None and len(self.layer_types) != len(layers):
            raise ConfigError(f"layer_types lists {len(self.layer_types)} layers of {len(layers)}")
        sliding = [kind == "sliding_attention" for kind in self.layer_types or []]
        window = max(self.sliding_window or 0, 0)
        return [window * slides for slides in sliding or [layer >= first_sliding_layer for layer in layers]]


def llama_like(config: dict[str, Any], keys: LlamaKeys, windows: Sequence[int], **changes: Any) -> DecoderSpec:
    """`changes` are to the attention blocks."""
    heads, kv_heads = keys.num_attention_heads, keys.num_key_value_heads or keys.num_attention_heads
    quotient("num_attention_heads", heads, "num_key_value_heads", kv_heads)
    head_size = keys.head_dim or quotient("hidden_size", keys.hidden_size, "num_attention_heads", heads)
    attention = AttentionSpec(heads, kv_heads, head_size, head_size**-0.5, keys.attention_bias, keys.attention_bias)
    mlp = MlpSpec(keys.intermediate_size, activation("hidden_act", keys.hidden_act), gated=True, bias=keys.mlp_bias)
    rotary, max_positions = read_rotary(config, head_size, keys.max_position_embeddings)
    return DecoderSpec(
        vocab_size=keys.vocab_size,
        hidden_size=keys.hidden_size,
        max_positions=max_positions,
        norm=NormSpec(keys.rms_norm_eps),
        layers=tuple((replace(attention, window=window, **changes), mlp) for window in windows),
        tied=keys.tie_word_embeddings,
        rotary=rotary,
    )


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_keys(config, LlamaKeys)
    if any(0 < window < keys.max_position_embeddings for window in keys.windows(0)):
        raise unimplemented("sliding_window", keys.sliding_window)  # Llama has none, and servers disagree on it.
    return llama_like(config, keys, [0] * keys.num_hidden_layers)


LLAMA = Family("Llama", translate, [*LAYOUTS, MISTRAL_NATIVE])
