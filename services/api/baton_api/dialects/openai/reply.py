"""What chat's and completions' responses have in common, streamed or whole."""

import time
from abc import abstractmethod

from aiohttp import web

from baton_api.dialects.openai.errors import error_body
from baton_api.dialects.openai.fields import GenerationBody, StreamOptions
from baton_api.generation.events import Answer, End, Event, Start, Token
from baton_api.generation.generation import Generation
from baton_api.generation.record import Usage
from baton_api.http.exchange import Exchange, Json, json_response
from baton_api.http.streaming import EventStream, SseEncoder, frame
from baton_shared.errors import RequestError

DONE = b"data: [DONE]\n\n"


class Reply(SseEncoder):
    """A route says how a choice looks. This wraps choices in a response, or in one chunk for each event."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, exchange: Exchange, generation: Generation, body: GenerationBody) -> None:
        self.request = generation.request
        self.body = body
        self._exchange = exchange
        self._generation = generation
        self._head: Json = {
            "id": f"{self.id_prefix}-{exchange.id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": generation.model.name,
            "system_fingerprint": "baton",  # TGI's clients require one.
        }
        self._options = body.stream_options or StreamOptions()
        self._chunk_head = self._head | {"usage": None} if self._options.include_usage else self._head
        self._usages: dict[int, Usage] = {}  # by choice, for `continuous_usage_stats`

    @abstractmethod
    def whole(self, answers: list[Answer]) -> Json:
        """The response's fields, other than its head and usage."""

    @abstractmethod
    def start_chunk(self, start: Start) -> Json | None:
        """The chunk's fields, other than its head and usage."""

    @abstractmethod
    def token_choice(self, token: Token) -> Json: ...

    @abstractmethod
    def end_choice(self, end: End) -> Json: ...

    async def send(self) -> web.StreamResponse:
        if self.body.stream:
            return await EventStream(self._exchange, self._generation, self).send()
        fields = self.whole(await self._generation.answers())
        return json_response(self._head | fields | {"usage": _usage(self._generation.record.usage)})

    def encode(self, events: list[Event]) -> bytes:
        frames = []
        for event in events:
            chunk: Json | None
            if isinstance(event, Token):
                chunk = {"choices": [self.token_choice(event)]}
            elif isinstance(event, Start):
                chunk = self.start_chunk(event)
            else:
                chunk = {"choices": [self.end_choice(event)]}
            if self._options.continuous_usage_stats:
                usage = self._usage_after(event)
                chunk = chunk and chunk | {"usage": _usage(usage)}
            if chunk:
                frames.append(frame(self._chunk_head | chunk))
        return b"".join(frames)

    def finish(self) -> bytes:
        if not self._options.include_usage:
            return DONE
        return frame(self._head | {"choices": [], "usage": _usage(self._generation.record.usage)}) + DONE

    def fail(self, error: RequestError) -> bytes:
        return frame(error_body(error)) + DONE

    def _usage_after(self, event: Event) -> Usage:
        if isinstance(event, Start):
            self._usages[event.choice] = Usage(len(event.prompt_token_ids), event.cached_tokens, 0)
        elif isinstance(event, Token):
            usage = self._usages[event.choice]
            self._usages[event.choice] = Usage(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens + 1)
        return self._usages[event.choice]


def ending(end: End) -> Json:
    return {"finish_reason": end.reason, "stop_reason": end.stop}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
