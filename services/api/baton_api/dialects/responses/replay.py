"""Makes a background response, or its stream of events, from what the store holds."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

import msgspec

from baton_api.dialects.items import to_frames
from baton_api.dialects.openai.errors import error_body
from baton_api.dialects.responses.entries import StoredResponse, decode_progress, require_store
from baton_api.dialects.responses.reply import ResponseReply
from baton_api.dialects.responses.tools import Toolbox
from baton_api.generation.events import Event
from baton_api.http.exchange import Exchange, Json
from baton_api.http.streaming import SseEncoder, sse_event
from baton_shared.errors import RequestError


class BackgroundReply(ResponseReply):
    """It is its own source of events. It translates them all from the first, and sends those after `starting_after`."""

    is_preprocessing = False

    def __init__(self, exchange: Exchange, stored: StoredResponse, starting_after: int = -1) -> None:
        body = stored.opening.read_body()
        super().__init__(exchange, body, Toolbox(body), msgspec.json.decode(stored.opening.response))
        self._stored = stored
        self._starting_after = starting_after
        self._is_cancelled = False

    async def catch_up(self) -> Json:
        """The response as it was when it was loaded."""
        for entry in self._stored.progress:
            for _ in self.translate(self._read(entry)):
                pass
            await asyncio.sleep(0)
        return self.whole()

    async def events(self) -> AsyncGenerator[list[Event]]:
        stored, server = self._stored, self.exchange.server
        yield []  # for the events that come before any token
        for entry in stored.progress:
            yield self._read(entry)
            await asyncio.sleep(0)
        if stored.is_open:
            store, patience = require_store(self.exchange, None), server.settings.failover_timeout
            async with aclosing(store.follow(stored.id, 1 + len(stored.progress), patience)) as batches:
                async for entries in batches:
                    for entry in entries:
                        yield self._read(entry)
                    if self.end:
                        return

    def encode(self, events: list[Event]) -> bytes:
        if self.is_announced:
            return self._frames(self.translate(events))
        self.is_announced = True
        opening = (self.event(kind, response=self.whole()) for kind in ("created", "queued"))
        return self._frames(opening) or self.keep_alive()  # The client gets its headers even if no event is due.

    def on_start(self) -> Iterator[Json]:
        yield self.event("in_progress", response=self.whole())

    def keep_alive(self) -> bytes:
        """A comment, since an event would take a number that no other stream of this response has."""
        return SseEncoder.keep_alive(self)

    def finish(self) -> bytes:
        return b"" if self._is_cancelled else self._frames(self.last_events())

    def fail(self, error: RequestError) -> bytes:
        """Only this stream has failed, and the response may still go on."""
        return sse_event({"type": "error"} | error_body(error), b"error")

    @property
    def status(self) -> str:
        if self._is_cancelled:
            return "cancelled"
        return super().status if self.start or self.error else "queued"

    def _read(self, entry: bytes) -> list[Event]:
        progress = decode_progress(entry)
        self.ended_at, self._is_cancelled = progress.ended_at, progress.is_cancelled
        if error := progress.error:
            self.error = RequestError(error.message, status=error.status, code=error.code)
        return progress.events

    def _frames(self, events: Iterator[Json]) -> bytes:
        return to_frames(event for event in events if event["sequence_number"] > self._starting_after)


async def to_json(exchange: Exchange, stored: StoredResponse) -> bytes:
    if not stored.opening.is_background:
        return bytes(stored.opening.response)
    return msgspec.json.encode(await BackgroundReply(exchange, stored).catch_up())
