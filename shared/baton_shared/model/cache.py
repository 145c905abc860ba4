"""Finds the models whose files are in the local Hub cache."""

import re
from dataclasses import dataclass
from pathlib import Path

from baton_shared.errors import StartupError
from baton_shared.model.gguf.names import choose_gguf, gguf_models, parts_of
from baton_shared.model.weight_files import stored_sets

QUANTIZATION = re.compile(r"(?<![a-z0-9])(?:[it]?q\d\w*|b?f16|f32|mxfp4\w*)(?![a-z0-9_])", re.IGNORECASE)


@dataclass(frozen=True)
class CachedModel:
    name: str  # as `baton serve` takes it
    location: Path  # a folder, or a GGUF file
    num_bytes: int
    has_weights: bool


def cached_models(cache_dir: str | None) -> list[CachedModel]:
    """By name. Each repository's main branch counts, or else its newest commit, and each GGUF model in it."""
    from huggingface_hub import errors, scan_cache_dir

    try:
        repositories = scan_cache_dir(cache_dir).repos
    except errors.CacheNotFound:
        return []
    except (OSError, ValueError) as error:
        raise StartupError(f"The Hub cache cannot be read ({error}). Check --download-dir and HF_HOME.") from None
    found = []
    for repository in repositories:
        if repository.repo_type == "model" and repository.revisions:
            revision = max(repository.revisions, key=lambda each: ("main" in each.refs, each.last_modified))
            folder = revision.snapshot_path
            sizes = {file.file_path.relative_to(folder).as_posix(): file.size_on_disk for file in revision.files}
            found += _models_in(repository.repo_id, folder, sizes)
    return sorted(found, key=lambda model: model.name.lower())


def _models_in(name: str, folder: Path, sizes: dict[str, int]) -> list[CachedModel]:
    found = [
        CachedModel(_gguf_name(name, file, list(sizes)), folder / file, _total(sizes, parts_of(file)), True)
        for file in gguf_models(sizes)
    ]
    if (has_weights := bool(stored_sets(sizes))) or not found:
        others = [file for file in sizes if not file.lower().endswith(".gguf")]
        found.append(CachedModel(name, folder, _total(sizes, others), has_weights))
    return found


def _total(sizes: dict[str, int], files: list[str]) -> int:
    return sum(sizes.get(file, 0) for file in files)


def _gguf_name(repository: str, file: str, files: list[str]) -> str:
    """With the tag that chooses this file, or with the file's own name if no tag does."""
    tags = QUANTIZATION.findall(file)
    if tags and choose_gguf(repository, files, tags[-1]) == file:
        return f"{repository}:{tags[-1].upper()}"
    return f"{repository}/{file}"
