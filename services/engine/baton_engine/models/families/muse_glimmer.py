"""Muse Glimmer: Gemma's norms, gated attention, normalised embeddings, and no positions in its global layers."""

from dataclasses import replace
from typing import Any

from msgspec import field

from baton_engine.models.config import Count, LayerCount, NonNegative, Positive, read_config
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import LAYER, WITH_POST_NORMS, LlamaKeys
from baton_engine.models.families.nested import as_in_memory, in_text_config
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.weight_spec import NormSpec

LAYOUT = as_in_memory(WITH_POST_NORMS.with_names(output_gate=LAYER + "self_attn.gate_proj"))


class GlimmerKeys(LlamaKeys):
    vocab_size: Count = 202048
    hidden_size: Count = 6656
    intermediate_size: Count = 19968
    num_hidden_layers: LayerCount = 52
    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 128
    hidden_act: str = field(default="silu", name="hidden_activation")
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    post_norm_eps: Positive = 1e-8
    sliding_window: int | None = 2048
    layer_rope_theta: list[NonNegative] | None = None  # it says only whether a layer is rotated: 0 if not
    qk_scale_factor: Positive = 3.87
    output_multiplier: Positive = 26**-0.5
    final_logit_softcapping: Positive = 20.0


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, GlimmerKeys)
    usual = [(keys.num_hidden_layers - 1 - layer) % 4 != 0 for layer in range(keys.num_hidden_layers)]
    rotated = keys.one_per_layer("layer_rope_theta", keys.layer_rope_theta or usual)
    attentions = []
    for sliding, is_rotated in zip(keys.sliding_layers(lambda layer: usual[layer]), rotated, strict=True):
        spec = keys.attention(sliding, qk_norm="weightless", output_gate=True)
        rotary = spec.rotary if is_rotated else None
        attentions.append(replace(spec, scale=spec.scale * keys.qk_scale_factor, rotary=rotary))
    return keys.decoder(
        attentions,
        embedding_norm=True,
        norm=NormSpec(keys.rms_norm_eps, weight_offset=1.0),
        post_norm=NormSpec(keys.post_norm_eps, weight_offset=1.0),
        final_norm=NormSpec(keys.rms_norm_eps),
        logit_scale=keys.output_multiplier,
        logit_soft_cap=keys.final_logit_softcapping,
    )


MUSE_GLIMMER = Family("Muse Glimmer", in_text_config(translate), [LAYOUT])
