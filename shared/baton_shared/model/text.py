"""Opens users' text files: a model's configs and templates, a --config file, a key file or a batch."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec

from baton_shared.errors import StartupError

Value = TypeVar("Value")

MAX_TEXT_BYTES = 256 << 20  # the largest tokenizers are an eighth of this
LFS_POINTER = b"version https://git-lfs"


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[IO[str]]:
    """Reads what `json.loads` reads: UTF-8, UTF-16 or UTF-32, with or without a BOM. Every line ends in \\n."""
    try:
        with path.open("rb") as file, io.TextIOWrapper(file, json.detect_encoding(file.peek()), errors) as text:
            yield text
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not {error.encoding.upper()} text ({error.reason}). Save it as UTF-8.") from None
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None


def read_text(path: Path) -> str | None:
    """The content of one of a model's small files, or None if there is no such file."""
    if not path.is_file():
        return None
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise StartupError(f"{path} is over {MAX_TEXT_BYTES >> 20} MB, too large for a configuration or a tokenizer.")
    read_start(path, len(LFS_POINTER))
    with open_text(path) as file:
        return file.read()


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
    """The first `count` bytes of a file. A Git LFS pointer in the file's place is refused."""
    try:
        with path.open("rb") as file:
            data = file.read(min(count, path.stat().st_size))
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    if data.startswith(LFS_POINTER):
        raise StartupError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    return data


def convert_keys(content: dict[str, Any], kind: type[Value], source: str) -> Value:
    """A JSON object as a `kind`. The error for a wrong key names the `source`."""
    try:
        return msgspec.convert(content, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise StartupError(f"{source} has a wrong key: {str(error).replace('`$.', '`')}.") from None
