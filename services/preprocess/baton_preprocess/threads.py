"""Runs the blocking steps of requests on a few threads, so that a large or an isolated one holds up little else."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol, TypeVar

Value = TypeVar("Value")

LARGE = 100_000  # characters, or work of about as long: a tenth of a second
SMALL_THREADS = 3
MEDIA_THREADS = 2  # of their own, so that no text waits behind a picture
SLOWEST_RATE = 20_000  # characters a second on a loaded machine; a step that is slower than this may be stuck


class RunStep(Protocol):
    """`Threads.run`, bound to one request."""

    async def __call__(self, step: Callable[[], Value], size: int, media: bool = False) -> Value: ...


class Threads:
    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(SMALL_THREADS, thread_name_prefix="small")
        self._large = ThreadPoolExecutor(1, thread_name_prefix="large")  # one at a time bounds their memory too
        self._media = ThreadPoolExecutor(MEDIA_THREADS, thread_name_prefix="media")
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
        isolation: Callable[[], AbstractContextManager[None]] | None = None,
    ) -> Value:
        """With an `isolation`, the step runs within it while no other runs. Cancelling drops a step that is queued."""

        def work() -> Value:
            with self._running_step(size, alone=isolation is not None), isolation() if isolation else nullcontext():
                try:
                    return step()
                except BaseException as error:
                    # Raised after the block, since an error that leaves `isolation` is taken for the worker's death.
                    failure = error
            raise failure

        pool = self._media if media else self._large if isolation or size >= LARGE else self._small
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    def close(self) -> None:
        for pool in (self._small, self._large, self._media):
            pool.shutdown(wait=False, cancel_futures=True)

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
