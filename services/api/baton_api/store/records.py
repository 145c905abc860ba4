"""An API's use of its store: it writes in batches, renews its records' leases, and lets readers follow a record."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn, TypeAlias, TypeVar

from baton_api.store.backend import LEASE_SECONDS, Append, AppendResult, Record, StoreBackend
from baton_shared.errors import RequestError

log = logging.getLogger(__name__)

Value = TypeVar("Value")
QueuedAppend: TypeAlias = tuple[Append, asyncio.Future[AppendResult | None]]

TIMEOUT_SECONDS = 5.0  # for one call to the database
RENEW_SECONDS = LEASE_SECONDS / 3
POLL_SECONDS = 0.1  # for a record that another process writes
MAX_BATCH_APPENDS = 1000
MAX_BATCH_BYTES = 16 << 20  # A batch ends with the entry that passes this.
FULL_LOG_SECONDS = 60.0


class StoreUnavailable(RequestError):
    """The store is down or full."""


class RecordLost(Exception):
    """Another writer has added to the record, or it has been deleted."""


class OpenRecord:
    """A record that a task of this process writes. `entries` are those that the store has."""

    def __init__(self, store: "RecordStore", record_id: str, entries: list[bytes]) -> None:
        self.id = record_id
        self.entries = entries
        self.changed = asyncio.Event()
        self._store = store
        self._written_at = time.monotonic()
        self._is_appending = False

    @property
    def needs_renewal(self) -> bool:
        return not self._is_appending and time.monotonic() - self._written_at > RENEW_SECONDS / 2

    async def append(self, entry: bytes, is_last: bool = False) -> None:
        self._is_appending = True
        if not await self._store.append(Append(self.id, len(self.entries), entry, is_last)):
            raise RecordLost
        self._written_at, self._is_appending = time.monotonic(), False
        if entry:
            self.entries.append(entry)
            self.changed.set()
            self.changed.clear()


class RecordStore:
    """Every method that uses the database raises `StoreUnavailable` if it cannot."""

    def __init__(self, backend: StoreBackend) -> None:
        self.is_down = False  # by its last call
        self.writing: dict[str, tuple[OpenRecord, asyncio.Task[None]]] = {}  # by id
        self._backend = backend
        self._queue: deque[QueuedAppend] = deque()
        self._has_queued = asyncio.Event()
        self._next_full_log = 0.0

    async def run(self) -> None:
        """Until cancelled. The open records are then abandoned, for the next API to take over."""
        log.info("Responses are stored in %s", self._backend.name)
        try:
            await asyncio.gather(self._write_batches(), self._renew_leases())
        finally:
            for _, task in self.writing.values():
                task.cancel()
            await self._backend.close()

    async def append(self, append: Append) -> bool:
        """False if the record does not have the length that `append` expects, or is closed."""
        result = await self._enqueue(append)
        if result is None:
            raise _down_error()
        if result == AppendResult.FULL:
            if time.monotonic() >= self._next_full_log:
                self._next_full_log = time.monotonic() + FULL_LOG_SECONDS
                log.error("The response store %s is full, and takes no new responses", self._backend.name)
            problem = "The response store is full. Delete some responses, or send store: false."
            raise StoreUnavailable(problem, status=507, code="store_full")
        return result == AppendResult.WRITTEN

    async def read(self, record_id: str, first: int = 0) -> Record | None:
        return await self._call(self._backend.read(record_id, first))

    async def delete(self, record_id: str) -> None:
        await self._call(self._backend.delete(record_id))
        self.stop_writing(record_id)

    async def list_abandoned(self) -> list[str]:
        return [each for each in await self._call(self._backend.sweep()) if each not in self.writing]

    def start_writing(
        self, record_id: str, entries: list[bytes], write: Callable[[OpenRecord], Coroutine[Any, Any, None]]
    ) -> asyncio.Task[None]:
        """Run `write` on an open record. Its task is cancelled if the record turns out to be another writer's."""

        def on_done(_: object) -> None:
            if self.writing.get(record_id) == (record, task):
                del self.writing[record_id]
            record.changed.set()

        self.stop_writing(record_id)
        record = OpenRecord(self, record_id, entries)
        task = asyncio.create_task(write(record))
        task.add_done_callback(on_done)
        self.writing[record_id] = record, task
        return task

    def stop_writing(self, record_id: str) -> None:
        if record_id in self.writing:
            self.writing[record_id][1].cancel()

    async def follow(self, record_id: str, first: int, patience: float) -> AsyncGenerator[list[bytes]]:
        """The entries from position `first` on, as they come. The store may be down for `patience` seconds."""
        answered_at = time.monotonic()
        while True:
            if record_id in self.writing:
                own, task = self.writing[record_id]
                while len(own.entries) > first or not task.done():
                    if entries := own.entries[first:]:
                        first += len(entries)
                        yield entries
                    else:
                        await own.changed.wait()
                answered_at = time.monotonic()
            try:
                record = await self.read(record_id, first)
            except StoreUnavailable:
                if time.monotonic() - answered_at >= patience:
                    raise
            else:
                if record is None:
                    raise RequestError("The response has been deleted, or has expired.", status=404, code="not_found")
                first += len(record.entries)
                yield record.entries
                if not record.is_open:
                    return
                answered_at = time.monotonic()
            await asyncio.sleep(POLL_SECONDS)

    def _enqueue(self, append: Append) -> asyncio.Future[AppendResult | None]:
        """The result is None if the store is down."""
        self._queue.append((append, result := asyncio.get_running_loop().create_future()))
        self._has_queued.set()
        return result

    async def _write_batches(self) -> NoReturn:
        """What comes while one batch is written goes in the next, so a busier server writes larger batches."""
        while True:
            await self._has_queued.wait()
            batch: list[QueuedAppend] = []
            size = 0
            while self._queue and len(batch) < MAX_BATCH_APPENDS and size < MAX_BATCH_BYTES:
                batch.append(self._queue.popleft())
                size += len(batch[-1][0].entry)
            if not self._queue:
                self._has_queued.clear()
            results: list[AppendResult | None] = [None] * len(batch)
            with suppress(StoreUnavailable):
                results[:] = await self._call(self._backend.append([append for append, _ in batch]))
            for (_, future), result in zip(batch, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)

    async def _renew_leases(self) -> NoReturn:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            renewals = [
                (task, self._enqueue(Append(record.id, len(record.entries), b"", is_last=False)))
                for record, task in self.writing.values()
                if record.needs_renewal
            ]
            for task, result in renewals:
                if await result == AppendResult.CONFLICT:
                    task.cancel()

    async def _call(self, call: Awaitable[Value]) -> Value:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                value = await call
        except self._backend.errors as error:  # `TimeoutError` is an `OSError`.
            if not self.is_down:
                log.error("The response store %s is down: %s", self._backend.name, str(error) or "it does not answer")
            self.is_down = True
            raise _down_error() from None
        if self.is_down:
            log.info("The response store %s is back", self._backend.name)
        self.is_down = False
        return value


def _down_error() -> StoreUnavailable:
    problem = "The response store cannot be used; the server's log says why. Try again shortly."
    return StoreUnavailable(problem, status=503, code="store_unavailable")
