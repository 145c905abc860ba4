"""Mistral Small 3.x and Ministral 3 as they are published: a Mistral beside a Pixtral tower."""

from dataclasses import replace

from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import HUGGING_FACE, MISTRAL_NATIVE
from baton_engine.models.families.nested import as_in_memory, as_published, in_text_config, llama_or_mistral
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


def tower() -> type[Tower]:
    from baton_engine.models.towers.pixtral import PixtralTower

    return PixtralTower


MISTRAL3 = Family(
    "Mistral Small 3.x, Ministral 3",
    in_text_config(llama_or_mistral, model_type="mistral"),
    [as_published(HUGGING_FACE), as_in_memory(HUGGING_FACE), replace(MISTRAL_NATIVE, tower_renames=NATIVE_TOWER_NAMES)],
    tower,
)
