"""Finds a model's files, on disk or on the Hub, and reads the small ones."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from baton_shared.errors import StartupError
from baton_shared.messages.preprocess import ChatTemplates
from baton_shared.model.end_tokens import collect_end_tokens, stated_end_tokens
from baton_shared.model.fingerprint import TIKTOKEN_FILE, VOCABULARY_FILES, compute_fingerprint
from baton_shared.model.gguf.architectures import translate_gguf
from baton_shared.model.gguf.checkpoint import GgufCheckpoint, Mmproj
from baton_shared.model.gguf.header import is_gguf
from baton_shared.model.gguf.names import choose_gguf, choose_mmproj, gguf_models, split_tag
from baton_shared.model.gguf.towers import misfit
from baton_shared.model.hub import NAME, Snapshot, open_snapshot, snapshot_commit
from baton_shared.model.params import complete_params, translate_params
from baton_shared.model.pooling import PoolingConfig
from baton_shared.model.pooling_choice import read_pooling
from baton_shared.model.pooling_files import POOLING_FILES, STEP_WEIGHT_FILES
from baton_shared.model.templates import TEMPLATE_FILES, find_templates
from baton_shared.model.text import read_json
from baton_shared.model.weight_files import choose_weight_files, not_a_model, stored_sets
from baton_shared.settings.model import ModelSettings

TOKENIZER_FILES = [
    *VOCABULARY_FILES,
    TIKTOKEN_FILE,
    "vocab.txt",
    "config.json",
    "params.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *TEMPLATE_FILES,
]
# Where each method kept its settings before config.json had a section for them.
QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
SMALL_FILES = [
    *TOKENIZER_FILES,
    *QUANTIZATION_FILES,
    *POOLING_FILES,
    "generation_config.json",
    "*processor_config.json",
    "*.index.json",
]


@dataclass(frozen=True)
class ModelFolder:
    name: str  # as the user gave it
    path: Path
    other_tokenizer: Path | None = None
    settings: ModelSettings = field(default_factory=ModelSettings)
    snapshot: Snapshot | None = None  # if its files may still have to be downloaded
    gguf: GgufCheckpoint | None = None  # It then stands for the whole model, whatever else the folder holds.

    @property
    def location(self) -> Path:
        """What names this very model on this host."""
        return self.gguf.path if self.gguf else self.path

    @property
    def commit(self) -> str | None:
        return snapshot_commit(self.path)

    @property
    def tokenizer_path(self) -> Path:
        """The folder that holds the tokenizer and the chat template."""
        return self.other_tokenizer or self.path

    @property
    def tokenizer_gguf(self) -> GgufCheckpoint | None:
        """The GGUF file that holds the tokenizer and the chat template, in place of that folder."""
        return None if self.other_tokenizer else self.gguf

    def chat_templates(self) -> ChatTemplates | None:
        """None for a base model."""
        return self.tokenizer_gguf.chat_templates() if self.tokenizer_gguf else find_templates(self.tokenizer_path)

    @cached_property
    def files(self) -> tuple[str, ...]:
        """The names of the model's files. A Hub model's weights are among them before they are downloaded."""
        if self.snapshot:
            return self.snapshot.files
        try:
            return tuple(file.name for file in self.path.iterdir())
        except OSError as error:
            raise StartupError(f"{self.path} cannot be read: {error.strerror}.") from None

    @property
    def has_random_weights(self) -> bool:
        return self.settings.load_format == "dummy"

    @cached_property
    def weight_files(self) -> list[str]:
        if self.has_random_weights:
            return []
        if self.gguf:
            return self.gguf.files
        return choose_weight_files(self.name, self.path, self.files, self.settings.load_format)

    @cached_property
    def config_file(self) -> str:
        """Where both are present, the one that belongs with the chosen weights."""
        if self.gguf:
            return self.gguf.files[0]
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
        stated = self._read_config_file()
        if self.config_file == "params.json":
            stated = complete_params(stated, self.path / "params.json")
        return self._translate(stated)

    @cached_property
    def pooling(self) -> PoolingConfig | None:
        """How the model embeds or classifies. None if it generates."""
        return read_pooling(self.name, None if self.gguf else self.path, self.config, self.settings)

    @cached_property
    def step_weight_files(self) -> dict[str, str]:
        """The weights of the steps that follow pooling, by each step's folder."""
        found = {}
        for step in self.pooling.steps if self.pooling and not self.gguf else ():
            files = [f"{step.folder}/{name}" for name in STEP_WEIGHT_FILES]
            if not (present := [file for file in files if file in self.files or (self.path / file).is_file()]):
                raise StartupError(f"{self.name} lacks {files[0]}. Copy or download the whole model.")
            found[step.folder] = present[0]
        return found

    @property
    def tower_kinds(self) -> set[str]:
        """The kinds of media that the config describes a tower for, whether or not Baton runs it."""
        sections = {"image": "vision_config", "audio": "audio_config"}
        return {kind for kind, section in sections.items() if self.config.get(section) is not None}

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        if self.gguf:
            return self.gguf.generation_config()
        return read_json(self.path / "generation_config.json") or {}

    @cached_property
    def end_token_ids(self) -> list[int]:
        """The tokens that end an answer."""
        trusted = [
            *stated_end_tokens(self.generation_config, self.name),
            *stated_end_tokens(self.settings.hf_overrides or {}, "--hf-overrides"),
        ]
        if self.gguf:
            trusted += self.gguf.end_token_ids()
        if self.tokenizer_gguf:
            return list(dict.fromkeys(trusted))
        return collect_end_tokens(trusted, stated_end_tokens(self.config, self.name), self.tokenizer_path)

    @cached_property
    def fingerprint(self) -> str:
        """The same on every host that serves this model, and different for any other.

        A Hub model's commit stands for its weights, which only the engine's host has.
        """
        if self.has_random_weights:
            return self._fingerprint({"random weights": self.config})
        if self.commit is None:
            return self._content_fingerprint()
        config = self._translate(self._read_config_file())
        if self.gguf:  # A commit holds many quantizations.
            config |= {"gguf file": self.gguf.files[0]}
        if self.gguf and self.gguf.mmproj:
            config |= {"mmproj file": self.gguf.mmproj.path.name}
        return compute_fingerprint(config, commit=self.commit, tokenizer=self.other_tokenizer)

    @cached_property
    def fingerprint_aliases(self) -> list[str]:
        """A Hub model whose weights are here also answers to the fingerprint of a plain folder with the same files."""
        if self.commit and not self.has_random_weights and all(path.is_file() for path in self._weight_paths()):
            return [self._content_fingerprint()]
        return []

    @cached_property
    def config_fingerprint(self) -> str:
        """Of the config and the vocabulary, which every service must agree on. Only an engine needs the weights."""
        return self._fingerprint(self.config | ({"pooling": repr(self.pooling)} if self.pooling else {}))

    def _content_fingerprint(self) -> str:
        config = self._translate(self._read_config_file())
        return self._fingerprint(config, self._weight_paths())

    def _fingerprint(self, config: dict[str, Any], weights: Sequence[Path] = ()) -> str:
        if self.tokenizer_gguf:
            return compute_fingerprint(
                config | {"vocabulary": self.tokenizer_gguf.vocabulary_digest()}, weights=weights
            )
        return compute_fingerprint(config, tokenizer=self.tokenizer_path, weights=weights)

    def _weight_paths(self) -> list[Path]:
        has_weights = self.gguf or stored_sets(self.files, self.settings.load_format)
        files = [*self.weight_files, *self.step_weight_files.values()] if has_weights else []
        return [self.path / file for file in files]

    def _read_config_file(self) -> dict[str, Any]:
        if self.gguf:
            return translate_gguf(self.gguf)
        path = self.path / self.config_file
        if (stated := read_json(path)) is None:
            raise StartupError(f"{path} is missing, or is a link to a file that is. Download it again.")
        return stated

    def _translate(self, stated: dict[str, Any]) -> dict[str, Any]:
        if self.config_file == "params.json":
            stated = translate_params(stated, str(self.path / "params.json"))
        return _overridden(stated, self.settings.hf_overrides or {})


