"""Gemma 2: norms that multiply by 1 + w, a window in every other layer, and soft caps on scores and logits."""

from typing import Any

from baton_engine.models.config import Count, NonNegative, Positive, read_config
from baton_engine.models.families.family import Family
from baton_engine.models.families.gemma import GemmaKeys
from baton_engine.models.families.llama import WITH_POST_NORMS, text_layouts
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.weight_spec import NormSpec


class Gemma2Keys(GemmaKeys):
    vocab_size: Count = 256000
    max_position_embeddings: Count = 8192
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: NonNegative | None = 50.0
    final_logit_softcapping: NonNegative | None = 30.0


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, Gemma2Keys)
    scale, soft_cap = keys.query_pre_attn_scalar**-0.5, keys.attn_logit_softcapping or 0.0
    layers = keys.sliding_layers(lambda layer: layer % 2 == 0)
    attentions = [keys.attention(sliding, scale=scale, soft_cap=soft_cap) for sliding in layers]
    return keys.gemma(attentions, NormSpec(keys.rms_norm_eps, weight_offset=1.0))


GEMMA2 = Family("Gemma 2", translate, text_layouts(WITH_POST_NORMS), overflows_float16=True)
