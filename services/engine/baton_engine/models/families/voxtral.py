"""Voxtral: a Mistral, some of whose tokens are replaced by windows of audio."""

from dataclasses import replace

from baton_engine.models.families import llama
from baton_engine.models.families.family import Family
from baton_engine.models.families.nested import as_in_memory, as_published, in_text_config, llama_or_mistral
from baton_engine.models.towers.tower import Tower

MISTRAL_NATIVE = replace(
    llama.MISTRAL_NATIVE.with_names(embed="mm_whisper_embeddings.tok_embeddings"),
    tower_prefix="mm_whisper_embeddings.",
    tower_renames={
        "audio_tower.conv1": "whisper_encoder.conv_layers.0",
        "audio_tower.conv2": "whisper_encoder.conv_layers.1",
        "audio_tower.layer_norm": "whisper_encoder.transformer.norm",
        "audio_tower.layers": "whisper_encoder.transformer.layers",
        "self_attn_layer_norm": "attention_norm",
        "self_attn.q_proj": "attention.wq",
        "self_attn.k_proj": "attention.wk",
        "self_attn.v_proj": "attention.wv",
        "self_attn.out_proj": "attention.wo",
        "final_layer_norm": "ffn_norm",
        "fc1": "feed_forward.w1",
        "fc2": "feed_forward.w2",
        "multi_modal_projector.linear_1": "audio_language_projection.0",
        "multi_modal_projector.linear_2": "audio_language_projection.2",
    },
    tower_computed=("audio_tower.embed_positions",),
)
DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 30,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e8,
    "head_dim": 128,
}


def tower() -> type[Tower]:
    from baton_engine.models.towers.voxtral import VoxtralTower

    return VoxtralTower


LAYOUTS = [
    as_published(llama.HUGGING_FACE),
    as_in_memory(llama.HUGGING_FACE),
    MISTRAL_NATIVE,
    MISTRAL_NATIVE.with_names(embed="tok_embeddings"),  # as some fine-tunes are saved
]
VOXTRAL = Family("Voxtral", in_text_config(llama_or_mistral, **DEFAULTS), LAYOUTS, tower, tower_kind="audio")