def open_model(settings: ModelSettings) -> ModelFolder:
    """Make sure that the model's small files are on disk. A cached commit needs no network."""
    if not settings.model:
        raise StartupError("No model was given. Pass a Hugging Face Hub name or a folder, or set BATON_MODEL.")
    source = settings.model_folder or settings.model
    path, snapshot, gguf = _locate_model(source, settings)
    if gguf:
        _add_mmproj(gguf, path, snapshot, settings)
    elif settings.mmproj:
        raise StartupError(f"{source} is not in GGUF format, so --mmproj does not apply. Leave it out.")
    name, revision, tokenizer = settings.tokenizer or settings.model, settings.tokenizer_revision, None
    if name != settings.model or (revision and revision != (settings.revision or "main")):
        tokenizer, _ = locate(name, TOKENIZER_FILES, revision, settings.download_dir)
    return ModelFolder(settings.model, path, tokenizer, settings, snapshot, gguf)


def open_draft_model(settings: ModelSettings) -> ModelFolder | None:
    """The model that --speculative-model names. It drafts from text alone."""
    if not (name := settings.speculative_model):
        return None
    return open_model(
        ModelSettings(name, settings.speculative_revision, settings.download_dir, language_model_only=True)
    )


def _locate_model(source: str, settings: ModelSettings) -> tuple[Path, Snapshot | None, GgufCheckpoint | None]:
    """A GGUF file is taken if it is named, by its path or by a tag, or if the folder has no other weights."""
    given, snapshot = Path(os.path.expanduser(source)).absolute(), None  # noqa: PTH111 (Path raises for ~nobody)
    if os.path.isfile(given) and is_gguf(given):  # noqa: PTH113 (Path raises for a name that is too long)
        path = next(filter(snapshot_commit, given.parents), given.parent)
        file = given.relative_to(path).as_posix()
    else:
        name, tag = (source, None) if os.path.lexists(given) else split_tag(source)
        may_be_on_the_hub = NAME.fullmatch(name) and "/" in name and not os.path.isdir(given.parent)  # noqa: PTH112
        if name.lower().endswith(".gguf") and not may_be_on_the_hub and not given.is_dir():
            raise StartupError(f"{source} is not a file (looked for {given}).")
        path, snapshot = locate(name, SMALL_FILES, settings.revision, settings.download_dir)
        folder = ModelFolder(name, path, snapshot=snapshot)
        if not tag and settings.load_format != "gguf" and stored_sets(folder.files):
            return path, snapshot, None
        files = [*folder.files, *(each.relative_to(path).as_posix() for each in path.glob("*/*.gguf"))]
        if not tag and settings.load_format != "gguf" and not gguf_models(files):
            return path, snapshot, None
        file = choose_gguf(name, files, tag)
    for flag, value in (("--load-format", settings.load_format), ("--config-format", settings.config_format)):
        if value not in ("auto", "gguf", "dummy"):
            raise StartupError(f"{source} is in GGUF format, so {flag} {value} does not apply. Leave it out.")
    return path, snapshot, GgufCheckpoint(path, file, snapshot)


