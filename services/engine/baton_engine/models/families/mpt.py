"""MPT as llm-foundry defines it, with the options that transformers leaves out."""

from typing import Any, Literal

from msgspec import Struct, field

from baton_engine.models.config import Count, LayerCount, Positive, quotient, read_config, refuse
from baton_engine.models.families.family import Family
from baton_engine.models.layout import Layout
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import AttentionSpec, MlpSpec
from baton_engine.models.weight_spec import NormSpec

LAYOUT = Layout(
    "Hugging Face",
    {
        "embed": "transformer.wte",
        "positions": "transformer.wpe",
        "attention_norm": "transformer.blocks.{}.norm_1",
        **dict.fromkeys("qkv", "transformer.blocks.{}.attn.Wqkv"),
        "q_norm": "transformer.blocks.{}.attn.q_ln",
        "k_norm": "transformer.blocks.{}.attn.k_ln",
        "out": "transformer.blocks.{}.attn.out_proj",
        "mlp_norm": "transformer.blocks.{}.norm_2",
        "up": "transformer.blocks.{}.ffn.up_proj",
        "down": "transformer.blocks.{}.ffn.down_proj",
        "final_norm": "transformer.norm_f",
        "head": "lm_head",
    },
)

NEUTRAL_ATTENTION: dict[str, list[Any]] = {
    "prefix_lm": [False],
    "rope": [False],
    "qk_gn": [False],
    "sliding_window_size": [-1],
    "attn_logit_softcapping": [],
    "fused_qkv": [True],
    "kv_dim": [],
    "reuse_kv_layer_idx": [],
}
NEUTRAL_FFN: dict[str, list[Any]] = {
    "ffn_type": ["mptmlp"],
    "ffn_act_fn": [{"name": "gelu"}, {"name": "gelu", "approximate": "none"}],
}


class AttentionKeys(Struct):
    attn_type: Literal["multihead_attention", "multiquery_attention", "grouped_query_attention"] = "multihead_attention"
    kv_n_heads: Count | None = None
    alibi: bool | None = None
    alibi_bias_max: Positive = 8
    clip_qkv: float | None = None
    qk_ln: bool = False
    softmax_scale: Positive | None = None


class FfnKeys(Struct):
    ffn_hidden_size: Count | None = None


class MptKeys(Struct):
    architectures: list[str] | None = None
    vocab_size: Count = 50368
    d_model: Count = 2048
    n_heads: Count = 16
    n_layers: LayerCount = 24
    expansion_ratio: Positive = 4
    max_seq_len: Count = 2048
    no_bias: bool | None = None
    learned_pos_emb: bool = True
    logit_scale: Positive | Literal["inv_sqrt_d_model"] | None = None
    norm_type: Literal["layernorm", "low_precision_layernorm", "rmsnorm", "low_precision_rmsnorm"] = "layernorm"
    norm_eps: Positive | None = None
    layer_norm_epsilon: Positive = 1e-5
    tie_word_embeddings: bool = True
    attn_config: AttentionKeys = field(default_factory=AttentionKeys)
    ffn_config: FfnKeys = field(default_factory=FfnKeys)


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, MptKeys)
    refuse(config, {"block_overrides": [], "head_dim": [keys.d_model // keys.n_heads]})
    refuse(config.get("attn_config", {}), NEUTRAL_ATTENTION, "attn_config.")
    refuse(config.get("ffn_config", {}), NEUTRAL_FFN, "ffn_config.")
    # llm-foundry writes MPT and transformers writes Mpt, and their defaults for these two keys are opposite.
    default = keys.architectures != ["MPTForCausalLM"]
    alibi = default if keys.attn_config.alibi is None else keys.attn_config.alibi
    bias = not (default if keys.no_bias is None else keys.no_bias)
    width = keys.ffn_config.ffn_hidden_size or int(keys.d_model * keys.expansion_ratio)
    layer = (_attention(keys, alibi, bias), MlpSpec(width, "gelu", gated=False, bias=bias))
    centered = keys.norm_type.endswith("layernorm")
    return DecoderSpec(
        vocab_size=keys.vocab_size,
        hidden_size=keys.d_model,
        max_positions=keys.max_seq_len,
        norm=NormSpec(keys.norm_eps or keys.layer_norm_epsilon, centered, bias and centered),
        layers=(layer,) * keys.n_layers,
        tied=keys.tie_word_embeddings,
        learned_positions=keys.learned_pos_emb and not alibi,
        logit_scale=keys.d_model**-0.5 if isinstance(keys.logit_scale, str) else keys.logit_scale or 1.0,
    )


def _attention(keys: MptKeys, alibi: bool, bias: bool) -> AttentionSpec:
    given, head_size = keys.attn_config, quotient("d_model", keys.d_model, "n_heads", keys.n_heads)
    kv_heads = {"multiquery_attention": 1, "grouped_query_attention": given.kv_n_heads}.get(given.attn_type)
    quotient("n_heads", keys.n_heads, "attn_config.kv_n_heads", kv_heads or keys.n_heads)
    return AttentionSpec(
        heads=keys.n_heads,
        kv_heads=kv_heads or keys.n_heads,
        head_size=head_size,
        scale=given.softmax_scale or head_size**-0.5,
        qkv_bias=bias,
        out_bias=bias,
        clip=given.clip_qkv,
        qk_norm="whole" if given.qk_ln else None,
        alibi_bias_max=given.alibi_bias_max if alibi else None,
    )


MPT = Family("MPT", translate, [LAYOUT, LAYOUT.with_prefix("transformer.", "")])
