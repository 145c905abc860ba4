"""Llama 3.2 Vision: a Llama with gated cross-attention layers put in between its own."""

from dataclasses import replace
from typing import Any

from baton_engine.models.families.family import ConfigError, Family, read_keys, refuse
from baton_engine.models.families.llama import HUGGING_FACE, LlamaKeys, llama_like
from baton_engine.models.families.nested import as_in_memory, as_published, text_section
from baton_engine.models.spec import AttentionSpec, CrossAttentionSpec, CrossMlpSpec, DecoderSpec, MlpSpec
from baton_engine.models.towers.tower import Tower

CROSS_NAMES = {
    "cross_norm": "model.layers.{}.input_layernorm",
    "cross_q": "model.layers.{}.cross_attn.q_proj",
    "cross_k": "model.layers.{}.cross_attn.k_proj",
    "cross_v": "model.layers.{}.cross_attn.v_proj",
    "cross_out": "model.layers.{}.cross_attn.o_proj",
    "cross_q_norm": "model.layers.{}.cross_attn.q_norm",
    "cross_k_norm": "model.layers.{}.cross_attn.k_norm",
    "cross_tanh_gate": "model.layers.{}.cross_attn_attn_gate",
    "mlp_tanh_gate": "model.layers.{}.cross_attn_mlp_gate",
}
TEXT = replace(HUGGING_FACE, names={**HUGGING_FACE.names, **CROSS_NAMES})
DEFAULTS = {
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_hidden_layers": 40,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
INPUT_ONLY_TOKENS = 8  # <|image|> is the first of them


class MllamaKeys(LlamaKeys):
    cross_attention_layers: tuple[int, ...] = (3, 8, 13, 18, 23, 28, 33, 38)


def translate(config: dict[str, Any]) -> DecoderSpec:
    section = text_section(config, DEFAULTS)
    keys = read_keys(section, MllamaKeys)
    refuse(section, {"tie_word_embeddings": [False]})
    spec = llama_like(section, keys, [0] * keys.num_hidden_layers)
    attention, mlp = spec.layers[0]
    assert isinstance(attention, AttentionSpec) and isinstance(mlp, MlpSpec)
    cross = (
        CrossAttentionSpec(attention.heads, attention.kv_heads, attention.head_size, qk_norm=True, tanh_gate=True),
        CrossMlpSpec(mlp.width, mlp.activation, mlp.gated),
    )
    layers = tuple(cross if index in keys.cross_attention_layers else own for index, own in enumerate(spec.layers))
    if set(layers) == {cross}:
        raise ConfigError("cross_attention_layers leaves no layer that reads the text")
    return replace(spec, layers=layers, input_only_tokens=INPUT_ONLY_TOKENS)


def tower() -> type[Tower]:
    from baton_engine.models.towers.mllama import MllamaTower

    return MllamaTower


MLLAMA = Family("Llama 3.2 Vision", translate, [as_published(TEXT), as_in_memory(TEXT)], tower)
