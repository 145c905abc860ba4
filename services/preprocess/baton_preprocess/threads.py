"""Runs the blocking steps of requests on a few threads, so that a large or an isolated one holds up little else."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Protocol, TypeVar

from baton_shared.fair_threads import FairThreads
from baton_shared.messages.tenant import ANYONE, Tenant

Value = TypeVar("Value")

LARGE = 100_000  # characters, or work of about as long: a tenth of a second
SMALL_THREADS = 3
MEDIA_THREADS = 2  # of their own, so that no text waits behind a picture
GRAMMAR_THREADS = 2  # or behind a grammar, whose size says little about how long it takes to check
SLOWEST_RATE = 20_000  # characters a second on a loaded machine; a step that is slower than this may be stuck

_abandoned: ContextVar[threading.Event] = ContextVar("abandoned")  # for the step that this thread runs


def stop_if_abandoned() -> None:
    """For a long step to call now and then, so that it ends soon after its client has left."""
    if (abandoned := _abandoned.get(None)) and abandoned.is_set():
        raise asyncio.CancelledError


class RunStep(Protocol):
    """`Threads.run`, bound to one request."""

    async def __call__(
        self, step: Callable[[], Value], size: int, media: bool = False, grammar: bool = False
    ) -> Value: ...


class Threads:
    def __init__(self) -> None:
        self._small = FairThreads(SMALL_THREADS, "small")
        self._large = FairThreads(1, "large")  # one at a time bounds their memory too
        self._media = FairThreads(MEDIA_THREADS, "media")
        self._grammar = FairThreads(GRAMMAR_THREADS, "grammar")
        self._changed = threading.Condition()
        self._deadlines: dict[int, float] = {}  # of the running steps, by thread
        self._isolating = False  # an isolated step runs, or waits for the others to end

    @property
    def running(self) -> int:
        return len(self._deadlines)

    @property
    def on_time(self) -> bool:
        """Whether every running step is still within the time that its size should take."""
        with self._changed:
            return min(self._deadlines.values(), default=float("inf")) > time.monotonic()

    async def run(
        self,
        step: Callable[[], Value],
        size: int,
        media: bool = False,
        grammar: bool = False,
        isolation: Callable[[], AbstractContextManager[None]] | None = None,
        tenant: Tenant = ANYONE,
    ) -> Value:
        """With an `isolation`, the step runs within it while no other runs. Cancelling drops a step that is queued."""
        abandoned = threading.Event()

        def work() -> Value:
            _abandoned.set(abandoned)
            with self._running_step(size, alone=isolation is not None), isolation() if isolation else nullcontext():
                try:
                    return step()
                except BaseException as error:
                    # Raised after the block, since an error that leaves `isolation` is taken for the worker's death.
                    failure = error
            raise failure

        if media:
            pool = self._media
        elif isolation or size >= LARGE:
            pool = self._large
        else:
            pool = self._grammar if grammar else self._small
        try:
            return await asyncio.wrap_future(pool.submit(tenant, work))
        finally:
            abandoned.set()

    def close(self) -> None:
        for pool in (self._small, self._large, self._media, self._grammar):
            pool.close()

    @contextmanager
    def _running_step(self, size: int, alone: bool) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._isolating)
            if alone:
                self._isolating = True
                self._changed.wait_for(lambda: not self._deadlines)
            self._deadlines[threading.get_ident()] = time.monotonic() + 1 + size / SLOWEST_RATE
        try:
            yield
        finally:
            with self._changed:
                del self._deadlines[threading.get_ident()]
                if alone:
                    self._isolating = False
                self._changed.notify_all()
