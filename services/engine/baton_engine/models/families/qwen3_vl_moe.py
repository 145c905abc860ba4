"""Qwen3-VL with Qwen3's experts."""

from dataclasses import replace
from typing import Any

from baton_engine.models.config import Count, read_config, refuse
from baton_engine.models.families import qwen3_vl
from baton_engine.models.families.family import Family
from baton_engine.models.families.mixtures import by_expert, stacked
from baton_engine.models.families.nested import as_in_memory, in_text_config
from baton_engine.models.families.qwen_moe import LAYOUT, QwenMoeKeys
from baton_engine.models.positions import RotarySpec
from baton_engine.models.spec import DecoderSpec


class Qwen3VlMoeKeys(QwenMoeKeys):
    max_position_embeddings: Count = 128000
    norm_topk_prob: bool = True

    def rotary(self, head_size: int, sliding: bool) -> RotarySpec:
        return qwen3_vl.interleaved_rotary(self, head_size)


def translate_text(config: dict[str, Any]) -> DecoderSpec:
    refuse(config, {"norm_topk_prob": [True]})  # transformers renormalizes whatever it says, and other servers do not.
    keys = read_config(config, Qwen3VlMoeKeys)
    return keys.mixture(keys.qwen(qk_norm="head"))


def translate(config: dict[str, Any]) -> DecoderSpec:
    """transformers writes `tie_word_embeddings: true` into this family's text_config, and does not obey it."""
    return replace(in_text_config(translate_text)(config), tied=bool(config.get("tie_word_embeddings")))


LAYOUTS = [as_in_memory(stacked(LAYOUT)), as_in_memory(by_expert(LAYOUT))]
QWEN3_VL_MOE = Family("Qwen3-VL MoE", translate, LAYOUTS, qwen3_vl.tower)
