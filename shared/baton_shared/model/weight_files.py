"""Chooses which of a folder's weight files to load, from their names."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from baton_shared.errors import StartupError
from baton_shared.model.text import read_json

SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\..*)")


@dataclass(frozen=True)
class FileSet:
    """One way in which weights are stored."""

    load_format: str
    single: str
    others: str  # a pattern, for when there is neither the single file nor an index

    @property
    def index(self) -> str:
        return f"{self.single}.index.json"

    def among(self, files: Collection[str]) -> list[str]:
        return [self.single] if self.single in files else sorted(f for f in files if re.fullmatch(self.others, f))


# Best first.
FILE_SETS = [
    FileSet("safetensors", "model.safetensors", r"model-\d+-of-\d+\.safetensors"),
    FileSet("mistral", "consolidated.safetensors", r"consolidated[^/]*\.safetensors"),
    FileSet("safetensors", "model.safetensors", r"(?!\.|consolidated|adapter_|lora\.|model-\d+-of)[^/]*\.safetensors"),
    FileSet("pt", "pytorch_model.bin", r"pytorch_model[^/]*\.bin"),
    FileSet("mistral", "consolidated.pth", r"consolidated[^/]*\.pth"),
]


def stored_sets(files: Collection[str], load_format: str = "auto") -> list[FileSet]:
    """An index without any of its shards does not count: people delete the layout that they do not use."""
    return [each for each in FILE_SETS if load_format in ("auto", each.load_format) and each.among(files)]


def choose_weight_files(name: str, path: Path, files: Collection[str], load_format: str) -> list[str]:
    found = stored_sets(files, load_format)
    if not found:
        raise _no_weights(name, files, load_format)
    chosen = found[0].among(files)
    if found[0].single not in files and (index := read_json(path / found[0].index)):
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
            raise StartupError(f"{path / found[0].index} has no weight_map from tensors to files. Download it again.")
        chosen = sorted(set(weight_map.values()))
    elif shard := SHARD.fullmatch(chosen[0]):
        first = 0 if int(shard[2]) == 0 else 1  # A few tools count from 0.
        chosen = sorted({*chosen, *(f"{shard[1]}{first + n:05}{shard[3]}" for n in range(int(shard[4])))})
    if missing := [file for file in chosen if file not in files]:
        raise StartupError(
            f"{name} lacks {missing[0]} ({len(missing)} of its {len(chosen)} weight files are missing). "
            "A download or copy was probably interrupted; fetch the rest."
        )
    return chosen


def not_a_model(name: str, files: Collection[str]) -> StartupError | None:
    """For a folder with no weights to load, what it holds instead."""
    if "adapter_config.json" in files or "lora.safetensors" in files:
        return StartupError(f"{name} is a LoRA adapter. Serve its base model, with --lora-modules NAME={name}.")
    return None


def _no_weights(name: str, files: Collection[str], load_format: str) -> StartupError:
    if others := stored_sets(files):
        return StartupError(
            f"{name} has no weights for --load-format {load_format}. Leave that out, or pass {others[0].load_format}."
        )
    return not_a_model(name, files) or StartupError(
        f"{name} has no weights that Baton can load: *.safetensors, *.gguf, pytorch_model*.bin or consolidated*.pth. "
        "Give the folder that holds them, or finish the download."
    )
