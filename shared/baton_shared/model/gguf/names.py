"""Chooses among GGUF files by their names, as llama.cpp does."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from baton_shared.errors import StartupError

PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
# A tower, a draft head, a quantizer's statistics, and what macOS leaves beside a copy.
NOT_A_MODEL = re.compile(r"mmproj|^(mtp-|imatrix|\.)|\.imatrix\.gguf$", re.IGNORECASE)
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
SHOWN = 40


def split_tag(name: str) -> tuple[str, str | None]:
    """owner/repo:TAG and owner/repo/FILE.gguf each name a repository, and a file in it."""
    parts = re.fullmatch(r"(.+):([^:/]+)", name) or re.fullmatch(r"(?i)(\w[^/]*/[^/]+)/(.+\.gguf)", name)
    return (parts[1], parts[2]) if parts else (name, None)


def gguf_models(files: Collection[str]) -> list[str]:
    """The first file of each model, the shortest name first."""
    named = [file for file in files if file.lower().endswith(".gguf")]
    firsts = {parts_of(file)[0] for file in named if not NOT_A_MODEL.search(PurePosixPath(file).name)}
    return sorted(firsts, key=lambda file: (len(file), file))


def parts_of(file: str) -> list[str]:
    """All the files of the model that this one belongs to."""
    if (part := PART.fullmatch(file)) is None or int(part[2]) == 0:
        return [file]
    return [f"{part[1]}-{number:05}-of-{part[2]}{part[3]}" for number in range(1, int(part[2]) + 1)]


def choose_gguf(name: str, files: Collection[str], tag: str | None) -> str:
    """The first file of the model that has `tag` as a whole word of its name, so that F16 does not choose BF16."""
    models = gguf_models(files)
    if not models:
        raise StartupError(f"{name} has no GGUF file that is a model.")
    for wanted in [parts_of(tag)[0]] if tag else DEFAULT_TAGS:
        word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9_])", re.IGNORECASE)
        if found := next(filter(word.search, models), None):
            return found
    if tag:
        raise StartupError(f"{name} has no GGUF file for {tag}. It has {', '.join(sorted(models)[:SHOWN])}.")
    return models[0]
