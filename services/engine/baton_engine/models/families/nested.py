"""What the families that wrap a text model share: reading its section of the config, and finding its tensors."""

from dataclasses import replace
from typing import Any

from baton_engine.models.families.family import UNIMPLEMENTED, ConfigError, refuse, unimplemented
from baton_engine.models.families.llama import LLAMA
from baton_engine.models.families.mistral import MISTRAL
from baton_engine.models.layout import Layout
from baton_engine.models.spec import DecoderSpec


def text_section(config: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """An older config has the text model's keys at its top. Either level may tie the head."""
    section = config.get("text_config") or config
    if not isinstance(section, dict):
        raise ConfigError("text_config must be an object")
    refuse(section, UNIMPLEMENTED, "text_config.")
    return defaults | section | ({"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {})


def llama_or_mistral(section: dict[str, Any]) -> DecoderSpec:
    if (kind := section.get("model_type", "llama")) not in ("llama", "mistral"):
        raise unimplemented("text_config.model_type", kind)
    return (LLAMA if kind == "llama" else MISTRAL).translate(section)


def as_published(text: Layout) -> Layout:
    """The whole text model, with its head, beside the tower."""
    return text.with_prefix("", "language_model.")


def as_in_memory(text: Layout) -> Layout:
    """As transformers has held such a model since 4.52, which is how adapters and some trainers name its tensors."""
    return replace(text.with_prefix("model.", "model.language_model."), tower_prefix="model.")
