"""The output file, which is also the only record of progress: a request is done when its whole line is there.

Lines are only appended, or the file is replaced at one stroke, so a kill can at worst leave half a last line.
"""

import fcntl
import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import msgspec

from baton_cli.batch.requests import ID_PREFIX
from baton_shared.errors import StartupError

LINE_START = b'{"id":"' + ID_PREFIX.encode()


class Response(msgspec.Struct):
    status_code: int
    request_id: str | None
    body: Any


class LineError(msgspec.Struct):
    code: str
    message: str


class Model(msgspec.Struct):
    name: str
    fingerprint: str  # the same under any name and on any host


class Result(msgspec.Struct):
    id: str
    custom_id: Any
    response: Response | None
    error: LineError | None
    model: Model | None = None  # that the line was sent to


class Entry(NamedTuple):
    offset: int
    problem: str | None


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}  # by id, in the file's order
        self.answered_by: Model | None = None  # in earlier runs
        self._files = ExitStack()

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_file():
            raise StartupError(f"{self.path} is not a plain file, and the output must be one to resume from.")
        self._file = self._open_locked(self.path)
        self._read()
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def add(self, result: Result) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()
        self.entries[result.id] = Entry(offset, result.error.message if result.error else None)

    def keep(self, ids: Iterable[str]) -> None:
        """Leave only these lines, in this order."""
        kept = [id for id in ids if id in self.entries]
        if kept == list(self.entries):
            return
        target = self.path.resolve()
        draft = target.with_name(f".{target.name}.new")
        file, entries = self._open_locked(draft), {}
        shutil.copymode(target, draft)
        file.truncate(file.seek(0))
        for id in kept:
            self._file.seek(self.entries[id].offset)
            entries[id] = Entry(file.tell(), self.entries[id].problem)
            file.write(self._file.readline())
        file.flush()
        os.fsync(file.fileno())
        draft.replace(target)
        self._file, self.entries = file, entries

    def _open_locked(self, path: Path) -> IO[bytes]:
        """A replaced file stays locked too, in case another run has just opened it."""
        file = self._files.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"Another `baton batch` is writing {self.path}.") from None
        return file

    def _read(self) -> None:
        offset = self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            # After a power cut, the part that never reached the disk may read as zeros.
            if not line.endswith(b"\n") and LINE_START.startswith(line.rstrip(b"\0")[: len(LINE_START)]):
                self._file.truncate(offset)
            elif line.strip():
                try:
                    result = msgspec.json.decode(line, type=Result)
                except ValueError:
                    advice = "Choose another --output-file, or remove that one"
                    raise StartupError(f"Line {number} of {self.path} is not a batch's result. {advice}.") from None
                self.entries[result.id] = Entry(offset, result.error.message if result.error else None)
                if not result.error:
                    self.answered_by = result.model
            offset += len(line)
