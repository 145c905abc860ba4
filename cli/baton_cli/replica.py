"""One supervised process, and when to start it again."""

import asyncio
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import psutil

from baton_shared import lifeline, listening
from baton_shared.errors import STARTUP_EXIT_CODE, StartupError
from baton_shared.settings.declare import read
from baton_shared.settings.links import LinkSettings
from baton_shared.settings.logs import LogSettings

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
BACK_OFF_SECONDS = (0.0, 0.0, 0.5, 1.0, 2.0, 4.0, 8.0)  # by the number of exits in a row
STEADY_SECONDS = 15.0  # a process that has served this long resets the back-off
MAX_FAILED_STARTS = 5  # in a row, for a replica that has served before and is its service's last
MAX_FAILED_FIRST_STARTS = 2
RESTART_SLOWNESS = 10  # A restart may take this many times as long as the first start, and twice that at each retry.


@dataclass(frozen=True)
class ReplicaContext:
    """What a replica gets from its group."""

    links: LinkSettings
    load_timeout: float
    stdout: int | None
    has_ready: Callable[[str], bool]  # whether any replica of that service is ready
    on_restart: Callable[[], None]


class Child:
    """A process, and the supervisor's end of its lifeline."""

    def __init__(self, process: asyncio.subprocess.Process, line: socket.socket) -> None:
        self.process = process
        self._line = line
        self._received = b""
        self.was_too_slow = False  # It was killed because it did not become ready.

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
async def spawn(
    module: list[str], environment: Mapping[str, str], stdout: int | None, descriptors: Sequence[int] = ()
) -> AsyncIterator[Child]:
    """Runs `python -m` on a module and its arguments. The process never outlives the block."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", *module),
                env={**environment, lifeline.DESCRIPTOR: str(theirs.fileno())},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                pass_fds=[theirs.fileno(), *descriptors],
                start_new_session=True,  # Ctrl-C then reaches only the supervisor, which stops the services in order.
            )
        child = Child(process, ours)
        try:
            yield child
        finally:
            child.kill()
            await process.wait()


class Replica:
    """Only an API has a `listener`. If it has a `standby`, that is for its first process alone."""

    def __init__(
        self,
        service: str,
        environment: dict[str, str],
        context: ReplicaContext,
        listener: socket.socket | None = None,
        standby: listening.Standby = "",
    ) -> None:
        self.service = service
        self.has_served = asyncio.Event()
        model = read(LogSettings, environment).log_model_name
        self._title = f"{service} service of {model}" if model else f"{service} service"
        self._environment = environment
        self._context = context
        self._descriptors = [listener.fileno()] if listener else []
        self._standby = standby
        self._child: Child | None = None
        self._ready_at: float | None = None  # of the latest process
        self._first_load_seconds = math.inf
        self._is_stopping = False
        self._exits_in_a_row = 0
        self._failed_starts = 0

    @property
    def is_ready(self) -> bool:
        return self._child is not None and self._ready_at is not None

    async def run(self) -> None:
        """Keep a process running until `stop`. Raises `StartupError` if none is ever going to serve."""
        while not self._is_stopping:
            environment, self._ready_at = self._environment | {listening.STANDBY: self._standby}, None
            async with spawn(
                ["baton_cli", self.service], environment, self._context.stdout, self._descriptors
            ) as child:
                if self._is_stopping:
                    return
                self._child = child
                await self._watch(child)
                self._child, startup_error = None, child.startup_error
            if not self._is_stopping:
                delay, self._standby = self._on_exit(child, startup_error), ""
                self._context.on_restart()
                await asyncio.sleep(delay)

    def stop(self, signal_number: int) -> None:
        """Signal the process, and start no other."""
        self._is_stopping = True
        self.send_signal(signal_number)

    def send_signal(self, signal_number: int) -> None:
        if self._child is not None:
            with suppress(ProcessLookupError):
                os.kill(self._child.process.pid, signal_number)

    async def _watch(self, child: Child) -> None:
        """Wait for the process to exit."""
        started_at = last_running = time.monotonic()
        usual = max(self._context.links.stall_timeout, RESTART_SLOWNESS * self._first_load_seconds)
        load_limit = min(self._context.load_timeout, usual * 2 ** min(self._failed_starts, MAX_FAILED_STARTS))
        while child.process.returncode is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await child.process.wait()
            now = time.monotonic()
            if self._ready_at is None and child.is_ready:
                self._ready_at, self._failed_starts = now, 0
                if self.has_served.is_set():
                    self._context.on_restart()
                else:
                    self._first_load_seconds = now - started_at
                    self.has_served.set()
            elif self._ready_at is None and now - started_at > load_limit:
                child.was_too_slow = True
                child.kill()
            # SIGSTOP also stops the process's own watchdog, so the supervisor has to notice it.
            if not _is_suspended(child.process.pid):
                last_running = now
            elif now - last_running > self._context.links.silence_seconds:
                log.warning("The %s (pid %d) is stopped; killing it", self._title, child.process.pid)
                child.kill()

    def _on_exit(self, child: Child, startup_error: str) -> float:
        """Returns the seconds to wait before the next start, or raises if there should be none."""
        code, has_served = child.process.returncode or 0, self.has_served.is_set()
        ending = f"exited with status {code}" if code >= 0 else f"was killed by {signal.Signals(-code).name}"
        hint = "It may have run out of memory." if code == -signal.SIGKILL else "Its own error is above."
        if child.was_too_slow:
            ending, hint = "hung while it loaded", "If it was only slow, raise --load-timeout."
        # A replica that has served before gets more tries: its predecessor's memory may not be free yet. An API is
        # ready before it has checked its adapters with an engine, so it may refuse to start even after that.
        if startup_error and (not has_served or (self._ready_at is not None and self.service == "api")):
            raise StartupError(startup_error)
        if self._ready_at is None or startup_error:
            self._failed_starts += 1
        most_failures = MAX_FAILED_STARTS if has_served else 1 if self._standby else MAX_FAILED_FIRST_STARTS
        if self._failed_starts >= most_failures and not (has_served and self._context.has_ready(self.service)):
            raise StartupError(startup_error or f"The {self._title} {ending} each time it started. {hint}")
        if self._ready_at is not None and time.monotonic() - self._ready_at > STEADY_SECONDS:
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
