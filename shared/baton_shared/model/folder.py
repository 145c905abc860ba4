"""Finds a model's files, on disk or on the Hub, and reads the small ones."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Any

from baton_shared.errors import StartupError
from baton_shared.model.fingerprint import weight_samples
from baton_shared.model.headers import gguf_refusal
from baton_shared.model.hub import Snapshot, open_snapshot
from baton_shared.model.params import translate_params
from baton_shared.model.text import read_json
from baton_shared.model.weight_files import choose_weight_files, not_a_model, stored_sets
from baton_shared.settings.model import ModelSettings

VOCABULARY_FILES = ["tokenizer.json", "tekken.json", "tokenizer.model*", "vocab.json", "merges.txt"]
TOKENIZER_FILES = [
    *VOCABULARY_FILES,
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
SMALL_FILES = [*TOKENIZER_FILES, "params.json", "generation_config.json", "*processor_config.json", "*.index.json"]
MISTRAL_END_TOKEN = 2  # </s>, in every tokenizer that mistral-common reads


@dataclass(frozen=True)
class ModelFolder:
    name: str  # as the user gave it
    path: Path
    other_tokenizer: Path | None = None
    settings: ModelSettings = field(default_factory=ModelSettings)
    snapshot: Snapshot | None = None  # for a Hub model

    @property
    def commit(self) -> str | None:
        return self.snapshot.commit if self.snapshot else None

    @property
    def tokenizer_path(self) -> Path:
        """The folder that holds the tokenizer and the chat template."""
        return self.other_tokenizer or self.path

    @cached_property
    def files(self) -> tuple[str, ...]:
        """The names of the model's files. A Hub model's weights are among them before they are downloaded."""
        if self.snapshot:
            return self.snapshot.files
        try:
            return tuple(file.name for file in self.path.iterdir())
        except OSError as error:
            raise StartupError(f"{self.path} cannot be read: {error.strerror}.") from None

    @cached_property
    def weight_files(self) -> list[str]:
        return choose_weight_files(self.name, self.path, self.files, self.settings.load_format)

    @cached_property
    def config_file(self) -> str:
        """Where both are present, the one that belongs with the chosen weights."""
        stored = stored_sets(self.files, self.settings.load_format)
        both = (
            ["params.json", "config.json"]
            if stored and stored[0].load_format == "mistral"
            else ["config.json", "params.json"]
        )
        wanted = {"auto": both, "hf": ["config.json"], "mistral": ["params.json"]}[self.settings.config_format]
        if not stored and (refusal := not_a_model(self.name, self.files)):
            raise refusal
        for file in wanted:
            if file in self.files:
                return file
        raise StartupError(f"{self.name} has no {' or '.join(wanted)}, so it is not a model that Baton can load.")

    @cached_property
    def config(self) -> dict[str, Any]:
        """The model's configuration, in Hugging Face's terms."""
        path = self.path / self.config_file
        config = read_json(path)
        if config is None:
            raise StartupError(f"{path} is missing, or is a link to a file that is. Download it again.")
        if self.config_file == "params.json":
            config = translate_params(config, str(path))
        return _overridden(config, self.settings.hf_overrides or {})

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return read_json(self.path / "generation_config.json") or {}

    @cached_property
    def end_token_ids(self) -> list[int]:
        """From the generation config, or else the config, or else the tokenizer."""
        for config in (self.generation_config, self.config, self.config.get("text_config") or {}):
            if (given := config.get("eos_token_id")) is not None:
                ids = given if isinstance(given, list) else [given]
                if not all(type(each) is int for each in ids):
                    raise StartupError(
                        f"{self.name}: eos_token_id must be a token id or a list of them, not {given!r}."
                    )
                return ids
        return _tokenizer_end_ids(self.tokenizer_path)

    @cached_property
    def fingerprint(self) -> str:
        """The same on every host that serves this model, and different for any other.

        A Hub model's commit stands for its weights, which only the engine's host has.
        """
        digest = blake2b(json.dumps([self.commit, self.config], sort_keys=True).encode(), digest_size=8)
        try:
            if self.commit is None or self.other_tokenizer:
                for pattern in VOCABULARY_FILES:
                    for path in sorted(self.tokenizer_path.glob(pattern)):
                        digest.update(path.read_bytes())
            if self.commit is None and stored_sets(self.files, self.settings.load_format):
                for file in self.weight_files:
                    for sample in weight_samples(self.path / file):
                        digest.update(sample)
        except OSError as error:
            raise StartupError(f"{error.filename} cannot be read: {error.strerror}.") from None
        return digest.hexdigest()


def open_model(settings: ModelSettings) -> ModelFolder:
    """Make sure that the model's small files are on disk. A cached commit needs no network."""
    if not settings.model:
        raise StartupError("No model was given. Pass a Hugging Face Hub name or a folder, or set BATON_MODEL.")
    path, snapshot = locate(settings.model, SMALL_FILES, settings.revision, settings.download_dir)
    tokenizer = None
    if settings.tokenizer and settings.tokenizer != settings.model:
        tokenizer, _ = locate(settings.tokenizer, TOKENIZER_FILES, None, settings.download_dir)
    return ModelFolder(settings.model, path, tokenizer, settings, snapshot)


def fetch_weights(folder: ModelFolder) -> list[Path]:
    """Download the weight files that will be loaded, and no others."""
    if folder.snapshot:
        folder.snapshot.fetch(folder.weight_files, progress=True)
    return [folder.path / file for file in folder.weight_files]


def locate(name: str, patterns: list[str], revision: str | None, cache: str | None) -> tuple[Path, Snapshot | None]:
    """The folder that a user means by `name`. From the Hub, the files that match a pattern are fetched."""
    if name.lower().endswith(".gguf"):
        raise gguf_refusal(name)
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            return path, None
        if path.exists():
            raise StartupError(f"{name} is a file. Give the folder that holds it, {path.absolute().parent}.")
    except (OSError, RuntimeError) as error:
        raise StartupError(f"{name} cannot be opened as a folder ({error}).") from None
    snapshot = open_snapshot(name, revision, cache, patterns)
    return snapshot.path, snapshot


def _overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A section such as `text_config` or `attn_config` keeps the keys that are not overridden."""
    merged = config | overrides
    for key, value in overrides.items():
        if key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict):
            merged[key] = _overridden(config[key], value)
    return merged


def _tokenizer_end_ids(path: Path) -> list[int]:
    token = (read_json(path / "tokenizer_config.json") or {}).get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    added = (read_json(path / "tokenizer.json") or {}).get("added_tokens", []) if text else []
    if ids := [entry["id"] for entry in added if entry["content"] == text]:
        return ids
    return [MISTRAL_END_TOKEN] if (path / "tekken.json").is_file() or any(path.glob("tokenizer.model*")) else []
