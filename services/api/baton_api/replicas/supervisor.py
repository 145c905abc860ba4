"""The API's end of its socket to the supervisor, which runs a model's workers for as long as the API asks."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import TypeVar

from baton_api.replicas.fleet import Fleet
from baton_shared.errors import RequestError, StartupError
from baton_shared.messages import supervisor as messages
from baton_shared.messages.supervisor import Catalog, ListModels, LoadModel, ModelWorkers, Offer, PullModel, Refusal

Reply = TypeVar("Reply")

GONE = "The supervisor ended the connection; the server's log may say why."


class SupervisorLink:
    """Each method raises `StartupError` with the supervisor's reason if that refuses."""

    def __init__(self, path: str) -> None:
        self._path = path

    async def list_models(self) -> Catalog:
        async with self._command(ListModels()) as (reader, _):
            return await _read(reader, Catalog)

    async def pull(self, name: str) -> Offer:
        async with self._command(PullModel(name)) as (reader, _):
            return await _read(reader, Offer)

    @asynccontextmanager
    async def loaded(
        self, name: str, fleet: Fleet, check: Callable[[], Awaitable[None]]
    ) -> AsyncIterator["asyncio.Future[str]"]:
        """A `Launcher`: within the block, `fleet` has ready workers that have passed `check`."""
        async with self._command(LoadModel(name)) as (reader, writer):
            addresses = (await _read(reader, ModelWorkers)).addresses
            for pool in fleet:
                pool.attach(addresses[pool.service])
            ended = asyncio.create_task(_detach_when_ended(reader, name, fleet))
            try:
                try:
                    await fleet.until_ready()
                except RequestError:
                    raise StartupError(await ended) from None
                await check()
                yield ended
            except asyncio.CancelledError:
                ended.cancel()
                raise
            finally:
                # The pools let go first, or they would count the workers' end as a loss.
                fleet.detach(RequestError(f"{name} is not loaded.", status=503))
                with suppress(OSError, RuntimeError):  # The supervisor may have closed the connection first.
                    writer.write_eof()
                await asyncio.wait([ended])

    @asynccontextmanager
    async def _command(
        self, command: messages.ToSupervisor
    ) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        reader, writer = await asyncio.open_unix_connection(self._path, limit=messages.MAX_LINE_BYTES)
        with closing(writer):
            messages.write_message(writer, command)
            yield reader, writer


async def _read(reader: asyncio.StreamReader, kind: type[Reply]) -> Reply:
    answer = await messages.read_message(reader, messages.FromSupervisor)
    if not isinstance(answer, kind):
        raise StartupError(answer.reason if isinstance(answer, Refusal) else GONE)
    return answer


async def _detach_when_ended(reader: asyncio.StreamReader, name: str, fleet: Fleet) -> str:
    """Returns the reason once the workers have exited. Any request that still needs them fails with it."""
    refusal = await messages.read_message(reader, Refusal)
    reason = refusal.reason if refusal else GONE
    fleet.detach(RequestError(f"{name} is no longer loaded. {reason}", status=500, code="model_load_failed"))
    return reason
