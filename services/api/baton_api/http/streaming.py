"""Sends what a client may be slow to read: a generation's events as a dialect encodes them, or a large response."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, ClassVar, Protocol

import msgspec
from aiohttp import web

from baton_api.generation.events import Event
from baton_api.http.exchange import Exchange
from baton_shared.errors import RequestError

SLICE_BYTES = 1 << 16

_encode = msgspec.json.Encoder().encode


class EventSource(Protocol):
    """A `Generation`, or the stored events of one."""

    @property
    def is_preprocessing(self) -> bool: ...

    def events(self) -> AsyncGenerator[list[Event]]: ...


class Encoder(ABC):
    """A stream's format. Each method gives any number of whole messages, or none."""

    headers: ClassVar[dict[str, str]]

    @abstractmethod
    def encode(self, events: list[Event]) -> bytes: ...

    @abstractmethod
    def keep_alive(self) -> bytes:
        """What to send after `--keep-alive-interval` seconds of silence, which may be before the first event."""

    async def settle(self) -> None:  # noqa: B027 (most formats have nothing to do)
        """Whatever must be done, after the last event, before the client hears that its answer is whole."""

    @abstractmethod
    def finish(self) -> bytes: ...

    @abstractmethod
    def fail(self, error: RequestError) -> bytes:
        """Only for an error that comes after the status line has been sent."""


class SseEncoder(Encoder):
    """Server-sent events, each made by `sse_event`."""

    headers = {
        "Content-Type": "text/event-stream; charset=utf-8",
        "Cache-Control": "no-cache",
        "X-Accel-Buffering": "no",
    }

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"


def sse_event(data: Any, name: bytes = b"") -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name, _encode(data)) if name else b"data: %b\n\n" % _encode(data)


class EventStream:
    """The response begins with the first thing written, so an error before that still gets its own HTTP status."""

    def __init__(self, exchange: Exchange, source: EventSource, encoder: Encoder) -> None:
        self.response = web.StreamResponse(headers=encoder.headers | exchange.response_headers)
        self._exchange = exchange
        self._source = source
        self._encoder = encoder
        self._begun = False
        self._writes_begun = self._writes_ended = 0

    async def send(self) -> web.StreamResponse:
        watcher = asyncio.create_task(self._watch())
        try:
            with suppress(ConnectionError):  # The client has left.
                await self._write(await self._send_events())
        finally:
            watcher.cancel()
        return self.response

    async def _send_events(self) -> bytes:
        """Returns the bytes that end the stream."""
        try:
            async with aclosing(self._source.events()) as stream:
                async for events in stream:
                    if data := self._encoder.encode(events):
                        await self._write(data)
            await self._encoder.settle()
            return self._encoder.finish()
        except Exception as error:
            if not self._begun or isinstance(error, ConnectionError):
                raise
            return self._encoder.fail(self._exchange.note_failure(error))

    async def _write(self, data: bytes) -> None:
        if not self._begun:
            self._begun = True
            await self.response.prepare(self._exchange.http)
        self._writes_begun += 1
        await self.response.write(data)
        self._writes_ended += 1

    async def _watch(self) -> None:
        """Fill silences with keep-alives, and hang up on a client that has stopped reading for good."""
        settings = self._exchange.server.settings
        unread_seconds = 0.0
        while True:
            before = self._writes_ended
            await asyncio.sleep(settings.keep_alive_interval)
            if self._writes_ended > before:
                unread_seconds = 0.0
            elif self._writes_begun > self._writes_ended:
                unread_seconds += settings.keep_alive_interval
                if unread_seconds >= settings.send_timeout and (transport := self._exchange.http.transport):
                    transport.abort()
            elif not self._source.is_preprocessing and (data := self._encoder.keep_alive()):
                with suppress(ConnectionError):
                    await self._write(data)


async def send_if_large(http: web.BaseRequest, response: web.StreamResponse, timeout: float) -> web.StreamResponse:
    """Send a large whole response while its ticket is still held, so that admission and a drain both count it.

    aiohttp would write it after the handler has ended, and keep it in memory for ever if nobody read it.
    """
    body, transport = getattr(response, "body", None), http.transport
    if not isinstance(body, bytes) or len(body) <= SLICE_BYTES or http.method == "HEAD" or transport is None:
        return response
    sent = web.StreamResponse(status=response.status, headers=response.headers)
    sent.content_length = len(body)
    if response.keep_alive is False:
        sent.force_close()
    # The last write must not return before the kernel has all of it, since a drained process then exits.
    transport.set_write_buffer_limits(high=1, low=0)
    try:
        with suppress(ConnectionError):  # The client has left.
            await sent.prepare(http)
            for start in range(0, len(body), SLICE_BYTES):
                async with asyncio.timeout(timeout):
                    await sent.write(body[start : start + SLICE_BYTES])
            async with asyncio.timeout(timeout):
                await sent.write_eof()
    except TimeoutError:
        transport.abort()
    if not transport.is_closing():
        transport.set_write_buffer_limits()
    return sent
