"""Makes a model folder of a trainer's weights and the served model's other files."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton_shared.errors import StartupError
from baton_shared.model.folder import ModelFolder, open_model
from baton_shared.model.text import read_json

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".gguf", ".index.json")
# Trainers change these when they save a config, and none changes the logits.
BOOKKEEPING_KEYS = {
    *("transformers_version", "_name_or_path", "architectures", "dtype", "torch_dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "attention_dropout", "output_router_logits"),
}


def with_weights(base: ModelFolder, folder: str) -> ModelFolder:
    """The model as an engine opens it under an order for this folder."""
    return open_model(replace(base.settings, model_folder=folder)) if folder else base


def stage_weights(base: ModelFolder, source: Path, target: Path) -> ModelFolder:
    """The weights are copied, since a trainer soon overwrites or deletes its folder. Raises `StartupError`."""
    if base.gguf or base.has_random_weights:
        raise StartupError("A model that was loaded from GGUF, or with random weights, cannot be given new ones.")
    given = ModelFolder(str(source), source, settings=base.settings)
    files = [*given.weight_files, *(name for name in given.files if name.endswith(".index.json"))]
    stated = read_json(source / base.config_file) or {}
    if key := _first_difference(read_json(base.path / base.config_file) or {}, stated):
        raise StartupError(
            f"Its {base.config_file} has another {key} than the served model's. Only weights can change."
        )
    try:
        target.mkdir()
        for file in base.path.iterdir():
            if not file.name.endswith(WEIGHT_SUFFIXES):
                (target / file.name).symlink_to(file.absolute())
        for name in files:
            shutil.copyfile(source / name, target / name)
    except OSError as error:
        raise StartupError(f"It could not be copied to {target.parent}, which is under TMPDIR: {error}.") from None
    staged = with_weights(base, str(target))
    # Reading the fingerprint here also keeps that work off the event loop.
    if not staged.fingerprint or staged.config_fingerprint != base.config_fingerprint:
        raise StartupError("Its weights are not stored in the same layout as the served model's.")
    return staged


def _first_difference(served: dict[str, Any], given: dict[str, Any]) -> str | None:
    """Among the keys that both have, since transformers adds its defaults to a config that it saves."""
    for key in sorted(served.keys() & given.keys() - BOOKKEEPING_KEYS):
        if isinstance(served[key], dict) and isinstance(given[key], dict):
            if inner := _first_difference(served[key], given[key]):
                return f"{key}.{inner}"
        elif served[key] != given[key] and None not in (served[key], given[key]):
            return key
    return None
