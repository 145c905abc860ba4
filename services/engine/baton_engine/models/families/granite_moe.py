"""Granite's mixtures of experts."""

from typing import Any

from baton_engine.models.config import Count, read_config
from baton_engine.models.experts_spec import ExpertsSpec
from baton_engine.models.families import granite
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import HUGGING_FACE, LAYER, text_layouts
from baton_engine.models.families.mixtures import by_expert, stacked, with_experts
from baton_engine.models.layout import Layout
from baton_engine.models.spec import DecoderSpec

BLOCK = LAYER + "block_sparse_moe."


def expert_layouts(layout: Layout) -> list[Layout]:
    """As IBM publishes the experts, as transformers holds them, and with a linear layer for each."""
    published = layout.with_names(
        router=BLOCK + "router.layer",
        experts_gate=BLOCK + "input_linear",
        experts_up=BLOCK + "input_linear",
        experts_down=BLOCK + "output_linear",
    )
    in_memory, experts = layout.with_names(router=BLOCK + "router"), "block_sparse_moe.experts"
    return [*text_layouts(published), *text_layouts(stacked(in_memory, experts)), by_expert(in_memory, experts)]


class GraniteMoeKeys(granite.GraniteKeys):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_config(config, GraniteMoeKeys)
    return with_experts(keys.granite(), ExpertsSpec(keys.num_local_experts, keys.num_experts_per_tok, keys.mlp()))


GRANITE_MOE = Family("Granite MoE", translate, expert_layouts(HUGGING_FACE))
