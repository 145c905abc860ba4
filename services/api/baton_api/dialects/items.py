"""An answer as a list of items (reasoning, text and tool calls): Responses' output items, Messages' content blocks."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from aiohttp import web

from baton_api.dialects.fields import ConversationBody
from baton_api.generation.events import End, Event, Start, Token, new_call_id
from baton_api.generation.generation import Generation
from baton_api.http.exchange import Exchange, Json, json_response
from baton_api.http.streaming import EventStream, SseEncoder, sse_event
from baton_shared.errors import RequestError


@dataclass
class OutputItem:
    kind: Literal["reasoning", "text", "call"]
    index: int
    tool_name: str = ""
    call_id: str = ""
    deltas: list[str] = field(default_factory=list)  # of the text, or of a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.deltas)


class ItemReply(SseEncoder):
    """Builds the items from a generation's events, and asks the dialect for its own events at each change.

    An unstreamed answer is built the same way, and the dialect's events are dropped.
    """

    def __init__(self, exchange: Exchange, body: ConversationBody) -> None:
        self.exchange = exchange
        self.items: list[OutputItem] = []
        self.start: Start | None = None
        self.end: End | None = None
        self.output_tokens = self.reasoning_tokens = 0
        self._shows_reasoning = body.shows_reasoning

    @abstractmethod
    def whole(self) -> Json:
        """The answer so far."""

    @abstractmethod
    def on_start(self) -> Iterator[Json]: ...

    @abstractmethod
    def on_open(self, item: OutputItem) -> Iterator[Json]: ...

    @abstractmethod
    def on_delta(self, item: OutputItem, delta: str) -> Iterator[Json]: ...

    @abstractmethod
    def on_close(self, item: OutputItem) -> Iterator[Json]: ...

    @abstractmethod
    def last_events(self) -> Iterator[Json]:
        """Those that tell the client that the answer is whole."""

    @abstractmethod
    def on_silence(self) -> Iterator[Json]: ...

    @abstractmethod
    def on_failure(self, error: RequestError) -> Iterator[Json]: ...

    def call_id(self, index: int) -> str:
        return new_call_id()

    def on_token(self, token: Token) -> Iterator[Json]:
        self.output_tokens += 1
        if token.reasoning:
            self.reasoning_tokens += 1
        calls = list(token.calls)
        while calls and calls[0].name is None:  # One token may both end a call and begin the text after it.
            yield from self._extend(calls.pop(0).arguments)
        if self._shows_reasoning:
            yield from self._write("reasoning", token.reasoning)
        yield from self._write("text", token.text)
        for call in calls:
            if call.name is not None:
                yield from self._open(OutputItem("call", len(self.items), call.name, self.call_id(len(self.items))))
            yield from self._extend(call.arguments)

    async def send(self, generation: Generation) -> web.StreamResponse:
        if generation.request.stream:
            return await EventStream(self.exchange, generation, self).send()
        (answer,) = await generation.answers()
        for _ in self.translate([answer.start, *answer.tokens, answer.end]):
            pass
        await self.settle()
        return json_response(self.whole())

    def encode(self, events: list[Event]) -> bytes:
        return to_frames(self.translate(events))

    def keep_alive(self) -> bytes:
        return to_frames(self.on_silence())

    def finish(self) -> bytes:
        return to_frames(self.last_events())

    def fail(self, error: RequestError) -> bytes:
        return to_frames(self.on_failure(error))

    def translate(self, events: list[Event]) -> Iterator[Json]:
        for event in events:
            if isinstance(event, Start):
                self.start = event
                yield from self.on_start()
            elif isinstance(event, Token):
                yield from self.on_token(event)
            else:
                self.end = event
                if event.text:
                    yield from self._write("text", event.text)
                if self.items:
                    yield from self.on_close(self.items[-1])

    def _write(self, kind: Literal["reasoning", "text"], delta: str) -> Iterator[Json]:
        if delta and not (self.items and self.items[-1].kind == kind):
            yield from self._open(OutputItem(kind, len(self.items)))
        yield from self._extend(delta)

    def _open(self, item: OutputItem) -> Iterator[Json]:
        if self.items:
            yield from self.on_close(self.items[-1])
        self.items.append(item)
        yield from self.on_open(item)

    def _extend(self, delta: str) -> Iterator[Json]:
        if delta:
            self.items[-1].deltas.append(delta)
            yield from self.on_delta(self.items[-1], delta)


def to_frames(events: Iterator[Json]) -> bytes:
    return b"".join(sse_event(event, event["type"].encode()) for event in events)
