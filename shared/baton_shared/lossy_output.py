"""Standard output and error that never block or fail: a thread writes them, and what it cannot write is dropped."""

import atexit
import io
import logging
import os
import sys
import threading
from queue import SimpleQueue
from typing import Any

log = logging.getLogger(__name__)

MAX_QUEUED_WRITES = 4096
MAX_WRITE_BYTES = 32 << 10  # The rest of a longer one is dropped.
FLUSH_SECONDS = 1.0  # the longest that a stuck file holds up an exit

_files: list["LossyFile"] = []


class LossyFile(io.RawIOBase):
    def __init__(self, descriptor: int) -> None:
        self.dropped_lines = 0
        self._counting = threading.RLock()  # It is reentrant because a signal handler may log.
        self._descriptor = descriptor
        self._queue: SimpleQueue[bytes | threading.Event] = SimpleQueue()  # Signal handlers may use this kind too.
        threading.Thread(target=self._write_queued, name="output", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        text = bytes(data)
        if self._queue.qsize() >= MAX_QUEUED_WRITES:
            self._drop(text)
        else:
            self._queue.put(text if len(text) <= MAX_WRITE_BYTES else text[:MAX_WRITE_BYTES] + b"...\n")
        return len(text)

    def wait_until_written(self) -> None:
        self._queue.put(written := threading.Event())
        written.wait(FLUSH_SECONDS)

    def _drop(self, text: bytes) -> None:
        count = text.count(b"\n")
        with self._counting:
            self.dropped_lines += count

    def _write_queued(self) -> None:
        reported, is_writable = 0, True
        while True:
            item = self._queue.get()
            if isinstance(item, bytes):
                is_writable = self._write_all(item)
            if is_writable and self._queue.empty() and (count := self.dropped_lines - reported):
                reported += count
                log.warning("Dropped %d lines of output, which could not be written in time", count)
            if isinstance(item, threading.Event):
                item.set()

    def _write_all(self, text: bytes) -> bool:
        try:
            while text:
                text = text[os.write(self._descriptor, text) :]
        except OSError:
            self._drop(text)
        return not text


def protect(*streams: str) -> None:
    """Replace `sys.stdout` or `sys.stderr`, by name. That covers logs, tracebacks and whatever libraries print."""
    for name in streams:
        if (stream := getattr(sys, name)) is not None:
            _files.append(file := LossyFile(stream.fileno()))
            setattr(sys, name, io.TextIOWrapper(file, stream.encoding, "backslashreplace", line_buffering=True))
    atexit.register(flush)


def flush() -> None:
    """Call this before `os._exit`."""
    for file in _files:
        file.wait_until_written()


def dropped_lines() -> int:
    return sum(file.dropped_lines for file in _files)
