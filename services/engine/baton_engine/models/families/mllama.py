"""Llama 3.2 Vision: a Llama with gated cross-attention layers put in between its own."""

from dataclasses import replace
from typing import Any

from baton_engine.models.config import ConfigError, read_config, refuse
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import HUGGING_FACE, LAYER, LlamaKeys
from baton_engine.models.families.nested import as_in_memory, as_published, in_text_config
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import CrossAttentionSpec, CrossMlpSpec
from baton_engine.models.towers.tower import Tower

TEXT = HUGGING_FACE.with_names(
    cross_norm=LAYER + "input_layernorm",
    cross_q=LAYER + "cross_attn.q_proj",
    cross_k=LAYER + "cross_attn.k_proj",
    cross_v=LAYER + "cross_attn.v_proj",
    cross_out=LAYER + "cross_attn.o_proj",
    cross_q_norm=LAYER + "cross_attn.q_norm",
    cross_k_norm=LAYER + "cross_attn.k_norm",
    cross_tanh_gate=LAYER + "cross_attn_attn_gate",
    mlp_tanh_gate=LAYER + "cross_attn_mlp_gate",
)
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
    keys = read_config(config, MllamaKeys)
    refuse(config, {"tie_word_embeddings": [False]})
    attention, mlp = keys.attention(), keys.mlp()
    spec = keys.decoder([attention] * keys.num_hidden_layers)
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


MLLAMA = Family(
    "Llama 3.2 Vision", in_text_config(translate, **DEFAULTS), [as_published(TEXT), as_in_memory(TEXT)], tower
)
