"""Which model is served. Every service reads these."""

from dataclasses import dataclass
from typing import Any, Literal

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class ModelSettings:
    """Model"""

    model: str = setting(
        "",
        "A Hugging Face Hub name, a folder or a GGUF file. NAME:Q4_K_M chooses among GGUF files.",
        flags=("--model-id",),
        variables=("MODEL_ID",),
    )
    revision: str | None = setting(None, "The model's branch, tag or commit on the Hub.")
    download_dir: str | None = setting(None, "Where downloads are kept; by default, the Hugging Face cache.")
    model_folder: str | None = setting(
        None,
        "A folder or GGUF file that already holds the model. The Hub is not asked, and MODEL is only its name.",
    )
    tokenizer: str | None = setting(None, "A Hub name or a folder to take the tokenizer from; by default, the model.")
    tokenizer_revision: str | None = setting(None, "The Hub branch, tag or commit to take the tokenizer from.")
    tokenizer_mode: Literal["auto", "hf", "mistral"] = setting(
        "auto", "Which tokenizer files to read: hf is tokenizer.json, and mistral is tekken.json or tokenizer.model.v*."
    )
    chat_template: str | None = setting(None, "A Jinja chat template, or the file that holds one.")
    load_format: Literal["auto", "safetensors", "pt", "mistral", "gguf", "dummy"] = setting(
        "auto", "Which weights to load from a folder that has several layouts; dummy makes random ones."
    )
    config_format: Literal["auto", "hf", "mistral"] = setting(
        "auto", "Which config file to read: hf is config.json, and mistral is params.json."
    )
    model_impl: Literal["auto", "vllm", "transformers"] = setting(
        "auto",
        "Whose code runs the model: vllm means Baton's own, and auto takes transformers' where Baton has none.",
    )
    hf_overrides: dict[str, Any] | None = setting(  # noqa: RUF009 (it makes a field)
        None, "A JSON object whose keys replace those of the model's config."
    )
    runner: Literal["auto", "generate", "pooling", "transcription"] = setting(
        "auto", "Whether the model generates text, or pools to embed and classify; auto goes by its files."
    )
    convert: Literal["auto", "none", "embed", "classify"] = setting(
        "auto", "Serve a checkpoint as an embedding model or as a classifier, whatever it was saved as."
    )
    pooler_config: dict[str, Any] | None = setting(  # noqa: RUF009 (it makes a field)
        None,
        "A JSON object that overrides the checkpoint's `pooling_type` (CLS, MEAN or LAST) or `normalize`.",
        flags=("--override-pooler-config",),
    )
    mmproj: str | None = setting(None, "The file with a GGUF model's vision tower; by default, the one beside it.")
    speculative_model: str | None = setting(
        None, "A small model with the same vocabulary that drafts tokens for this one. It changes no answer."
    )
    speculative_revision: str | None = setting(None, "The draft model's branch, tag or commit on the Hub.")
    language_model_only: bool = setting(False, "Serve only text, and load no vision or audio tower.")
