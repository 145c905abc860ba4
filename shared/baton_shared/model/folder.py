"""Finds a model's files, on disk or on the Hub, and reads the small ones."""

import json
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Any

from baton_shared.errors import StartupError
from baton_shared.settings.model import ModelSettings

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model*"]


@dataclass(frozen=True)
class ModelFolder:
    name: str  # as the user gave it
    path: Path
    commit: str | None  # for a Hub model
    other_tokenizer: Path | None = None

    @property
    def tokenizer_path(self) -> Path:
        """The folder that holds the tokenizer and the chat template."""
        return self.other_tokenizer or self.path

    @cached_property
    def config(self) -> dict[str, Any]:
        """The model's configuration, in Hugging Face's terms."""
        config = read_json(self.path / "config.json")
        if config is None:
            raise StartupError(f"{self.name} has no config.json, so it is not a model that Baton can load.")
        return config

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return read_json(self.path / "generation_config.json") or {}

    @cached_property
    def end_token_ids(self) -> list[int]:
        ids = self.generation_config.get("eos_token_id", self.config.get("eos_token_id"))
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

    @cached_property
    def fingerprint(self) -> str:
        """The same on every host that serves this model, and different for any other."""
        return blake2b(json.dumps([self.commit, self.config], sort_keys=True).encode(), digest_size=8).hexdigest()


def open_model(settings: ModelSettings) -> ModelFolder:
    """Make sure that the model's small files are on disk. The engine fetches the weights."""
    tokenizer = open_model(ModelSettings(settings.tokenizer)).path if settings.tokenizer else None
    if Path(settings.model).is_dir():
        return ModelFolder(settings.model, Path(settings.model), None, tokenizer)
    from huggingface_hub import snapshot_download

    path = Path(
        snapshot_download(
            settings.model, revision=settings.revision, cache_dir=settings.download_dir, allow_patterns=SMALL_FILES
        )
    )
    return ModelFolder(settings.model, path, path.name, tokenizer)


def read_text(path: Path) -> str | None:
    """A text file's content, or None if there is no such file."""
    return path.read_text(encoding="utf-8-sig") if path.is_file() else None


def read_json(path: Path) -> dict[str, Any] | None:
    text = read_text(path)
    return None if text is None else dict(json.loads(text))
