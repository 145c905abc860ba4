"""Reads a model's small files as people save them: with or without a BOM, in UTF-8 or UTF-16, with any line ends."""

import json
from pathlib import Path
from typing import Any

from baton_shared.errors import StartupError

MAX_TEXT_BYTES = 256 << 20  # the largest tokenizers are an eighth of this
LFS_POINTER = b"version https://git-lfs"


def read_text(path: Path) -> str | None:
    """A text file's content with \\n for line ends, or None if there is no such file."""
    if not path.is_file():
        return None
    data = read_start(path, MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise StartupError(f"{path} is over {MAX_TEXT_BYTES >> 20} MB, too large for a configuration or a tokenizer.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not Unicode text (see byte {error.start}). Save it as UTF-8.") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any] | None:
    """A JSON file's object, or None if there is no such file."""
    text = read_text(path)
    if text is None:
        return None
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON ({error}). Mend it, or download it again.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object, in braces.")
    return content


def read_start(path: Path, count: int) -> bytes:
    """Up to `count` bytes of a file that is readable and is the real thing."""
    try:
        with path.open("rb") as file:
            data = file.read(min(count, path.stat().st_size))
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    if data.startswith(LFS_POINTER):
        raise StartupError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    return data
