"""Nomic BERT and GTE: BERT's order of norms, with rotary positions and a gated MLP.

Each has two spellings of its config: that of transformers, and that of the code which came with the first checkpoints.
"""

from dataclasses import replace
from typing import Any, Literal

from baton_engine.models.config import Count, Size, read_config, read_keys, refuse
from baton_engine.models.families.bert import EMBEDDINGS, BertKeys, encoder_layouts
from baton_engine.models.families.family import Family
from baton_engine.models.families.rotary import RopeParameters, RotaryKeys, read_rotary
from baton_engine.models.spec import DecoderSpec

# As transformers holds both models, which is how some trainers and adapters name their tensors.
IN_MEMORY = EMBEDDINGS | {
    **{role: f"layers.{{}}.self_attn.{role}_proj" for role in "qkv"},
    "out": "layers.{}.self_attn.o_proj",
    "attention_post_norm": "layers.{}.post_attention_layernorm",
    **{role: f"layers.{{}}.mlp.{role}_proj" for role in ("gate", "up", "down")},
    "mlp_post_norm": "layers.{}.post_mlp_layernorm",
    "pooler": "pooler.dense",
}
NOMIC_NAMES = IN_MEMORY | {
    "embed_norm": "emb_ln",
    **dict.fromkeys("qkv", "encoder.layers.{}.attn.Wqkv"),
    "out": "encoder.layers.{}.attn.out_proj",
    "attention_post_norm": "encoder.layers.{}.norm1",
    "gate": "encoder.layers.{}.mlp.fc12",
    "up": "encoder.layers.{}.mlp.fc11",
    "down": "encoder.layers.{}.mlp.fc2",
    "mlp_post_norm": "encoder.layers.{}.norm2",
}
GTE_NAMES = IN_MEMORY | {
    **dict.fromkeys("qkv", "encoder.layer.{}.attention.qkv_proj"),
    "out": "encoder.layer.{}.attention.o_proj",
    "attention_post_norm": "encoder.layer.{}.attn_ln",
    **dict.fromkeys(("gate", "up"), "encoder.layer.{}.mlp.up_gate_proj"),
    "down": "encoder.layer.{}.mlp.down_proj",
    "mlp_post_norm": "encoder.layer.{}.mlp_ln",
}

NOMIC_FIRST_SPELLING = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",  # Beyond it the first code rescales the rotation.
}
NOMIC_NEUTRAL: dict[str, list[Any]] = {
    "activation_function": ["swiglu"],
    "rotary_emb_fraction": [1],
    "rotary_emb_scale_base": [],
    "moe_every_n_layers": [0],
    **{key: [False] for key in ("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved")},
    **{key: [False] for key in ("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "scale_attn_by_inverse_layer_idx")},
}
GTE_NEUTRAL: dict[str, list[Any]] = {"layer_norm_type": ["layer_norm"], "logn_attention_scale": [False]}


class NomicKeys(BertKeys):
    vocab_size: Count = 30528
    hidden_act: str = "silu"
    max_position_embeddings: Count = 2048


class GteKeys(BertKeys):
    vocab_size: Count = 250048
    max_position_embeddings: Count = 8192
    type_vocab_size: Size = 1
    position_embedding_type: Literal["rope"] | None = None  # type: ignore[assignment]


def translate_nomic(config: dict[str, Any]) -> DecoderSpec:
    refuse(config, NOMIC_NEUTRAL)
    config = {new: config[old] for old, new in NOMIC_FIRST_SPELLING.items() if config.get(old) is not None} | config
    keys = read_config(config, NomicKeys)
    rotary = read_rotary(read_keys(config, RotaryKeys), keys.attention().head_size, rope_theta=1000.0)
    return keys.encoder(keys.attention(rotary=rotary, qkv_bias=False, out_bias=False), keys.mlp(gated=True, bias=False))


def translate_gte(config: dict[str, Any]) -> DecoderSpec:
    refuse(config, GTE_NEUTRAL)
    keys, rope = read_config(config, GteKeys), read_keys(config, RotaryKeys)
    head_size, scaling = keys.attention().head_size, rope.rope_scaling or {}
    if scaling.get("type") == "ntk":  # It raises the base, and then slows every frequency a little.
        refuse(scaling, {"mixed_b": []}, "rope_scaling.")
        factor = read_keys(scaling, RopeParameters).factor or 1.0
        rope.rope_theta = (rope.rope_theta or 10000.0) * factor
        rope.rope_scaling = {"type": "linear", "factor": factor ** (2 / head_size)}
    attention = keys.attention(rotary=read_rotary(rope, head_size, rope_theta=160000.0))
    return keys.encoder(attention, keys.mlp(gated=True, bias=False, down_bias=True))


NOMIC_BERT = Family(
    "Nomic BERT",
    translate_nomic,
    [
        layout
        for names in (NOMIC_NAMES, IN_MEMORY)
        for layout in encoder_layouts(names, "nomic_bert.", "bert.", classifier="classifier")
    ],
)
GTE = Family(
    "GTE",
    translate_gte,
    [
        replace(layout, up_before_gate=True)
        for names in (GTE_NAMES, IN_MEMORY)
        for layout in encoder_layouts(names, "new.", "gte.", classifier="classifier")
    ],
)
