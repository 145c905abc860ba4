"""Chooses among GGUF files by their names, as llama.cpp does."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from baton_shared.errors import StartupError

PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
# A tower, a draft head, a quantizer's statistics, and what macOS leaves beside a copy.
NOT_A_MODEL = re.compile(r"mmproj|^(mtp-|imatrix|\.)|\.imatrix\.gguf$", re.IGNORECASE)
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
MMPROJ = re.compile(r"(?!\.).*mmproj.*\.gguf", re.IGNORECASE)
MMPROJ_TAGS = ("f16", "bf16", "f32")  # in the order of preference, before any quantized one
# The words of a file's name that do not say which model it belongs to.
GENERIC_WORD = re.compile(r"mmproj|model|gguf|ud|i1|(b?f|fp)(16|32)|[it]?q\d\w*|(mx|nv)fp4\w*|\d{5}|of")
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


def choose_mmproj(model: str, files: Collection[str]) -> str | None:
    """The tower that goes with a model's file. A folder may hold several models, so its name must not be another's."""
    own = _model_words(model)
    towers = [file for file in files if MMPROJ.fullmatch(PurePosixPath(file).name)]
    fitting = [file for file in towers if not own or _model_words(file) <= own]

    def preference(file: str) -> tuple[int, int, str]:
        rank = next((index for index, tag in enumerate(MMPROJ_TAGS) if tag in _words(file)), len(MMPROJ_TAGS))
        return -len(_model_words(file)), rank, file

    return min(fitting, key=preference, default=None)


def _words(file: str) -> list[str]:
    name = re.sub(r"_(?=mmproj|b?f16|f32|i?q\d)|(?<=mmproj)_", "-", PurePosixPath(file).name.lower())
    return re.findall(r"\w+", name)


def _model_words(file: str) -> set[str]:
    return {word for word in _words(file) if not GENERIC_WORD.fullmatch(word)}
