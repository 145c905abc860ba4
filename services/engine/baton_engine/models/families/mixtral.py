"""Mixtral, which is Mistral with experts, and MiniMax M2, whose checkpoints name the experts in the same way."""

from dataclasses import replace
from typing import Any

from baton_engine.models.config import Count, Fraction, LayerCount, Positive, Size, read_config, refuse, unimplemented
from baton_engine.models.experts_spec import ExpertsSpec, RouterSpec
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import HUGGING_FACE, LAYER, MISTRAL_NATIVE, text_layouts
from baton_engine.models.families.mistral import MistralKeys
from baton_engine.models.families.mixtures import by_expert, stacked, with_experts
from baton_engine.models.families.rotary import read_rotary
from baton_engine.models.layout import Layout
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec

NUMBERED = ("w1", "w3", "w2")  # gate, up and down
# Keys of MiniMax's published configs, at the values that transformers takes for granted.
MINIMAX_NEUTRAL: dict[str, list[Any]] = {
    "scoring_func": ["sigmoid"],
    "use_routing_bias": [True],
    "use_qk_norm": [True],
    "qk_norm_type": ["per_layer"],
    "shared_intermediate_size": [0],
}


def _with_router(block: str) -> Layout:
    return HUGGING_FACE.with_names(
        router=f"{LAYER}{block}.gate", router_choice_bias=f"{LAYER}{block}.e_score_correction_bias"
    )


LAYOUTS = [
    *text_layouts(stacked(_with_router("mlp"))),
    *text_layouts(by_expert(_with_router("block_sparse_moe"), "block_sparse_moe.experts", NUMBERED)),
    by_expert(_with_router("mlp")),  # as tools that quantize transformers' own modules save it
]
NATIVE = MISTRAL_NATIVE.with_names(
    router="layers.{}.feed_forward.gate",
    experts_gate="layers.{}.feed_forward.experts.{expert}.w1",
    experts_up="layers.{}.feed_forward.experts.{expert}.w3",
    experts_down="layers.{}.feed_forward.experts.{expert}.w2",
)


class MixtralKeys(MistralKeys):
    rms_norm_eps: Positive = 1e-5
    sliding_window: int | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        return read_rotary(self, head_size, rope_theta=1e6)

    def mixture(self, router: RouterSpec, **attention_changes: Any) -> DecoderSpec:
        windows = self.sliding_layers(lambda _: True)
        dense = self.decoder(self.attention(sliding, **attention_changes) for sliding in windows)
        return with_experts(dense, ExpertsSpec(self.num_local_experts, self.num_experts_per_tok, self.mlp(), router))


class MiniMaxKeys(MixtralKeys):
    vocab_size: Count = 200064
    hidden_size: Count = 3072
    intermediate_size: Count = 1536
    num_hidden_layers: LayerCount = 62
    num_attention_heads: Count = 48
    head_dim: Count | None = 128
    max_position_embeddings: Count = 196608
    rms_norm_eps: Positive = 1e-6
    num_local_experts: Count = 256
    num_experts_per_tok: Count = 8
    rotary_dim: Count | None = None
    partial_rotary_factor: Fraction | None = None
    attn_type_list: list[int] | None = None  # 1 is ordinary attention, and 0 the linear kind of earlier models
    num_mtp_modules: Size = 0

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        factor = self.partial_rotary_factor or (self.rotary_dim or head_size) / head_size
        return read_rotary(self, head_size, rope_theta=5e6, partial_rotary_factor=factor)


def translate_mixtral(config: dict[str, Any]) -> DecoderSpec:
    return read_config(config, MixtralKeys).mixture(RouterSpec())


def translate_minimax(config: dict[str, Any]) -> DecoderSpec:
    refuse(config, MINIMAX_NEUTRAL)
    keys = read_config(config, MiniMaxKeys)
    if set(keys.attn_type_list or ()) - {1}:
        raise unimplemented("attn_type_list", keys.attn_type_list)
    spec = keys.mixture(RouterSpec(sigmoid=True, choice_bias=True), qk_norm="whole")
    return replace(spec, prediction_layers=keys.num_mtp_modules)


MIXTRAL = Family("Mixtral", translate_mixtral, [*LAYOUTS, NATIVE])
MINIMAX_M2 = Family("MiniMax M2", translate_minimax, LAYOUTS)
