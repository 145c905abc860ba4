"""A private `baton serve`, which listens on a Unix socket that only this user can reach and ends with this process."""

import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from baton_cli.commands import COMMANDS
from baton_cli.flags import parse
from baton_cli.private_folder import make_socket_folder
from baton_shared import lifeline
from baton_shared.errors import StartupError
from baton_shared.settings.access import AccessSettings
from baton_shared.settings.declare import read, settings_of

log = logging.getLogger("baton")

POLL_SECONDS = 0.05
STOP_SECONDS = 10.0
# A private server has no use for these, so they are refused as arguments and left out of its environment.
LISTENING_VARIABLES = {"BATON_HOST", "BATON_PORT", "BATON_UDS"} | {
    variable for setting in settings_of(AccessSettings) for variable in setting.variables
}


class PrivateServer:
    """It is ready once it has been made. If this process is killed, the server sees its lifeline close and exits."""

    def __init__(self, model: str, options: Mapping[str, Any]) -> None:
        self.environment = _environment(model, options)
        folder = make_socket_folder()
        self.socket_path = str(folder / "http")
        defaults = {"BATON_LOG_LEVEL": "warning", "BATON_RESPONSE_STORE": "off"}
        self._line, theirs = socket.socketpair()
        private = {
            "BATON_UDS": self.socket_path,
            lifeline.DESCRIPTOR: str(theirs.fileno()),
            lifeline.FOLDER: str(folder),
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton_cli", "serve"],
                env=defaults | self.environment | private,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the caller's own call.
            )
        os.register_at_fork(after_in_child=self._line.close)  # A forked child must not keep the server alive.
        self.stop = weakref.finalize(self, _stop, self._process, self._line, folder, os.getpid())
        try:
            while not self._is_healthy():
                self.check_running(ValueError)
                time.sleep(POLL_SECONDS)
        except BaseException:
            self.stop()
            raise

    def check_running(self, refusal: type[Exception] = RuntimeError) -> None:
        """Raises `refusal` if the server has ended and said why."""
        if not self.stop.alive:
            raise RuntimeError("This model has been shut down.")
        if (code := self._process.poll()) is not None:
            reason = b""
            with suppress(OSError):
                reason = self._line.recv(8192, socket.MSG_DONTWAIT | socket.MSG_PEEK)
            if reason:
                raise refusal(reason.decode(errors="replace"))
            raise RuntimeError(f"Baton's server ended with status {code}. Any error of its own is on standard error.")

    def _is_healthy(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
            probe.connect(self.socket_path)
            probe.sendall(b"GET /health HTTP/1.0\r\nHost: localhost\r\n\r\n")
            with probe.makefile("rb") as response:
                return response.read().split()[1:2] == [b"200"]
        return False


def _environment(model: str, options: Mapping[str, Any]) -> dict[str, str]:
    """Each option is a flag of `baton serve`. They travel as variables, since every user can read a command line."""
    flags = [f"--{name}={_spell(value)}" for name, value in options.items() if value is not None]
    environment = {name: value for name, value in os.environ.items() if name not in LISTENING_VARIABLES}
    try:
        invocation = parse(["serve", f"--model={model}", *flags], environment)
        environment |= invocation.variables
        for group in COMMANDS["serve"].groups:
            read(group, environment)
    except StartupError as error:
        raise ValueError(str(error)) from None
    if given := [name for name in sorted(LISTENING_VARIABLES) if invocation.variables.get(name)]:
        name = given[0].removeprefix("BATON_").lower()
        raise ValueError(f"{name} does not apply, since the server is private. For a public one, run `baton serve`.")
    for notice in invocation.notices:
        log.warning("%s", notice)
    return environment


def _spell(value: Any) -> str:
    if isinstance(value, bool | dict | list | tuple):
        return json.dumps(value)
    return str(value).removeprefix("torch.") if type(value).__name__ == "dtype" else str(value)


def _stop(process: subprocess.Popen[bytes], line: socket.socket, folder: Path, owner_pid: int) -> None:
    if os.getpid() != owner_pid:
        return
    with line, suppress(subprocess.TimeoutExpired):
        process.send_signal(signal.SIGINT)
        process.wait(STOP_SECONDS)
    process.kill()
    process.wait()
    shutil.rmtree(folder, ignore_errors=True)
