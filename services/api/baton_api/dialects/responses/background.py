"""Generates background responses into the store, and takes over those that another API process has abandoned."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from baton_api.admission import Ticket
from baton_api.dialects.openai.logprobs import finite_logprob
from baton_api.dialects.responses.conversation import to_request
from baton_api.dialects.responses.entries import (
    Opening,
    Progress,
    StoredError,
    decode_opening,
    decode_progress,
    encode_entry,
)
from baton_api.dialects.responses.tools import Toolbox
from baton_api.generation.deployment import ServedModel
from baton_api.generation.events import End, Event, Start
from baton_api.generation.generation import Generation
from baton_api.generation.loader import Lease
from baton_api.generation.request import Resume
from baton_api.request_log import CLIENT_LEFT, log_request
from baton_api.server import Server
from baton_api.store.backend import Append, Record
from baton_api.store.records import OpenRecord, RecordLost, RecordStore, StoreUnavailable
from baton_shared.errors import RequestError

log = logging.getLogger(__name__)

WRITE_SECONDS = 0.05  # All responses write at the same multiples of this, so that their entries go in one batch.
SEARCH_SECONDS = 0.5  # for abandoned responses


def run_in_background(
    server: Server,
    response_id: str,
    entries: list[bytes],
    generate: Callable[[OpenRecord], Awaitable[None]],
    ticket: Ticket,
    held: ExitStack,
) -> None:
    """`held` has the ticket and whatever else is to be released at the end."""
    assert server.store is not None
    task = server.store.start_writing(response_id, entries, partial(_run, server, generate, ticket))
    task.add_done_callback(lambda _: held.close())


async def write_generation(generation: Generation, ticket: Ticket, record: OpenRecord) -> None:
    """Readers get tokens only from the store, so none has seen a token that a takeover might draw differently."""
    async with aclosing(generation.events()) as stream:
        async for events in stream:
            if events:
                ticket.hold_tokens(len(events), generation.request.logprobs)
                progress = _to_progress(events, generation)
                await record.append(encode_entry(progress), is_last=progress.end is not None)
                if progress.end is None:
                    await asyncio.sleep(WRITE_SECONDS - time.monotonic() % WRITE_SECONDS)


def _to_progress(events: list[Event], generation: Generation) -> Progress:
    progress = Progress(tokens=[])
    for event in events:
        if isinstance(event, Start):
            progress.start, progress.origin = event, generation.origin
        elif isinstance(event, End):
            progress.end, progress.ended_at = event, int(time.time())
        else:
            progress.tokens.append(event)
            if event.logprobs:  # JSON would turn minus infinity into null.
                for candidate in (event.logprobs.chosen, *event.logprobs.top):
                    candidate.logprob = finite_logprob(candidate)
    return progress


async def _run(
    server: Server, generate: Callable[[OpenRecord], Awaitable[None]], ticket: Ticket, record: OpenRecord
) -> None:
    """A failure is stored, unless it is only this process's or this moment's. The response is then abandoned."""
    since, status, problem = time.monotonic(), CLIENT_LEFT, None
    try:
        await generate(record)
        status = 200
    except RecordLost:
        pass
    except Exception as cause:
        if not isinstance(cause, RequestError):
            log.exception("%s failed with an internal error", record.id)
            cause = RequestError(f"The server had an internal error; its log has it under {record.id}.", status=500)
        status, problem = cause.status, cause.message
        if not (isinstance(cause, StoreUnavailable) or cause.status == 429 or cause.code == "shutting_down"):
            with suppress(RecordLost, StoreUnavailable):
                await record.append(_failure(cause), is_last=True)
    finally:
        fields = {"request_id": None, "response_id": record.id, "method": "POST", "route": "/v1/responses (background)"}
        fields |= {"caller": ticket.caller.name, "client": None, "forwarded_for": None, "error": problem}
        level = logging.WARNING if status == 500 else logging.INFO
        if status == 500 or not server.settings.disable_log_requests:
            log_request(level, ticket.record, {"status": status, "seconds": time.monotonic() - since, **fields})


def _failure(error: RequestError) -> bytes:
    return encode_entry(Progress(error=StoredError(error.message, error.status, error.code)))


class Takeover:
    def __init__(self, server: Server, store: RecordStore) -> None:
        self._server = server
        self._store = store
        self._left_until: dict[str, float] = {}  # by id: those that only another server could finish

    async def run(self) -> NoReturn:
        while True:
            with suppress(StoreUnavailable):
                abandoned, now = await self._store.list_abandoned(), time.monotonic()
                self._left_until = {each: self._left_until.get(each, now) for each in abandoned}
                for response_id in abandoned:
                    if self._left_until[response_id] <= now and self._server.takes_new_work:
                        record = await self._store.read(response_id)
                        if record and record.abandoned_seconds > 0:
                            await self._take_over(response_id, record)
            await asyncio.sleep(SEARCH_SECONDS)

    async def _take_over(self, response_id: str, record: Record) -> None:
        server, store = self._server, self._store
        try:
            opening = decode_opening(record.entries[0])
        except (RequestError, ValueError) as error:
            log.warning("%s cannot be taken over. %s", response_id, error)
            self._left_until[response_id] = math.inf
            return
        try:
            if (caller := server.access.find_owner(opening.owner)) is None:
                raise RequestError("The key that asked for this response is no longer valid.", status=401)
            model = await server.find_model(opening.model, lambda _: False)
            caller.require_model(model.name, model.key_names)
        except RequestError as error:
            # Servers with other models or keys may share the store, so the right one is given time to come back.
            if (seconds := server.settings.failover_timeout - record.abandoned_seconds) > 0:
                self._left_until[response_id] = time.monotonic() + seconds
            else:
                await store.append(Append(response_id, len(record.entries), _failure(error), is_last=True))
            return
        log.info("Taking over %s", response_id)
        held = ExitStack()
        ticket = held.enter_context(server.admission.ticket(caller))
        ticket.record.model, lease = model.deployment.names[0], None
        if server.catalog.loader and model.deployment.loadable:
            lease = Lease(server.catalog.loader, model.deployment.loadable)
            held.callback(lease.release)
        model = replace(model, tenant=ticket.tenant, cache_group=caller.cache_group, lease=lease)
        run_in_background(server, response_id, record.entries, partial(_resume, opening, model, ticket), ticket, held)


async def _resume(opening: Opening, model: ServedModel, ticket: Ticket, record: OpenRecord) -> None:
    ticket.begin(is_limited=False)  # Its key's limits have let it in once.
    ticket.hold_request()
    ticket.hold_bytes(sum(map(len, record.entries)))
    await record.append(b"")
    body = opening.read_body()
    request = to_request(body, Toolbox(body))
    for entry in record.entries[1:]:
        progress = decode_progress(entry)
        if progress.origin:
            request.resume = Resume(progress.origin, [])
        assert request.resume is not None
        request.resume.token_ids.extend(token.id for token in progress.tokens)
        await asyncio.sleep(0)
    await write_generation(Generation(model, request, ticket), ticket, record)
