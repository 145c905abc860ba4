"""GLM-4.5 to 4.7, which have DeepSeek V3's experts. Unlike dense GLM-4, they pair the halves of what they rotate."""

from dataclasses import replace
from typing import Any, Literal

from baton_engine.models.config import Count, Fraction, LayerCount, Positive, Size, read_config
from baton_engine.models.experts_spec import ExpertsSpec, RouterSpec
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import HUGGING_FACE, LAYER, LlamaKeys, text_layouts
from baton_engine.models.families.mixtures import by_expert, stacked, with_experts, with_shared_expert
from baton_engine.models.families.rotary import read_rotary
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec

LAYOUT = with_shared_expert(HUGGING_FACE, "mlp.shared_experts").with_names(
    router=LAYER + "mlp.gate", router_choice_bias=LAYER + "mlp.gate.e_score_correction_bias"
)


class GroupedExpertsKeys(LlamaKeys):
    """The keys of experts as DeepSeek V3 introduced them, with GLM's defaults."""

    moe_intermediate_size: Count = 1408
    n_routed_experts: Count = 128
    num_experts_per_tok: Count = 8
    n_shared_experts: Size | None = 1
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 1.0
    norm_topk_prob: bool = True
    first_k_dense_replace: Size = 1  # the layers that have an MLP in place of experts
    moe_layer_freq: Literal[1] = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    num_nextn_predict_layers: Size | None = None
    num_mtp_layers: Size = 1  # transformers' name for the same

    def router(self) -> RouterSpec:
        return RouterSpec(
            sigmoid=True,
            renormalize=self.norm_topk_prob,
            eps=1e-20,
            scale=self.routed_scaling_factor,
            groups=self.n_group or 1,
            top_groups=self.topk_group or 1,
            choice_bias=True,
        )

    def has_experts(self, layer: int) -> bool:
        return layer >= self.first_k_dense_replace

    def mixture(self, dense: DecoderSpec) -> DecoderSpec:
        """That decoder with experts after its first layers."""
        expert = replace(self.mlp(), width=self.moe_intermediate_size)
        shared = replace(expert, width=expert.width * self.n_shared_experts) if self.n_shared_experts else None
        experts = ExpertsSpec(self.n_routed_experts, self.num_experts_per_tok, expert, self.router(), shared)
        heads = self.num_mtp_layers if self.num_nextn_predict_layers is None else self.num_nextn_predict_layers
        return replace(with_experts(dense, experts, self.has_experts), prediction_layers=heads)


class GlmMoeKeys(GroupedExpertsKeys):
    vocab_size: Count = 151552
    intermediate_size: Count = 10944
    num_hidden_layers: LayerCount = 46
    num_attention_heads: Count = 96
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: Fraction = 0.5
    use_qk_norm: bool = False

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        return read_rotary(self, head_size, partial_rotary_factor=self.partial_rotary_factor)


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, GlmMoeKeys)
    attention = keys.attention(out_bias=False, qk_norm="head" if keys.use_qk_norm else None)
    return keys.mixture(keys.decoder([attention] * keys.num_hidden_layers))


GLM_MOE = Family("GLM-4.5 to 4.7", translate, [*text_layouts(stacked(LAYOUT)), *text_layouts(by_expert(LAYOUT))])
