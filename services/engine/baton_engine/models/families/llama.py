"""Llama 2 and 3, SmolLM2, and the translation that their relatives adjust."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal

from baton_engine.models.config import (
    ConfigError,
    Count,
    LayerCount,
    Positive,
    activation,
    quotient,
    read_config,
    unimplemented,
)
from baton_engine.models.families.family import Family
from baton_engine.models.families.rotary import RotaryKeys, read_rotary
from baton_engine.models.layout import Layout
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import AttentionSpec, LatentAttentionSpec, MlpSpec
from baton_engine.models.weight_spec import NormSpec

LAYER = "model.layers.{}."
HUGGING_FACE = Layout(
    "Hugging Face",
    {
        "embed": "model.embed_tokens",
        "attention_norm": LAYER + "input_layernorm",
        "q": LAYER + "self_attn.q_proj",
        "k": LAYER + "self_attn.k_proj",
        "v": LAYER + "self_attn.v_proj",
        "q_norm": LAYER + "self_attn.q_norm",
        "k_norm": LAYER + "self_attn.k_norm",
        "out": LAYER + "self_attn.o_proj",
        "mlp_norm": LAYER + "post_attention_layernorm",
        "gate": LAYER + "mlp.gate_proj",
        "up": LAYER + "mlp.up_proj",
        "down": LAYER + "mlp.down_proj",
        "final_norm": "model.norm",
        "head": "lm_head",
    },
    unused=r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$",
)
# Where sublayers have norms after them, post_attention_layernorm is what its name says, and not the MLP's.
WITH_POST_NORMS = HUGGING_FACE.with_names(
    attention_post_norm=LAYER + "post_attention_layernorm",
    mlp_norm=LAYER + "pre_feedforward_layernorm",
    mlp_post_norm=LAYER + "post_feedforward_layernorm",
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


def text_layouts(layout: Layout = HUGGING_FACE) -> list[Layout]:
    """The layout, and that of a model that was saved without its head class, whose names have no prefix."""
    return [layout, layout.with_prefix("model.", "")]


class LlamaKeys(RotaryKeys):
    """The defaults are those of transformers, which leaves them out when it saves a nested config."""

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def sliding_layers(self, by_default: Callable[[int], bool]) -> list[bool]:
        """Whether each layer has a sliding window: as `layer_types` says, or else as the function of its index does."""
        if self.layer_types is None:
            return [by_default(layer) for layer in range(self.num_hidden_layers)]
        return [kind == "sliding_attention" for kind in self.one_per_layer("layer_types", self.layer_types)]

    def one_per_layer(self, key: str, values: list[Any]) -> list[Any]:
        if len(values) != self.num_hidden_layers:
            raise ConfigError(f"{key} lists {len(values)} layers of {self.num_hidden_layers}")
        return values

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec | None:
        return read_rotary(self, head_size)

    def attention(self, sliding: bool = False, **changes: Any) -> AttentionSpec:
        """One layer's attention as Llama has it, with `changes` to its fields."""
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads
        quotient("num_attention_heads", heads, "num_key_value_heads", kv_heads)
        head_size = self.head_dim or quotient("hidden_size", self.hidden_size, "num_attention_heads", heads)
        spec = AttentionSpec(
            heads,
            kv_heads,
            head_size,
            scale=head_size**-0.5,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            window=max(self.sliding_window or 0, 0) if sliding else 0,
            rotary=self.rotary(head_size, sliding),
        )
        return replace(spec, **changes)

    def mlp(self) -> MlpSpec:
        kind = activation("hidden_act", self.hidden_act)
        return MlpSpec(self.intermediate_size, kind, gated=True, bias=self.mlp_bias)

    def decoder(self, attentions: Iterable[AttentionSpec | LatentAttentionSpec], **changes: Any) -> DecoderSpec:
        """A Llama that has these attention sublayers, with `changes` to its fields."""
        layers = tuple((attention, self.mlp()) for attention in attentions)
        contexts = [attention.rotary.max_positions for attention, _ in layers if attention.rotary]
        spec = DecoderSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            max_positions=max(contexts, default=self.max_position_embeddings),
            norm=NormSpec(self.rms_norm_eps),
            layers=layers,
            tied=self.tie_word_embeddings,
        )
        return replace(spec, **changes)


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, LlamaKeys)
    if any(keys.sliding_layers(lambda _: True)) and 0 < (keys.sliding_window or 0) < keys.max_position_embeddings:
        raise unimplemented("sliding_window", keys.sliding_window)  # Llama has none, and servers disagree on it.
    return keys.decoder([keys.attention()] * keys.num_hidden_layers)


LLAMA = Family("Llama", translate, [*text_layouts(), MISTRAL_NATIVE])
