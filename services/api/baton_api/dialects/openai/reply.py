"""What chat's and completions' responses have in common, streamed or whole."""

import time
from abc import abstractmethod

from aiohttp import web

from baton_api.dialects.fields import GenerationBody, StreamOptions
from baton_api.dialects.openai.errors import error_body
from baton_api.generation.events import Answer, End, Event, Start, Token
from baton_api.generation.generation import Generation
from baton_api.generation.stats import Usage
from baton_api.http.exchange import Exchange, Json, json_response
from baton_api.http.streaming import EventStream, SseEncoder, sse_event
from baton_shared.errors import RequestError

DONE = b"data: [DONE]\n\n"


class ChoicesReply(SseEncoder):
    """Wraps choices in a response, or in one chunk for each token. A subclass says how a choice looks.

    vLLM's own fields are null when they are unused, because OpenAI's client raises on one that is absent.
    """

    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(self, exchange: Exchange, generation: Generation, body: GenerationBody) -> None:
        settings, options = exchange.server.settings, body.stream_options or StreamOptions()
        self.request = generation.request
        self.body = body
        self.tokens_as_ids = body.tokens_as_ids(settings)
        self._exchange = exchange
        self._generation = generation
        self._envelope: Json = {
            "id": exchange.response_id(f"{self.id_prefix}-"),
            "object": self.chunk_object if body.stream else self.response_object,
            "created": int(time.time()),
            "model": generation.model.name,
            "system_fingerprint": "baton",  # TGI's clients require one.
        }
        self._usage_at_end = settings.enable_force_include_usage or options.include_usage
        self._usage_in_each_chunk = settings.enable_force_include_usage or (
            options.continuous_usage_stats and options.include_usage is not False
        )
        self._chunk_envelope = self._envelope | {"usage": None} if self._usage_at_end else self._envelope
        self._usage_by_choice: dict[int, Usage] = {}

    @abstractmethod
    def response_fields(self, answers: list[Answer]) -> Json:
        """The response's fields, other than its envelope and usage."""

    @abstractmethod
    def start_chunk(self, start: Start) -> Json | None:
        """The first chunk's fields, other than its envelope and usage. None sends no such chunk."""

    @abstractmethod
    def chunk_choice(self, event: Token | End) -> Json:
        """The choice in one token's chunk. An `End` has a chunk of its own only if no token comes with it."""

    def finish_fields(self, end: End) -> Json:
        return {"finish_reason": end.reason, "stop_reason": end.stop}

    async def send(self) -> web.StreamResponse:
        if self.body.stream:
            return await EventStream(self._exchange, self._generation, self).send()
        fields = self.response_fields(await self._generation.answers())
        usage = _usage(self._generation.stats.usage)
        return json_response(
            self._envelope | fields | {"usage": usage, "service_tier": None, "kv_transfer_params": None}
        )

    def encode(self, events: list[Event]) -> bytes:
        """As in vLLM, `finish_reason` is in the chunk of a choice's last token."""
        chunks: list[Json] = []
        previous: Event | None = None
        for event in events:
            if isinstance(event, Token):
                self._add_chunk(chunks, event, {"choices": [self.chunk_choice(event)]})
            elif isinstance(event, Start):
                self._add_chunk(chunks, event, self.start_chunk(event))
            else:
                if not (isinstance(previous, Token) and previous.choice == event.choice):
                    self._add_chunk(chunks, event, {"choices": [self.chunk_choice(event)]})
                chunks[-1]["choices"][0] |= self.finish_fields(event)
            previous = event
        return b"".join(map(sse_event, chunks))

    def finish(self) -> bytes:
        if not self._usage_at_end:
            return DONE
        return sse_event(self._envelope | {"choices": [], "usage": _usage(self._generation.stats.usage)}) + DONE

    def fail(self, error: RequestError) -> bytes:
        return sse_event(error_body(error)) + DONE

    def _add_chunk(self, chunks: list[Json], event: Event, fields: Json | None) -> None:
        usage = self._usage_after(event) if self._usage_in_each_chunk else None
        if fields:
            chunk = self._chunk_envelope | fields
            if usage:
                chunk["usage"] = _usage(usage)
            chunks.append(chunk)

    def _usage_after(self, event: Event) -> Usage:
        usages = self._usage_by_choice
        if isinstance(event, Start):
            usages[event.choice] = Usage(len(event.prompt_token_ids), event.cached_tokens, 0)
        elif isinstance(event, Token):
            usage = usages[event.choice]
            usages[event.choice] = Usage(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens + 1)
        return usages[event.choice]


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
