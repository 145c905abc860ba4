"""One supervised process, and when to start it again."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from baton_shared import lifeline
from baton_shared.errors import STARTUP_EXIT_CODE, StartupError

log = logging.getLogger(__name__)

BACK_OFF_SECONDS = (0.0, 0.0, 0.5, 1.0, 2.0, 4.0, 8.0)  # by the number of deaths in a row
STEADY_SECONDS = 15.0  # a process that served this long ends the row
MAX_FAILED_STARTS = 5  # in a row, for a process that has served before
MAX_FAILED_FIRST_STARTS = 2


class Replica:
    def __init__(
        self, service: str, environment: dict[str, str], folder: Path, frozen_seconds: float, quiet: bool = False
    ) -> None:
        self.service = service
        self._stdout = subprocess.DEVNULL if quiet else None
        self._environment = environment | {lifeline.FOLDER: str(folder)}
        self._frozen_seconds = frozen_seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._start_at = 0.0
        self._deaths = 0
        self._failed_starts = 0
        self._has_served = False

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def tend(self) -> None:
        """Start, kill or restart the process as needed. Raises `StartupError` if it is never going to serve."""
        now = time.monotonic()
        if self._process is not None:
            code = self._process.poll()
            self._listen(now)
            if code is None:
                self._kill_if_frozen(self._process.pid, now)
            else:
                self._bury(code, now)
        if self._process is None and now >= self._start_at:
            self._start(now)

    def _start(self, now: float) -> None:
        self._line, theirs = socket.socketpair()
        self._line.setblocking(False)
        self._heard = b""
        self._ready_at: float | None = None
        self._last_moving = now
        with theirs:
            # In a session of its own, Ctrl-C reaches only the supervisor, which stops the services in order.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton_cli", self.service],
                env=self._environment | {lifeline.DESCRIPTOR: str(theirs.fileno())},
                stdin=subprocess.DEVNULL,
                stdout=self._stdout,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def _listen(self, now: float) -> None:
        with suppress(OSError):
            self._heard += self._line.recv(8192)
        if self._heard.startswith(lifeline.READY):
            self._heard = self._heard.removeprefix(lifeline.READY)
            self._ready_at, self._has_served, self._failed_starts = now, True, 0

    def _kill_if_frozen(self, pid: int, now: float) -> None:
        """A stopped process's own watchdog is stopped with it."""
        with suppress(psutil.Error):
            if psutil.Process(pid).status() != psutil.STATUS_STOPPED:
                self._last_moving = now
            elif now - self._last_moving > self._frozen_seconds:
                log.warning("The %s (pid %d) is stopped; killing it", self.service, pid)
                self.kill()

    def _bury(self, code: int, now: float) -> None:
        self.kill()
        self._line.close()
        self._process = None
        ending = f"exited with status {code}" if code >= 0 else f"was killed by {signal.Signals(-code).name}"
        refusal = self._heard.decode(errors="replace") if code == STARTUP_EXIT_CODE else ""
        self._failed_starts += self._ready_at is None or bool(refusal)
        # After a death, what refused the restart may pass: memory that is not yet freed, say.
        if refusal and (self.service == "api" or not self._has_served):
            raise StartupError(refusal)
        if self._failed_starts >= (MAX_FAILED_STARTS if self._has_served else MAX_FAILED_FIRST_STARTS):
            hint = "It may have run out of memory." if code == -signal.SIGKILL else "Its own error is above."
            raise StartupError(refusal or f"The {self.service} service {ending} each time it started. {hint}")
        if self._ready_at is not None and now - self._ready_at > STEADY_SECONDS:
            self._deaths = 0
        delay = BACK_OFF_SECONDS[min(self._deaths, len(BACK_OFF_SECONDS) - 1)]
        self._deaths += 1
        self._start_at = now + delay
        log.warning("The %s service %s; starting it again in %g s. %s", self.service, ending, delay, refusal)

    def signal(self, number: int) -> None:
        if self._process is not None:
            self._process.send_signal(number)

    def kill(self) -> None:
        """End the process and any that it started."""
        if self._process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
