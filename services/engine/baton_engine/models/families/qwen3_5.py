"""Qwen3.5 and its successors, and Qwen3-Next: three gated delta nets to each layer of gated attention."""

from dataclasses import replace
from typing import Any, Literal

from baton_engine.models.config import Count, Fraction, LayerCount, read_config
from baton_engine.models.families import qwen_moe
from baton_engine.models.families.family import Family
from baton_engine.models.families.hybrids import with_recurrent
from baton_engine.models.families.llama import LAYER, text_layouts
from baton_engine.models.families.mixtures import by_expert, stacked
from baton_engine.models.families.nested import as_in_memory, in_text_config
from baton_engine.models.families.rotary import read_rotary
from baton_engine.models.layout import Layout
from baton_engine.models.positions import RotarySpec
from baton_engine.models.recurrent_spec import DeltaNetSpec
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.towers.tower import Tower
from baton_engine.models.weight_spec import NormSpec

DELTA_NET = LAYER + "linear_attn."
QKV, BY_HEAD = ("state_q", "state_k", "state_v"), ("state_beta", "state_step")
LAYOUT = replace(qwen_moe.LAYOUT, unused=r"^mtp\.", stacked_by_head=("q", "output_gate")).with_names(
    output_gate=LAYER + "self_attn.q_proj",
    recurrent_norm=LAYER + "input_layernorm",
    **dict.fromkeys(QKV, DELTA_NET + "in_proj_qkv"),
    state_gate=DELTA_NET + "in_proj_z",
    state_beta=DELTA_NET + "in_proj_b",
    state_step=DELTA_NET + "in_proj_a",
    state_out=DELTA_NET + "out_proj",
    state_norm=DELTA_NET + "norm",
    conv=DELTA_NET + "conv1d",
    log_decay=DELTA_NET + "A_log",
    step_bias=DELTA_NET + "dt_bias",
)
NEXT_LAYOUT = replace(LAYOUT, stacked_by_head=(*LAYOUT.stacked_by_head, *QKV, "state_gate", *BY_HEAD)).with_names(
    **dict.fromkeys((*QKV, "state_gate"), DELTA_NET + "in_proj_qkvz"),
    **dict.fromkeys(BY_HEAD, DELTA_NET + "in_proj_ba"),
)


class Qwen3NextKeys(qwen_moe.QwenMoeKeys):
    num_hidden_layers: LayerCount = 48
    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 256
    hidden_act: Literal["silu", "swish"] = "silu"  # the convolution's too
    partial_rotary_factor: Fraction = 0.25
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None  # type: ignore[assignment]
    full_attention_interval: Count = 4
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] | None = None  # of the delta net
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    num_experts: Count = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        return read_rotary(self, head_size, partial_rotary_factor=self.partial_rotary_factor)

    def dense(self) -> DecoderSpec:
        attentions = [self.attention(qk_norm="head", output_gate=True)] * self.num_hidden_layers
        delta_net = DeltaNetSpec(
            conv_size=self.linear_conv_kernel_dim,
            heads=self.linear_num_value_heads,
            key_heads=self.linear_num_key_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
        )
        is_attention = [(layer + 1) % self.full_attention_interval == 0 for layer in range(self.num_hidden_layers)]
        if self.layer_types is not None:
            is_attention = [kind == "full_attention" for kind in self.one_per_layer("layer_types", self.layer_types)]
        spec = self.decoder(attentions, norm=NormSpec(self.rms_norm_eps, weight_offset=1.0))
        return with_recurrent(spec, delta_net, is_attention)

    def sparse(self) -> DecoderSpec:
        shared = replace(self.mlp(), width=self.shared_expert_intermediate_size)
        return self.mixture(self.dense(), shared=shared, shared_sigmoid_gate=True)


class Qwen35MoeKeys(Qwen3NextKeys):
    vocab_size: Count = 248320
    num_hidden_layers: LayerCount = 40
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    norm_topk_prob: Literal[True] = True

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        mrope = {"mrope_section": (11, 11, 10), "mrope_interleaved": True}
        return read_rotary(self, head_size, partial_rotary_factor=self.partial_rotary_factor, **mrope)


class Qwen35Keys(Qwen35MoeKeys):
    hidden_size: Count = 4096
    intermediate_size: Count = 12288
    num_hidden_layers: LayerCount = 32
    num_key_value_heads: Count | None = 4
    num_experts: Literal[0] = 0


def translate_dense(config: dict[str, Any]) -> DecoderSpec:
    return read_config(config, Qwen35Keys).dense()


def translate_moe(config: dict[str, Any]) -> DecoderSpec:
    return read_config(config, Qwen35MoeKeys).sparse()


def translate_next(config: dict[str, Any]) -> DecoderSpec:
    return read_config(config, Qwen3NextKeys).sparse()


def tower() -> type[Tower]:
    from baton_engine.models.towers.qwen3_vl import Qwen35Tower

    return Qwen35Tower


def _beside_a_tower_or_alone(*layouts: Layout) -> list[Layout]:
    return [each for layout in layouts for each in (as_in_memory(layout), *text_layouts(layout))]


QWEN3_5_TEXT = Family("Qwen3.5 to 3.8", in_text_config(translate_dense), _beside_a_tower_or_alone(LAYOUT))
QWEN3_5_MOE_TEXT = Family(
    "Qwen3.5 to 3.8 MoE", in_text_config(translate_moe), _beside_a_tower_or_alone(stacked(LAYOUT), by_expert(LAYOUT))
)
QWEN3_5, QWEN3_5_MOE = replace(QWEN3_5_TEXT, tower=tower), replace(QWEN3_5_MOE_TEXT, tower=tower)
QWEN3_NEXT = Family(
    "Qwen3-Next", translate_next, [*text_layouts(stacked(NEXT_LAYOUT)), *text_layouts(by_expert(NEXT_LAYOUT))]
)
