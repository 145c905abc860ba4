"""The temporary folder of a server's sockets, which only its user can enter."""

import asyncio
import fcntl
import itertools
import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from baton_shared.errors import StartupError

log = logging.getLogger(__name__)

MAX_SOCKET_PATH = 100  # bytes; the kernel's limit is 104 on macOS and 108 on Linux
LONGEST_SOCKET_NAME = "/baton-12345678/1234567/preprocess-63"
CHECK_SECONDS = 0.25


class PrivateFolder:
    """Each group of processes gets a folder within it."""

    def __init__(self) -> None:
        self.path = make_socket_folder()
        self._numbers = itertools.count()
        self._inner: set[Path] = set()
        self._lock = os.open(self.path, os.O_RDONLY)
        with suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_SH)  # systemd-tmpfiles leaves a locked folder alone.

    def add(self) -> Path:
        self._inner.add(inner := self.path / str(next(self._numbers)))
        self._restore()
        return inner

    def remove(self, inner: Path) -> None:
        self._inner.discard(inner)
        shutil.rmtree(inner, ignore_errors=True)

    async def keep(self) -> NoReturn:
        """Put back the folders that a cleaner of temporary files removes. Each process puts back its own socket."""
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            self._restore()

    def close(self) -> None:
        os.close(self._lock)
        shutil.rmtree(self.path, ignore_errors=True)

    def _restore(self) -> None:
        with suppress(OSError):  # A process that finds no folder says so itself.
            if not os.path.lexists(self.path):
                self.path.mkdir(0o700)
                log.warning("Something removed %s, which holds the services' sockets; it is back", self.path)
            if self.path.lstat().st_uid != os.geteuid():
                raise StartupError(f"Another user has taken the place of {self.path}, which held the sockets.")
            for inner in self._inner:
                inner.mkdir(0o700, exist_ok=True)


def make_socket_folder() -> Path:
    for parent in (os.environ.get("TMPDIR"), os.environ.get("XDG_RUNTIME_DIR"), "/tmp", "/dev/shm", "/var/tmp"):
        if parent and len(os.fsencode(Path(parent).absolute())) + len(LONGEST_SOCKET_NAME) <= MAX_SOCKET_PATH:
            try:
                return Path(tempfile.mkdtemp(prefix="baton-", dir=parent)).absolute()
            except OSError:
                continue
    raise StartupError("There is no place for the services' sockets. Set TMPDIR to a short path that can be written.")
