"""SmolVLM and Idefics3: a Llama, some of whose tokens are replaced by a picture's tiles."""

from dataclasses import replace

from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import HUGGING_FACE
from baton_engine.models.families.nested import in_text_config, llama_or_mistral
from baton_engine.models.towers.tower import Tower

LAYOUT = replace(HUGGING_FACE.with_prefix("model.", "model.text_model."), tower_prefix="model.")


def tower() -> type[Tower]:
    from baton_engine.models.towers.idefics3 import Idefics3Tower

    return Idefics3Tower


IDEFICS3 = Family("SmolVLM (Idefics3)", in_text_config(llama_or_mistral), [LAYOUT], tower)
