"""The socket on which clients connect, and how a supervisor hands it from one API process to the next."""

import errno
import signal
import socket
from pathlib import Path
from typing import Literal, TypeAlias

from baton_shared.errors import StartupError
from baton_shared.hosts import socket_family
from baton_shared.settings.api import ApiSettings

BACKLOG = 4096  # connections that wait to be accepted; the kernel may allow fewer

DESCRIPTOR = "BATON_LISTENER"  # the variable that names the supervisor's socket
STANDBY = "BATON_STANDBY"
# With "wait", an API is ready only once its workers are, and accepts from `ACCEPT_SIGNAL` on. With "check", it only
# reads its settings and files.
Standby: TypeAlias = Literal["", "wait", "check"]
ACCEPT_SIGNAL = signal.SIGUSR1
RETIRE_SIGNAL = signal.SIGUSR2  # Another API takes the new connections, and this one ends when its own have.


def open_listener(settings: ApiSettings) -> socket.socket:
    return listen_on_path(settings.uds) if settings.uds else listen(settings.host, settings.port)


def listen(host: str, port: int) -> socket.socket:
    family = socket_family(host)
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(
                f"Port {port} on {host} is in use: stop what holds it, or pass another --port."
            ) from None
        raise StartupError(f"Cannot listen on {host} port {port} ({error}): check --host and --port.") from None


def listen_on_path(path: str) -> socket.socket:
    """A socket file that nobody listens on was left by a server that was killed, and is replaced."""
    try:
        if Path(path).is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if probe.connect_ex(path) == errno.ECONNREFUSED:
                    Path(path).unlink()
        return socket.create_server(path, family=socket.AF_UNIX, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"--uds {path} is in use, by a running server or as a file. Choose another.") from None
        raise StartupError(
            f"Cannot listen on --uds {path} ({error}). Choose a short path that can be written."
        ) from None
