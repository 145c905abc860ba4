"""An answer as a row of blocks (reasoning, text and tool calls), which is how Responses and Messages both see it."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from aiohttp import web

from baton_api.generation.events import End, Event, Start, Token, new_call_id
from baton_api.generation.generation import Generation
from baton_api.http.exchange import Exchange, Json, json_response
from baton_api.http.streaming import EventStream, SseEncoder, frame
from baton_shared.errors import RequestError


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str = ""  # of the tool
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)  # a call's are its arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(SseEncoder):
    """A dialect says which of its events each step makes. A whole answer takes the same steps, and drops the events."""

    def __init__(self, exchange: Exchange, generation: Generation) -> None:
        self.exchange = exchange
        self.generation = generation
        self.request = generation.request
        self.blocks: list[Block] = []
        self.start: Start | None = None
        self.end: End | None = None
        self.output_tokens = self.reasoning_tokens = 0

    @abstractmethod
    def whole(self) -> Json:
        """The answer so far."""

    @abstractmethod
    def on_start(self) -> Iterator[Json]: ...

    @abstractmethod
    def on_open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def on_piece(self, block: Block, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def on_close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def on_end(self) -> Iterator[Json]: ...

    @abstractmethod
    def on_failure(self, error: RequestError) -> Iterator[Json]: ...

    async def send(self) -> web.StreamResponse:
        generation = self.generation
        if self.request.stream:
            return await EventStream(self.exchange, generation, self).send()
        (answer,) = await generation.answers()
        for _ in self._follow([answer.start, *answer.tokens, answer.end]):
            pass
        return json_response(self.whole())

    def encode(self, events: list[Event]) -> bytes:
        return _frames(self._follow(events))

    def finish(self) -> bytes:
        return b""

    def fail(self, error: RequestError) -> bytes:
        return _frames(self.on_failure(error))

    def _follow(self, events: list[Event]) -> Iterator[Json]:
        for event in events:
            if isinstance(event, Start):
                self.start = event
                yield from self.on_start()
            elif isinstance(event, Token):
                yield from self._take(event)
            else:
                self.end = event
                if self.blocks:
                    yield from self.on_close(self.blocks[-1])
                yield from self.on_end()

    def _take(self, token: Token) -> Iterator[Json]:
        self.output_tokens += 1
        self.reasoning_tokens += bool(token.reasoning)
        calls = list(token.calls)
        while calls and calls[0].name is None:  # One token may both end a call and begin the text after it.
            yield from self._extend(calls.pop(0).arguments)
        yield from self._write("reasoning", token.reasoning)
        yield from self._write("text", token.text)
        for delta in calls:
            if delta.name is not None:
                yield from self._open(Block("call", len(self.blocks), delta.name, new_call_id()))
            yield from self._extend(delta.arguments)

    def _write(self, kind: Literal["reasoning", "text"], piece: str) -> Iterator[Json]:
        if piece and not (self.blocks and self.blocks[-1].kind == kind):
            yield from self._open(Block(kind, len(self.blocks)))
        yield from self._extend(piece)

    def _open(self, block: Block) -> Iterator[Json]:
        if self.blocks:
            yield from self.on_close(self.blocks[-1])
        self.blocks.append(block)
        yield from self.on_open(block)

    def _extend(self, piece: str) -> Iterator[Json]:
        if piece:
            self.blocks[-1].pieces.append(piece)
            yield from self.on_piece(self.blocks[-1], piece)


def _frames(events: Iterator[Json]) -> bytes:
    return b"".join(frame(event, event["type"].encode()) for event in events)
