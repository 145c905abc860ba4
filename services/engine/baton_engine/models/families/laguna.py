"""Laguna: experts beside a shared one, attention behind a softplus gate, and query heads that differ by layer."""

from dataclasses import replace
from typing import Any, Literal

from msgspec import structs

from baton_engine.models.config import Count, Fraction, LayerCount, NonNegative, Positive, read_config, refuse
from baton_engine.models.experts_spec import ExpertsSpec, RouterSpec
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import HUGGING_FACE, LAYER, LlamaKeys
from baton_engine.models.families.mixtures import by_expert, stacked, with_experts, with_shared_expert
from baton_engine.models.families.rotary import read_rotary
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import AttentionSpec

LAYOUT = HUGGING_FACE.with_names(output_gate=LAYER + "self_attn.g_proj", router=LAYER + "mlp.gate")
# The first of each pair is how it is published, and the second how transformers holds it. Quantizers mix them.
LAYOUTS = [
    experts(with_shared_expert(LAYOUT, shared).with_names(router_choice_bias=f"{LAYER}{owner}.e_score_correction_bias"))
    for experts in (by_expert, stacked)
    for shared in ("mlp.shared_expert", "mlp.shared_experts")
    for owner in ("mlp.experts", "mlp.gate")
]
# Keys of the code that comes with the checkpoints, at the values that transformers takes for granted.
NEUTRAL: dict[str, list[Any]] = {
    "moe_apply_router_weight_on_input": [False],
    "moe_router_use_sigmoid": [True],
    "norm_topk_prob": [True],
    "decoder_sparse_step": [1],
    "swa_attention_sink_enabled": [False],
    "swa_rope_parameters": [],
}


class LagunaKeys(LlamaKeys):
    vocab_size: Count = 100352
    hidden_size: Count = 2048
    intermediate_size: Count = 8192
    num_hidden_layers: LayerCount = 40
    num_attention_heads: Count = 48
    num_attention_heads_per_layer: list[Count] | None = None
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 131072
    sliding_window: int | None = 512
    partial_rotary_factor: Fraction = 1.0  # only for a `rope_parameters` that has no section for each layer type
    gating: bool | Literal["per-head", "per-element"] = True  # True is per head
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_routed_scaling_factor: Positive = 1.0
    moe_router_logit_softcapping: NonNegative = 0.0
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    mlp_only_layers: list[int] | None = None

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        if not self.rope_parameters:
            theta, factor = (1e4, 1.0) if sliding else (5e5, 0.5)
            return read_rotary(self, head_size, rope_theta=theta, partial_rotary_factor=factor)
        if "full_attention" in self.rope_parameters:
            return read_rotary(self.for_layer_type(sliding), head_size, partial_rotary_factor=1.0)
        return read_rotary(self, head_size, partial_rotary_factor=self.partial_rotary_factor)

    def layer_attention(self, heads: int, sliding: bool) -> AttentionSpec:
        return structs.replace(self, num_attention_heads=heads).attention(
            sliding,
            qk_norm="head",
            output_gate=True,
            gate_activation="softplus",
            gate_by_head=self.gating in (True, "per-head"),
        )

    def has_experts(self, layer: int) -> bool:
        if self.mlp_layer_types is not None:
            return bool(self.one_per_layer("mlp_layer_types", self.mlp_layer_types)[layer] == "sparse")
        return layer not in ([0] if self.mlp_only_layers is None else self.mlp_only_layers)


def translate(config: dict[str, Any]) -> DecoderSpec:
    refuse(config, NEUTRAL | {"gating": [True, "per-head", "per-element"]})
    keys = read_config(config, LagunaKeys)
    heads = keys.num_attention_heads_per_layer or [keys.num_attention_heads] * keys.num_hidden_layers
    heads = keys.one_per_layer("num_attention_heads_per_layer", heads)
    dense = keys.decoder(map(keys.layer_attention, heads, keys.sliding_layers(lambda _: False)))
    router = RouterSpec(
        sigmoid=True,
        scale=keys.moe_routed_scaling_factor,
        logit_soft_cap=keys.moe_router_logit_softcapping,
        choice_bias=True,
    )
    expert = replace(keys.mlp(), width=keys.moe_intermediate_size)
    shared = replace(expert, width=keys.shared_expert_intermediate_size)
    experts = ExpertsSpec(keys.num_experts, keys.num_experts_per_tok, expert, router, shared)
    return with_experts(dense, experts, keys.has_experts)


LAGUNA = Family("Laguna", translate, LAYOUTS)
