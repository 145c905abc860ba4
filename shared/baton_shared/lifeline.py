"""A supervised service's socket to its supervisor. When it closes, however the supervisor went, the service ends."""

import os
import shutil
import socket
import threading
from contextlib import suppress

DESCRIPTOR = "BATON_LIFELINE"
FOLDER = "BATON_LIFELINE_FOLDER"  # the private folder of the links' socket files
READY = b"\0"

_line: socket.socket | None = None


def hold() -> None:
    """Start watching the socket, if a supervisor has passed one."""
    global _line
    if descriptor := os.environ.pop(DESCRIPTOR, None):
        _line = socket.socket(fileno=int(descriptor))
        _line.set_inheritable(False)
        threading.Thread(
            target=_exit_when_closed, args=(_line, os.environ.pop(FOLDER)), name="lifeline", daemon=True
        ).start()


def _exit_when_closed(line: socket.socket, folder: str) -> None:
    with suppress(OSError):
        line.recv(1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def tell_ready() -> None:
    """From here on, a death is a reason to restart the service and not a failed start."""
    _tell(READY)


def tell_refusal(reason: str) -> bool:
    """Hand over why the service cannot start, so that several that fail alike are reported once."""
    _tell(reason.encode(errors="replace")[:4000])
    return _line is not None


def _tell(message: bytes) -> None:
    if _line is not None:
        with suppress(OSError):
            _line.sendall(message)
