"""Mistral: Llama with a sliding window, in every layer or in those that `layer_types` names."""

from typing import Any

from baton_engine.models.families.family import Count, Family, read_keys
from baton_engine.models.families.llama import LAYOUTS, MISTRAL_NATIVE, LlamaKeys, llama_like
from baton_engine.models.spec import DecoderSpec


class MistralKeys(LlamaKeys):
    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: int | None = 4096


def translate(config: dict[str, Any]) -> DecoderSpec:
    keys = read_keys(config, MistralKeys)
    return llama_like(config, keys, keys.windows(0))


MISTRAL = Family("Mistral", translate, [*LAYOUTS, MISTRAL_NATIVE])
