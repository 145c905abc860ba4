"""Granite: Llama with multipliers. Granite 4's dense models use the hybrid's type, with only attention layers."""

from typing import Any

from baton_engine.models.config import Positive, read_config, refuse, unimplemented
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import HUGGING_FACE, LAYER, LlamaKeys, text_layouts
from baton_engine.models.spec import DecoderSpec

SHARED_MLP_LAYOUT = HUGGING_FACE.with_names(
    **dict.fromkeys(("gate", "up"), LAYER + "shared_mlp.input_linear"), down=LAYER + "shared_mlp.output_linear"
)


class GraniteKeys(LlamaKeys):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0  # in place of the usual scale
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0  # divides


def translate(config: dict[str, Any], **attention_changes: Any) -> DecoderSpec:
    keys = read_config(config, GraniteKeys)
    return keys.decoder(
        [keys.attention(scale=keys.attention_multiplier, **attention_changes)] * keys.num_hidden_layers,
        embedding_scale=keys.embedding_multiplier,
        update_scale=keys.residual_multiplier,
        logit_scale=1 / keys.logits_scaling,
    )


def translate_dense_hybrid(config: dict[str, Any]) -> DecoderSpec:
    refuse({"num_local_experts": 8} | config, {"num_local_experts": [0]})
    layer_types = config.get("layer_types")
    if not isinstance(layer_types, list) or any(kind not in ("attention", "full_attention") for kind in layer_types):
        raise unimplemented("layer_types", layer_types)
    mlp_width = config.get("shared_intermediate_size", 1024)
    dense = config | {"intermediate_size": mlp_width, "layer_types": None}
    return translate(dense) if config.get("position_embedding_type") == "rope" else translate(dense, rotary=None)


GRANITE = Family("Granite", translate, text_layouts())
GRANITE4 = Family("Granite 4, dense", translate_dense_hybrid, text_layouts(SHARED_MLP_LAYOUT))
