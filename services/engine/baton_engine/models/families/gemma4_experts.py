"""What Gemma 4 26B-A4B adds to the dense models: experts beside the MLP of every layer."""

from dataclasses import replace
from typing import Any

from msgspec import Struct

from baton_engine.models.config import Count, read_keys
from baton_engine.models.experts_spec import ExpertsSpec, MlpAndExpertsSpec, RouterSpec
from baton_engine.models.families.llama import LAYER
from baton_engine.models.families.mixtures import by_expert, stacked
from baton_engine.models.layout import Layout
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.sublayer_spec import MlpSpec, SublayerSpec


class Gemma4ExpertsKeys(Struct):
    num_experts: Count
    top_k_experts: Count
    moe_intermediate_size: Count


def with_experts_beside(dense: DecoderSpec, config: dict[str, Any]) -> DecoderSpec:
    keys = read_keys(config, Gemma4ExpertsKeys)

    def beside(mlp: SublayerSpec) -> SublayerSpec:
        if not isinstance(mlp, MlpSpec):
            return mlp
        expert, router = replace(mlp, width=keys.moe_intermediate_size), RouterSpec(expert_scales=True)
        return MlpAndExpertsSpec(mlp, ExpertsSpec(keys.num_experts, keys.top_k_experts, expert, router))

    return replace(dense, layers=tuple(tuple(map(beside, layer)) for layer in dense.layers))


def expert_layouts(dense: Layout) -> list[Layout]:
    """The published one, which also serves a dense model, and two in which quantizers save the experts."""
    layout = dense.with_names(
        router=LAYER + "router.proj",
        router_norm=LAYER + "router.scale",
        router_expert_scales=LAYER + "router.per_expert_scale",
        routed_norm=LAYER + "pre_feedforward_layernorm_2",
        dense_post_norm=LAYER + "post_feedforward_layernorm_1",
        routed_post_norm=LAYER + "post_feedforward_layernorm_2",
    )
    return [stacked(layout, "experts"), by_expert(layout, "experts"), by_expert(layout, "moe.experts")]
