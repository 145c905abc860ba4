"""Mistral Small 3.x and Ministral 3 as they are published: a Mistral beside a Pixtral tower."""

from baton_engine.models.families.family import Family
from baton_engine.models.families.llama import HUGGING_FACE, MISTRAL_NATIVE
from baton_engine.models.families.nested import as_in_memory, as_published, in_text_config, llama_or_mistral

MISTRAL3 = Family(
    "Mistral Small 3.x, Ministral 3",
    in_text_config(llama_or_mistral, model_type="mistral"),
    [as_published(HUGGING_FACE), as_in_memory(HUGGING_FACE), MISTRAL_NATIVE],
)
