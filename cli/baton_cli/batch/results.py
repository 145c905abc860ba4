"""The output file, which is also the only record of progress: a request is done when its whole line is there.

Lines are only appended, or the file is replaced at one stroke, so a kill can at worst leave half a last line.
"""

import codecs
import fcntl
import logging
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import msgspec

from baton_cli.batch.requests import ID_PREFIX
from baton_shared.errors import StartupError

log = logging.getLogger(__name__)

LINE_START = b'{"id":"' + ID_PREFIX.encode()
# As each route says it. Within a text the quotes would be escaped.
REACHED_THE_LIMIT = re.compile(rb'"(finish_|stop_)?reason": ?"(length|max_tokens|max_output_tokens)"')


class Response(msgspec.Struct):
    status_code: int
    request_id: str | None
    body: Any


class LineError(msgspec.Struct):
    code: str
    message: str


class Model(msgspec.Struct, frozen=True):
    name: str
    fingerprint: str  # the same under any name and on any host

    def __str__(self) -> str:
        return f"{self.name} ({self.fingerprint})"


class Result(msgspec.Struct):
    id: str
    custom_id: Any
    response: Response | None
    error: LineError | None
    model: Model | None = None  # that the line was sent to


class Entry(NamedTuple):
    offset: int
    problem: str | None
    answered_by: Model | None
    is_cut: bool = False  # by the limit on its tokens


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}  # by id, in the file's order
        self._models: dict[Model | None, Model | None] = {}  # so that all of a model's entries share one object
        self._files = ExitStack()
        self._has_damaged_lines = False

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_file():
            raise StartupError(f"{self.path} is not a plain file, and the output must be one to resume from.")
        self._file = self._open_locked(self.path)
        self._read()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # Every line is flushed when it is written, so only a failed write fails again here.
            self._files.close()

    def add(self, result: Result) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(line := msgspec.json.encode(result) + b"\n")
        self._file.flush()
        self._index(result, line, offset)

    def keep(self, ids: Iterable[str]) -> None:
        """Leave only these lines, in this order. If that raises `StartupError`, the file is as it was."""
        kept = [id for id in ids if id in self.entries]
        if kept == list(self.entries) and not self._has_damaged_lines:
            return
        target = self.path.resolve()
        draft = target.with_name(f".{target.name}.new")
        try:
            file = self._open_locked(draft)
            shutil.copymode(target, draft)
            entries = self._copy_lines(kept, file)
            draft.replace(target)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            raise StartupError(
                f"{self.path} cannot be rewritten ({error.strerror}). That takes room for a copy beside it and,"
                " in a container, a mounted folder instead of a mounted file."
            ) from None
        self._file, self.entries, self._has_damaged_lines = file, entries, False

    def _copy_lines(self, ids: list[str], file: IO[bytes]) -> dict[str, Entry]:
        entries = {}
        file.truncate(file.seek(0))
        for id in ids:
            self._file.seek(self.entries[id].offset)
            entries[id] = self.entries[id]._replace(offset=file.tell())
            file.write(self._file.readline())
        file.flush()
        os.fsync(file.fileno())
        return entries

    def _open_locked(self, path: Path) -> IO[bytes]:
        """A replaced file stays locked too, in case another run has just opened it."""
        file = self._files.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"Another `baton batch` is writing {self.path}.") from None
        return file

    def _read(self) -> None:
        self._file.seek(0)
        has_bom = self._file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
        offset = self._file.seek(len(codecs.BOM_UTF8) if has_bom else 0)
        damaged, line = [], b"\n"
        for number, line in enumerate(self._file, 1):
            try:
                if line.strip():
                    self._index(msgspec.json.decode(line, type=Result), line, offset)
            except ValueError as error:
                if isinstance(error, msgspec.ValidationError) or not self._is_damaged_result(line):
                    raise StartupError(
                        f"Line {number} of {self.path} is not a batch's result in UTF-8."
                        " Choose another --output-file, or remove that line."
                    ) from None
                damaged.append(offset)
            offset += len(line)
        if damaged and damaged[-1] == offset - len(line):
            self._file.truncate(damaged.pop())
        elif not line.endswith(b"\n"):
            self._file.write(b"\n")
        if damaged:
            log.warning("%s has %d damaged lines, whose requests are sent again", self.path, len(damaged))
            self._has_damaged_lines = True

    def _index(self, result: Result, line: bytes, offset: int) -> None:
        if result.error:
            self.entries[result.id] = Entry(offset, result.error.message, None)
        else:
            model = self._models.setdefault(result.model, result.model)
            self.entries[result.id] = Entry(offset, None, model, is_cut=bool(REACHED_THE_LIMIT.search(line)))

    def _is_damaged_result(self, line: bytes) -> bool:
        """A kill cuts a line short. After a power cut, the parts that never reached the disk read as zeros."""
        if ID_PREFIX.encode() in line or LINE_START.startswith(line.rstrip(b"\0")):
            return True
        return line.startswith(b"\0" * 8) or (b"\0" in line and bool(self.entries))
