"""What the families that wrap a text model share: reading its section of the config, and finding its tensors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from baton_engine.models.config import ConfigError, refuse, unimplemented
from baton_engine.models.families.llama import LLAMA
from baton_engine.models.families.mistral import MISTRAL
from baton_engine.models.layout import Layout
from baton_engine.models.spec import DecoderSpec

Translate = Callable[[dict[str, Any]], DecoderSpec]


def in_text_config(translate: Translate, **defaults: Any) -> Translate:
    """Make a text model's translation read a wrapper's config. `defaults` are the wrapper's for the text model."""

    def translate_wrapper(config: dict[str, Any]) -> DecoderSpec:
        section = config.get("text_config") or config  # An older config has the text model's keys at its top.
        if not isinstance(section, dict):
            raise ConfigError("text_config must be an object")
        refuse(config, {"is_causal": [True]})
        keys = defaults | section
        tied = config.get("tie_word_embeddings")
        if tied or (tied is False and "tie_word_embeddings" not in section):  # Either level may tie the head.
            keys["tie_word_embeddings"] = tied
        try:
            return translate(keys)
        except ConfigError as error:
            if section is config:
                raise
            raise ConfigError(f"under text_config, {error}") from None

    return translate_wrapper


def llama_or_mistral(config: dict[str, Any]) -> DecoderSpec:
    if (kind := config.get("model_type", "llama")) not in ("llama", "mistral", "ministral3"):
        raise unimplemented("model_type", kind)
    return (LLAMA if kind == "llama" else MISTRAL).translate(config)


def as_published(text: Layout) -> Layout:
    """The whole text model, with its head, beside the tower."""
    return text.with_prefix("", "language_model.")


def as_in_memory(text: Layout) -> Layout:
    """As transformers has held such a model since 4.52, which is how adapters and some trainers name its tensors."""
    return replace(text.with_prefix("model.", "model.language_model."), tower_prefix="model.")
