"""Gemma 2 and 3: scaled embeddings, norms on both sides of each sublayer, and sliding windows in most layers."""

from collections.abc import Iterable
from typing import Any

from msgspec import field

from baton_engine.models.config import Count, LayerCount, NonNegative, Positive, read_config
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import WITH_POST_NORMS, LlamaKeys, text_layouts
from baton_engine.models.families.nested import as_in_memory, as_published, in_text_config
from baton_engine.models.families.rotary import Theta, read_rotary
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import AttentionSpec, DecoderSpec, NormSpec


class GemmaKeys(LlamaKeys):
    """What every generation has."""

    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_act: str = field(default="gelu_pytorch_tanh", name="hidden_activation")
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    sliding_window: int | None = 4096
    final_logit_softcapping: NonNegative | None = None

    def gemma(self, attentions: Iterable[AttentionSpec], norm: NormSpec) -> DecoderSpec:
        return self.decoder(
            attentions,
            max_positions=self.max_position_embeddings,  # Gemma's configs state the context after any scaling.
            norm=norm,
            post_norm=norm,
            embedding_scale=self.hidden_size**0.5,
            rounds_embedding_scale=True,
            logit_soft_cap=self.final_logit_softcapping or 0.0,
        )


class Gemma2Keys(GemmaKeys):
    vocab_size: Count = 256000
    max_position_embeddings: Count = 8192
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: NonNegative | None = 50.0
    final_logit_softcapping: NonNegative | None = 30.0


class Gemma3Keys(GemmaKeys):
    vocab_size: Count = 262208
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Count = 6  # the last layer of each run of this many has no window
    rope_local_base_freq: Theta = 1e4

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        return read_rotary(self.for_layer_type(sliding, self.rope_local_base_freq), head_size, rope_theta=1e6)


def translate_gemma2(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, Gemma2Keys)
    scale, soft_cap = keys.query_pre_attn_scalar**-0.5, keys.attn_logit_softcapping or 0.0
    layers = keys.sliding_layers(lambda layer: layer % 2 == 0)
    attentions = [keys.attention(sliding, scale=scale, soft_cap=soft_cap) for sliding in layers]
    return keys.gemma(attentions, NormSpec(keys.rms_norm_eps, weight_offset=1.0))


def translate_gemma3(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, Gemma3Keys)
    layers = keys.sliding_layers(lambda layer: (layer + 1) % keys.sliding_window_pattern != 0)
    attentions = [keys.attention(sliding, scale=keys.query_pre_attn_scalar**-0.5, qk_norm="head") for sliding in layers]
    return keys.gemma(attentions, NormSpec(keys.rms_norm_eps, weight_offset=1.0))


GEMMA2 = Family("Gemma 2", translate_gemma2, text_layouts(WITH_POST_NORMS), overflows_float16=True)
GEMMA3 = Family(
    "Gemma 3",
    in_text_config(translate_gemma3),
    [*text_layouts(WITH_POST_NORMS), as_published(WITH_POST_NORMS), as_in_memory(WITH_POST_NORMS)],
    overflows_float16=True,
)