def _add_mmproj(gguf: GgufCheckpoint, path: Path, snapshot: Snapshot | None, settings: ModelSettings) -> None:
    """A tower that --mmproj names must fit the model. One that only lies beside it is taken if it does."""
    pools = gguf.keys.get(f"{gguf.architecture}.pooling_type") or settings.convert in ("embed", "classify")
    if settings.language_model_only or pools or settings.runner == "pooling":
        return
    if not (file := settings.mmproj):
        beside = {each.relative_to(path).as_posix() for folder in (path, gguf.path.parent) for each in folder.glob("*")}
        file = choose_mmproj(gguf.files[0], snapshot.files if snapshot else beside)
    elif os.path.isfile(file):  # noqa: PTH113 (Path raises for a name that is too long)
        file = str(Path(file).absolute())
    elif not os.path.isfile(path / file) and file not in (snapshot.files if snapshot else ()):  # noqa: PTH113
        raise StartupError(f"--mmproj {file} is neither a file nor the name of one beside {gguf.path.name}.")
    if file is None:
        return
    try:
        mmproj = Mmproj(path, file, snapshot)
    except StartupError as error:
        if settings.mmproj or (path / file).is_file() or not gguf.path.is_file():
            raise
        gguf.mmproj_misfit = f"{file} is not in the cache ({error})"  # A cached model starts with no network.
        return
    gguf.mmproj_misfit = misfit(gguf, mmproj)
    if not gguf.mmproj_misfit:
        gguf.add_mmproj(mmproj)
    elif settings.mmproj:
        raise StartupError(f"--mmproj does not fit {gguf.path.name}: {gguf.mmproj_misfit}.")


def fetch_weights(folder: ModelFolder) -> list[Path]:
    """Download the weight files that will be loaded, and no others."""
    if folder.snapshot and folder.weight_files:
        on_hub = [file for file in folder.weight_files if not Path(file).is_absolute()]  # --mmproj may be elsewhere.
        folder.snapshot.fetch_weights([*on_hub, *folder.step_weight_files.values()])
    return [folder.path / file for file in folder.weight_files]


def locate(name: str, patterns: list[str], revision: str | None, cache: str | None) -> tuple[Path, Snapshot | None]:
    """The folder that a user means by `name`. From the Hub, the files that match a pattern are fetched."""
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            return path, None
        if path.is_file() and is_gguf(path):
            raise StartupError(f"{name} is a GGUF file, which can be a model but not an adapter or a tokenizer.")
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
