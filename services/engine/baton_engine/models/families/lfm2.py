"""LFM2 and LFM2.5, dense and with experts: gated short convolutions, and a few layers of attention."""

from dataclasses import replace
from typing import Any, Literal

from baton_engine.models.config import Count, Positive, read_config
from baton_engine.models.experts_spec import ExpertsSpec, RouterSpec
from baton_engine.models.families.family import Family
from baton_engine.models.families.hybrids import with_recurrent
from baton_engine.models.families.llama import HUGGING_FACE, LAYER, LlamaKeys, text_layouts
from baton_engine.models.families.mixtures import by_expert, stacked, with_experts
from baton_engine.models.families.rotary import read_rotary
from baton_engine.models.positions import RotarySpec
from baton_engine.models.recurrent_spec import ShortConvSpec
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import MlpSpec
from baton_engine.models.weight_spec import NormSpec
from baton_engine.sizes import ceil_div

LAYOUT = HUGGING_FACE.with_names(
    **dict.fromkeys(("attention_norm", "recurrent_norm"), LAYER + "operator_norm"),
    q_norm=LAYER + "self_attn.q_layernorm",
    k_norm=LAYER + "self_attn.k_layernorm",
    out=LAYER + "self_attn.out_proj",
    **dict.fromkeys(("state_input_gate", "state_gate", "state_v"), LAYER + "conv.in_proj"),
    conv=LAYER + "conv.conv",
    state_out=LAYER + "conv.out_proj",
    mlp_norm=LAYER + "ffn_norm",
    gate=LAYER + "feed_forward.w1",
    up=LAYER + "feed_forward.w3",
    down=LAYER + "feed_forward.w2",
    router=LAYER + "feed_forward.gate",
    router_choice_bias=LAYER + "feed_forward.expert_bias",
    final_norm="model.embedding_norm",
)
MOE_LAYOUTS = [stacked(LAYOUT, "feed_forward.experts"), by_expert(LAYOUT, "feed_forward.experts", ("w1", "w3", "w2"))]


class SharedKeys(LlamaKeys):
    vocab_size: Count = 65536
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 128000
    norm_eps: Positive = 1e-5
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None  # its older name
    conv_bias: bool = False
    conv_L_cache: Count = 3
    layer_types: list[Literal["full_attention", "conv"]] | None = None  # type: ignore[assignment]
    full_attn_idxs: list[int] | None = None

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        return read_rotary(self, head_size, rope_theta=1e6)

    def dense(self) -> DecoderSpec:
        layers = range(self.num_hidden_layers)
        is_attention = [self.full_attn_idxs is None or layer in self.full_attn_idxs for layer in layers]
        if self.layer_types is not None:
            is_attention = [kind == "full_attention" for kind in self.one_per_layer("layer_types", self.layer_types)]
        tied = self.tie_word_embeddings if self.tie_embedding is None else self.tie_embedding
        spec = self.decoder([self.attention(qk_norm="head")] * len(layers), norm=NormSpec(self.norm_eps), tied=tied)
        conv = ShortConvSpec(conv_size=self.conv_L_cache, conv_bias=self.conv_bias, bias=self.conv_bias)
        return with_recurrent(spec, conv, is_attention)


class Lfm2Keys(SharedKeys):
    hidden_size: Count = 2560
    intermediate_size: Count = 12288
    block_ff_dim: Count | None = None  # its older name
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256

    def mlp(self) -> MlpSpec:
        width = self.block_ff_dim or self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            width = 2 * width // 3
            if self.block_ffn_dim_multiplier is not None:
                width = ceil_div(int(self.block_ffn_dim_multiplier * width), self.block_multiple_of)
                width *= self.block_multiple_of
        return replace(super().mlp(), width=width)


class Lfm2MoeKeys(SharedKeys):
    hidden_size: Count = 2048
    intermediate_size: Count = 7168
    moe_intermediate_size: Count = 1792
    num_dense_layers: int = 2
    num_experts: Count = 32
    num_experts_per_tok: Count = 4
    use_expert_bias: bool = True
    routed_scaling_factor: Positive = 1.0
    norm_topk_prob: bool = True


def translate(config: dict[str, Any]) -> DecoderSpec:
    return read_config(config, Lfm2Keys).dense()


def translate_moe(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, Lfm2MoeKeys)
    router = RouterSpec(
        sigmoid=True,
        renormalize=keys.norm_topk_prob,
        eps=1e-6,
        scale=keys.routed_scaling_factor,
        choice_bias=keys.use_expert_bias,
    )
    expert = replace(keys.mlp(), width=keys.moe_intermediate_size)
    experts = ExpertsSpec(keys.num_experts, keys.num_experts_per_tok, expert, router)
    return with_experts(keys.dense(), experts, lambda layer: layer >= keys.num_dense_layers)


LFM2 = Family("LFM2, LFM2.5", translate, text_layouts(LAYOUT))
LFM2_MOE = Family("LFM2 MoE", translate_moe, [each for layout in MOE_LAYOUTS for each in text_layouts(layout)])
