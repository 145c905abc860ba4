"""Ends a worker that holds work and makes no progress, so that any restart policy brings it back."""

import faulthandler
import logging
import os
import signal
import time
from typing import NoReturn

from baton_shared import lossy_output

log = logging.getLogger(__name__)

FROZEN_MARGIN_SECONDS = 5.0
DUMP_SECONDS = 2  # A dump of the stacks blocks if nobody reads standard error, so SIGALRM then ends the process.


class Watchdog:
    """A worker that is not `armed` shares its process with others, and is only logged about."""

    def __init__(self, stall_timeout: float, armed: bool) -> None:
        self._stall_timeout = stall_timeout
        self._armed = armed
        self._progress = 0
        self._last_healthy = time.monotonic()

    def observe(self, progress: int, pending: int) -> None:
        """Call this several times within each stall timeout."""
        now = time.monotonic()
        if progress != self._progress or not pending:
            self._progress, self._last_healthy = progress, now
        elif now - self._last_healthy > self._stall_timeout:
            log.error("No progress on %d requests for %g s (--stall-timeout); exiting", pending, self._stall_timeout)
            self._end()
        if self._armed:
            # This timer is a C thread, so it fires even when a hung call holds the GIL and no `observe` comes.
            # It is never cancelled: after a drain, Python's exit waits for any thread that is stuck.
            seconds = self._stall_timeout + FROZEN_MARGIN_SECONDS
            signal.alarm(round(seconds) + DUMP_SECONDS)
            faulthandler.dump_traceback_later(seconds, exit=True)

    def give_up(self) -> None:
        log.error("An API saw no progress from this worker (--stall-timeout); exiting")
        self._end()

    def _end(self) -> None:
        if self._armed:
            _exit_with_stacks()


def _exit_with_stacks() -> NoReturn:
    lossy_output.flush()
    signal.alarm(DUMP_SECONDS)
    faulthandler.dump_traceback()
    os._exit(1)
