"""The mixtures of experts among Qwen1.5 to Qwen3. Qwen2's have a gated shared expert, and Qwen3's have none."""

from dataclasses import replace
from typing import Any

from baton_engine.models.config import Count, LayerCount, read_config
from baton_engine.models.experts_spec import ExpertsSpec, RouterSpec
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import HUGGING_FACE, LAYER, text_layouts
from baton_engine.models.families.mixtures import by_expert, stacked, with_experts, with_shared_expert
from baton_engine.models.families.qwen import Qwen2Keys
from baton_engine.models.spec import DecoderSpec

LAYOUT = with_shared_expert(HUGGING_FACE, "mlp.shared_expert").with_names(
    router=LAYER + "mlp.gate", shared_sigmoid_gate=LAYER + "mlp.shared_expert_gate"
)
LAYOUTS = [*text_layouts(stacked(LAYOUT)), *text_layouts(by_expert(LAYOUT))]


class QwenMoeKeys(Qwen2Keys):
    hidden_size: Count = 2048
    intermediate_size: Count = 5632
    num_hidden_layers: LayerCount = 24
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    moe_intermediate_size: Count = 1408
    num_experts: Count = 60
    num_local_experts: Count | None = None  # what transformers calls them when it saves a Qwen3
    num_experts_per_tok: Count = 4
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def mixture(self, dense: DecoderSpec, **changes: Any) -> DecoderSpec:
        """That decoder with experts in its sparse layers, and `changes` to their fields."""
        experts = ExpertsSpec(
            self.num_local_experts or self.num_experts,
            self.num_experts_per_tok,
            replace(self.mlp(), width=self.moe_intermediate_size),
            RouterSpec(renormalize=self.norm_topk_prob),
        )
        dense_layers = self.mlp_only_layers or ()
        return with_experts(
            dense,
            replace(experts, **changes),
            lambda layer: layer not in dense_layers and (layer + 1) % self.decoder_sparse_step == 0,
        )


class Qwen2MoeKeys(QwenMoeKeys):
    shared_expert_intermediate_size: Count = 5632
    qkv_bias: bool = True


class Qwen3MoeKeys(QwenMoeKeys):
    intermediate_size: Count = 6144
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = 4
    moe_intermediate_size: Count = 768
    num_experts: Count = 128
    num_experts_per_tok: Count = 8


def translate_qwen2(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, Qwen2MoeKeys)
    windows = keys.sliding_layers(lambda layer: layer % 2 == 0 and layer < keys.max_window_layers)
    dense = keys.qwen(windows, qkv_bias=keys.qkv_bias, out_bias=False)
    shared = replace(keys.mlp(), width=keys.shared_expert_intermediate_size)
    return keys.mixture(dense, shared=shared, shared_sigmoid_gate=True)


def translate_qwen3(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, Qwen3MoeKeys)
    return keys.mixture(keys.qwen([True] * keys.num_hidden_layers, qk_norm="head"))


QWEN2_MOE = Family("Qwen2 MoE", translate_qwen2, LAYOUTS)
QWEN3_MOE = Family("Qwen3 MoE", translate_qwen3, LAYOUTS)
