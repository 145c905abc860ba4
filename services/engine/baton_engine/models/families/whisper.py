"""Whisper: a decoder with learned positions, each of whose layers also attends to one window of audio."""

from typing import Any

from msgspec import Struct

from baton_engine.models.config import Count, LayerCount, activation, quotient, read_config, refuse
from baton_engine.models.families.family import Family
from baton_engine.models.layout import Layout
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import AttentionSpec, CrossAttentionSpec, MlpSpec
from baton_engine.models.towers.tower import Tower
from baton_engine.models.weight_spec import NormSpec

LAYER = "model.decoder.layers.{}."
LAYOUT = Layout(
    "Hugging Face",
    {
        "embed": "model.decoder.embed_tokens",
        "positions": "model.decoder.embed_positions",
        "attention_norm": LAYER + "self_attn_layer_norm",
        **{role: f"{LAYER}self_attn.{role}_proj" for role in ("q", "k", "v", "out")},
        "cross_norm": LAYER + "encoder_attn_layer_norm",
        **{f"cross_{role}": f"{LAYER}encoder_attn.{role}_proj" for role in ("q", "k", "v", "out")},
        "mlp_norm": LAYER + "final_layer_norm",
        "up": LAYER + "fc1",
        "down": LAYER + "fc2",
        "final_norm": "model.decoder.layer_norm",
        "head": "proj_out",
    },
    tower_prefix="model.",
)


class WhisperKeys(Struct):
    vocab_size: Count = 51865
    d_model: Count = 384
    decoder_layers: LayerCount = 4
    decoder_attention_heads: Count = 6
    decoder_ffn_dim: Count = 1536
    activation_function: str = "gelu"
    max_target_positions: Count = 448
    tie_word_embeddings: bool = True


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, WhisperKeys)
    refuse(config, {"scale_embedding": [False]})
    heads = keys.decoder_attention_heads
    head_size = quotient("d_model", keys.d_model, "decoder_attention_heads", heads)
    layer = (
        AttentionSpec(heads, heads, head_size, head_size**-0.5, qkv_bias=True, out_bias=True, unbiased_keys=True),
        CrossAttentionSpec(heads, heads, head_size, bias=True),
        MlpSpec(
            keys.decoder_ffn_dim, activation("activation_function", keys.activation_function), gated=False, bias=True
        ),
    )
    return DecoderSpec(
        vocab_size=keys.vocab_size,
        hidden_size=keys.d_model,
        max_positions=keys.max_target_positions,
        norm=NormSpec(1e-5, centered=True, bias=True),
        layers=(layer,) * keys.decoder_layers,
        tied=keys.tie_word_embeddings,
        learned_positions=True,
    )


def tower() -> type[Tower]:
    from baton_engine.models.towers.whisper import WhisperTower

    return WhisperTower


WHISPER = Family("Whisper", translate, [LAYOUT], tower, tower_kind="audio")
