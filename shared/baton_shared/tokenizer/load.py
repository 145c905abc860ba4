"""Chooses among the tokenizer files of a folder."""

from pathlib import Path

from baton_shared.errors import StartupError
from baton_shared.model.folder import ModelFolder
from baton_shared.model.templates import find_templates, is_mistral_format
from baton_shared.tokenizer.description import describe_tokenizer
from baton_shared.tokenizer.gguf import describe_gguf_tokenizer
from baton_shared.tokenizer.huggingface import HuggingFaceTokenizer
from baton_shared.tokenizer.interface import Tokenizer

HUGGING_FACE_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "tiktoken.model", "vocab.txt")
MISTRAL_FILES = ("tekken.json", "tokenizer.model.v*")


def load_tokenizer(folder: ModelFolder) -> Tokenizer:
    file, is_mistral = find_tokenizer(folder)
    if is_mistral:
        from baton_shared.tokenizer.mistral import MistralTokenizer  # takes a second to import

        return MistralTokenizer(file)
    if gguf := folder.tokenizer_gguf:
        return HuggingFaceTokenizer(file, lambda: describe_gguf_tokenizer(gguf))
    return HuggingFaceTokenizer(file, lambda: describe_tokenizer(file, folder.config))


def find_tokenizer(folder: ModelFolder) -> tuple[Path, bool]:
    """The tokenizer's main file, and whether mistral-common is to read it."""
    path, settings = folder.tokenizer_path, folder.settings
    if folder.tokenizer_gguf:
        if settings.tokenizer_mode == "mistral":
            raise StartupError("--tokenizer-mode mistral cannot read a GGUF file. Leave it out, or pass --tokenizer.")
        return folder.tokenizer_gguf.path, False
    wanted: tuple[str, ...]
    wanted = MISTRAL_FILES + HUGGING_FACE_FILES if _prefers_mistral(folder) else HUGGING_FACE_FILES + MISTRAL_FILES
    if settings.tokenizer_mode == "mistral":
        wanted = (*MISTRAL_FILES, "tokenizer.model")
    elif settings.tokenizer_mode != "auto":
        wanted = HUGGING_FACE_FILES
    for pattern in wanted:
        if file := max(path.glob(pattern), default=None):
            # A bare tokenizer.model in a native folder is Mistral's first version.
            native = (path / "params.json").exists() and not (path / "tokenizer_config.json").exists()
            first_version = pattern == "tokenizer.model" and native and settings.tokenizer_mode == "auto"
            return file, pattern in MISTRAL_FILES or settings.tokenizer_mode == "mistral" or first_version
    raise StartupError(
        f"{path} has no tokenizer for --tokenizer-mode {settings.tokenizer_mode}: it has none of {', '.join(wanted)}."
        " Pass --tokenizer with the Hub name or folder of this model's tokenizer."
    )


def _prefers_mistral(folder: ModelFolder) -> bool:
    """Mistral's own releases have params.json. In a fine-tune, Mistral's files are left over from its base model."""
    path = folder.tokenizer_path
    if folder.settings.chat_template or not any(any(path.glob(pattern)) for pattern in MISTRAL_FILES):
        return False
    templates = find_templates(path)
    return templates is None or (is_mistral_format(templates) and (path / "params.json").exists())
