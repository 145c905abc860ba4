"""Mistral Small 3.x and 4 and Ministral 3 as they are published: a text model beside a Pixtral tower."""

from dataclasses import replace
from typing import Any

from baton_engine.models.families.deepseek import MISTRAL4, WRAPPED_LAYOUTS
from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import MISTRAL_NATIVE
from baton_engine.models.families.nested import in_text_config, llama_or_mistral
from baton_engine.models.spec import DecoderSpec
from baton_engine.models.towers.tower import Tower

NATIVE_TOWER_NAMES = {
    "vision_tower.": "vision_encoder.",
    **{f"attention.{each}_proj": f"attention.w{each}" for each in "qkvo"},
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "multi_modal_projector.norm": "pre_mm_projector_norm",
    "multi_modal_projector.patch_merger": "patch_merger",
    "multi_modal_projector.linear_1": "vision_language_adapter.w_in",
    "multi_modal_projector.linear_2": "vision_language_adapter.w_out",
}


def translate_text(config: dict[str, Any]) -> DecoderSpec:
    return MISTRAL4.translate(config) if config["model_type"] == "mistral4" else llama_or_mistral(config)


def tower() -> type[Tower]:
    from baton_engine.models.towers.pixtral import PixtralTower

    return PixtralTower


MISTRAL3 = Family(
    "Mistral Small 3.x and 4, Ministral 3",
    in_text_config(translate_text, model_type="mistral"),
    # The layouts of Mistral Small 4 also have the names of a dense model.
    [*WRAPPED_LAYOUTS, replace(MISTRAL_NATIVE, tower_renames=NATIVE_TOWER_NAMES)],
    tower,
)
