"""One supervised process, and when to start it again."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

import psutil

from baton_shared import lifeline
from baton_shared.errors import STARTUP_EXIT_CODE, StartupError
from baton_shared.settings.declare import read
from baton_shared.settings.logs import LogSettings

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
BACK_OFF_SECONDS = (0.0, 0.0, 0.5, 1.0, 2.0, 4.0, 8.0)  # by the number of exits in a row
STEADY_SECONDS = 15.0  # a process that has served this long resets the back-off
MAX_FAILED_STARTS = 5  # in a row, for a replica that has served before
MAX_FAILED_FIRST_STARTS = 2


class Child:
    """A process, and the supervisor's end of its lifeline."""

    def __init__(self, process: asyncio.subprocess.Process, line: socket.socket) -> None:
        self.process = process
        self._line = line
        self._received = b""

    @property
    def is_ready(self) -> bool:
        return self._receive().startswith(lifeline.READY)

    @property
    def startup_error(self) -> str:
        """The message of the `StartupError` that the process exited with, or an empty string."""
        if self.process.returncode != STARTUP_EXIT_CODE:
            return ""
        return self._receive().removeprefix(lifeline.READY).decode(errors="replace")

    def kill(self) -> None:
        """End the process and any that it started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def _receive(self) -> bytes:
        with suppress(OSError):
            self._received += self._line.recv(8192, socket.MSG_DONTWAIT)
        return self._received


@asynccontextmanager
async def spawn(module: list[str], environment: Mapping[str, str], stdout: int | None) -> AsyncIterator[Child]:
    """Runs `python -m` on a module and its arguments. The process never outlives the block."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", *module),
                env={**environment, lifeline.DESCRIPTOR: str(theirs.fileno())},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C then reaches only the supervisor, which stops the services in order.
            )
        child = Child(process, ours)
        try:
            yield child
        finally:
            child.kill()
            await process.wait()


class Replica:
    def __init__(self, service: str, environment: dict[str, str], frozen_seconds: float, stdout: int | None) -> None:
        self.service = service
        self.has_served = asyncio.Event()
        model = read(LogSettings, environment).log_model_name
        self._title = f"{service} service of {model}" if model else f"{service} service"
        self._environment = environment
        self._frozen_seconds = frozen_seconds
        self._stdout = stdout
        self._child: Child | None = None
        self._is_stopping = False
        self._exits_in_a_row = 0
        self._failed_starts = 0

    async def run(self) -> None:
        """Keep a process running until `stop`. Raises `StartupError` if none is ever going to serve."""
        while not self._is_stopping:
            async with spawn(["baton_cli", self.service], self._environment, self._stdout) as child:
                if self._is_stopping:
                    return
                self._child = child
                ready_at = await self._watch(child)
                self._child, startup_error = None, child.startup_error
            if not self._is_stopping:
                await asyncio.sleep(self._on_exit(child.process.returncode or 0, startup_error, ready_at))

    def stop(self, signal_number: int) -> None:
        """Signal the process, and start no other."""
        self._is_stopping = True
        if self._child is not None:
            with suppress(ProcessLookupError):
                os.kill(self._child.process.pid, signal_number)

    async def _watch(self, child: Child) -> float | None:
        """Wait for the process to exit. Returns when it became ready, if it did."""
        ready_at, last_running = None, time.monotonic()
        while child.process.returncode is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await child.process.wait()
            now = time.monotonic()
            if ready_at is None and child.is_ready:
                ready_at, self._failed_starts = now, 0
                self.has_served.set()
            # SIGSTOP also stops the process's own watchdog, so the supervisor has to notice it.
            if not _is_suspended(child.process.pid):
                last_running = now
            elif now - last_running > self._frozen_seconds:
                log.warning("The %s (pid %d) is stopped; killing it", self._title, child.process.pid)
                child.kill()
        return ready_at

    def _on_exit(self, code: int, startup_error: str, ready_at: float | None) -> float:
        """Returns the seconds to wait before the next start, or raises if there should be none."""
        ending = f"exited with status {code}" if code >= 0 else f"was killed by {signal.Signals(-code).name}"
        has_served = self.has_served.is_set()
        # A worker that has served before gets more tries: its predecessor's memory may not be free yet.
        if startup_error and (self.service == "api" or not has_served):
            raise StartupError(startup_error)
        if ready_at is None or startup_error:
            self._failed_starts += 1
        if self._failed_starts >= (MAX_FAILED_STARTS if has_served else MAX_FAILED_FIRST_STARTS):
            hint = "It may have run out of memory." if code == -signal.SIGKILL else "Its own error is above."
            raise StartupError(startup_error or f"The {self._title} {ending} each time it started. {hint}")
        if ready_at is not None and time.monotonic() - ready_at > STEADY_SECONDS:
            self._exits_in_a_row = 0
        delay = BACK_OFF_SECONDS[min(self._exits_in_a_row, len(BACK_OFF_SECONDS) - 1)]
        self._exits_in_a_row += 1
        log.warning("The %s %s; starting it again in %g s. %s", self._title, ending, delay, startup_error)
        return delay


def _is_suspended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False
