"""Sends the detok jobs that come up together, as those of one engine step do, in one call."""

import asyncio
from functools import cached_property

from baton_api.replicas.pool import Pool
from baton_api.replicas.retries import RetryState, WorkerLost
from baton_shared.errors import RequestError
from baton_shared.messages.detok import Detokenize, Detokenized, FromDetok, Job, Result


class JobBatch:
    """The jobs of one call, each with the future that its choice waits on."""

    def __init__(self) -> None:
        self.waiting: list[tuple[Job, asyncio.Future[Result]]] = []

    def deliver(self, message: Detokenized, frames: list[bytes]) -> None:
        for (_, future), result in zip(self.waiting, message.results, strict=True):
            if not future.done():
                future.set_result(result)

    def fail(self, error: WorkerLost | RequestError) -> None:
        for _, future in self.waiting:
            if not future.done():
                future.set_exception(error)


class DetokPool(Pool):
    service = "detok"
    inbound = FromDetok

    _open_batch: JobBatch | None = None

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    async def run(self, job: Job) -> Result:
        retries = RetryState()
        while True:
            if not self.ready:
                await self.until_ready(retries)
            try:
                result = await self._submit(job, retries.isolate)
            except WorkerLost as lost:
                self.note_loss(retries, lost)
                continue
            if result.error is not None:
                raise RequestError(result.error, status=500)
            return result

    def _submit(self, job: Job, isolate: bool) -> asyncio.Future[Result]:
        batch = None if isolate else self._open_batch
        if batch is None:
            # Every choice that one message woke runs before this callback does, and so joins the batch.
            batch = JobBatch()
            self._loop.call_soon(self._send, batch, isolate)
            if not isolate:
                self._open_batch = batch
        future = self._loop.create_future()
        batch.waiting.append((job, future))
        return future

    def _send(self, batch: JobBatch, isolate: bool) -> None:
        if batch is self._open_batch:
            self._open_batch = None
        batch.waiting = [entry for entry in batch.waiting if not entry[1].cancelled()]
        if not self.ready:
            batch.fail(WorkerLost(died=False))
        elif batch.waiting:
            replica = self.least_busy()
            replica.send(Detokenize(replica.add(batch), [job for job, _ in batch.waiting], isolate))
