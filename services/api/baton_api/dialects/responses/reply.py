"""A response and its events."""

import secrets
import time
from collections.abc import Iterator
from functools import cached_property
from hashlib import blake2b
from itertools import count
from typing import Any

from msgspec.structs import asdict

from baton_api.dialects.conversation import pack_reasoning
from baton_api.dialects.items import ItemReply, OutputItem
from baton_api.dialects.openai.errors import error_message
from baton_api.dialects.openai.logprobs import chat_logprobs
from baton_api.dialects.responses.entries import ID_PREFIX
from baton_api.dialects.responses.fields import ResponsesBody
from baton_api.dialects.responses.tools import Toolbox, custom_input
from baton_api.generation.events import Token
from baton_api.generation.generation import Generation
from baton_api.http.exchange import Exchange, Json
from baton_shared.errors import RequestError

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponseReply(ItemReply):
    def __init__(self, exchange: Exchange, body: ResponsesBody, toolbox: Toolbox, head: Json) -> None:
        super().__init__(exchange, body)
        self.body = body
        self.head = head
        self.error: RequestError | None = None
        self.is_announced = False
        self._toolbox = toolbox
        self._sequence_numbers = count()
        # Only a stored response's id is unique. The others have the request's, which a client may use twice.
        self._item_id_stem = head["id"].removeprefix(ID_PREFIX) if head["store"] else secrets.token_hex(12)
        # These are filled only if the request has logprobs.
        self._tokens: list[Token] = []
        self._tokens_in_deltas = 0  # The later ones have not released any text yet.
        self._logprobs_by_item: dict[int, list[Json]] = {}

    def whole(self) -> Json:
        status = self.status
        last_status = "incomplete" if status in ("failed", "cancelled") else status
        return self.head | {
            "status": status,
            "error": _describe_error(self.error) if self.error else None,
            "completed_at": self.ended_at if status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(item, last_status if item is self.items[-1] else "completed") for item in self.items],
            "usage": self._usage() if self.end else None,
            **self._raw_messages(),
        }

    def on_start(self) -> Iterator[Json]:
        if not self.is_announced:
            yield from self.on_silence()

    def on_silence(self) -> Iterator[Json]:
        """Codex gives up on a stream that has no events for a while, and a comment does not count as one."""
        if not self.is_announced:
            self.is_announced = True
            yield self.event("created", response=self.whole())
        yield self.event("in_progress", response=self.whole())

    def on_token(self, token: Token) -> Iterator[Json]:
        if token.logprobs:
            self._tokens.append(token)
            if self.body.stream:  # The last event repeats them all.
                self.exchange.ticket.hold_tokens(1, self.body.top_logprobs)
        yield from super().on_token(token)

    def on_open(self, item: OutputItem) -> Iterator[Json]:
        fields = self._item(item, "in_progress")
        if item.kind == "call":
            yield self.event("output_item.added", output_index=item.index, item=fields)
        else:
            yield self.event("output_item.added", output_index=item.index, item=fields | {"content": []})
            yield self._item_event("content_part.added", item, part=self._part(item))

    def on_delta(self, item: OutputItem, delta: str) -> Iterator[Json]:
        tokens, self._tokens_in_deltas = self._tokens[self._tokens_in_deltas :], len(self._tokens)
        if item.kind == "text":
            logprobs = self._logprobs(tokens)
            self._logprobs_by_item.setdefault(item.index, []).extend(logprobs)
            yield self._item_event("output_text.delta", item, delta=delta, logprobs=logprobs)
        elif item.kind == "reasoning":
            yield self._item_event("reasoning_text.delta", item, delta=delta)
        elif not self._toolbox.origin(item.tool_name).is_custom:  # A custom tool's text waits until its JSON is whole.
            yield self._item_event("function_call_arguments.delta", item, delta=delta)

    def on_close(self, item: OutputItem) -> Iterator[Json]:
        fields = self._item(item, self.status if self.end else "completed")
        if fields["type"] == "custom_tool_call":
            yield self._item_event("custom_tool_call_input.delta", item, delta=fields["input"])
            yield self._item_event("custom_tool_call_input.done", item, input=fields["input"])
        elif fields["type"] == "function_call":
            yield self._item_event("function_call_arguments.done", item, name=fields["name"], arguments=item.text)
        else:
            part = self._part(item)
            more: Json = {"logprobs": part["logprobs"]} if item.kind == "text" else {}
            yield self._item_event(f"{part['type']}.done", item, text=item.text, **more)
            yield self._item_event("content_part.done", item, part=part)
        yield self.event("output_item.done", output_index=item.index, item=fields)

    def last_events(self) -> Iterator[Json]:
        yield self.event(self.status, response=self.whole())

    def on_failure(self, error: RequestError) -> Iterator[Json]:
        yield from self.on_start()
        self.error = error
        yield from self.last_events()

    def call_id(self, index: int) -> str:
        return f"call_{blake2b(f'{self._item_id_stem}{index}'.encode(), digest_size=12).hexdigest()}"

    @cached_property
    def ended_at(self) -> int:
        return int(time.time())

    @property
    def status(self) -> str:
        if self.error:
            return "failed"
        if self.end is None:
            return "in_progress"
        return "incomplete" if self.end.reason == "length" else "completed"

    def _item(self, item: OutputItem, status: str) -> Json:
        fields: Json = {"id": self._item_id(item), "status": status}
        if item.kind == "text":
            return fields | {"type": "message", "role": "assistant", "content": [self._part(item)]}
        if item.kind == "reasoning":
            if item.text and "reasoning.encrypted_content" in self.body.include:  # Some clients send only this back.
                fields["encrypted_content"] = pack_reasoning(item.text)
            return fields | {"type": "reasoning", "summary": [], "content": [self._part(item)]}
        origin = self._toolbox.origin(item.tool_name)
        fields |= {"call_id": item.call_id, "name": origin.name}
        if origin.namespace:
            fields["namespace"] = origin.namespace
        if origin.is_custom:
            return fields | {"type": "custom_tool_call", "input": custom_input(item.text)}
        return fields | {"type": "function_call", "arguments": item.text}

    def _item_id(self, item: OutputItem) -> str:
        return f"{ID_PREFIXES[item.kind]}_{self._item_id_stem}{item.index}"

    def _part(self, item: OutputItem) -> Json:
        if item.kind == "reasoning":
            return {"type": "reasoning_text", "text": item.text}
        logprobs = self._logprobs_by_item.get(item.index, [])
        return {"type": "output_text", "text": item.text, "annotations": [], "logprobs": logprobs}

    def _logprobs(self, tokens: list[Token]) -> list[Json]:
        if not self.body.wants_logprobs:
            return []
        return list(chat_logprobs(tokens, self.body.tokens_as_ids(self.exchange.server.settings))["content"])

    def _raw_messages(self) -> Json:
        if not (self.end and self.start and self.start.echo):
            return {"input_messages": None, "output_messages": None}
        utf8 = b"".join(token.logprobs.chosen.utf8 for token in self._tokens if token.logprobs)
        answer = utf8.decode(errors="replace")
        return {
            "input_messages": [_raw_message(self.start.echo.text, self.start.prompt_token_ids)],
            "output_messages": [_raw_message(answer, [token.id for token in self._tokens])],
        }

    def _usage(self) -> Json:
        assert self.start
        return {
            "input_tokens": len(self.start.prompt_token_ids),
            "input_tokens_details": {"cached_tokens": self.start.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": len(self.start.prompt_token_ids) + self.output_tokens,
        }

    def event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}

    def _item_event(self, kind: str, item: OutputItem, **fields: Any) -> Json:
        within = {} if item.kind == "call" else {"content_index": 0}
        return self.event(kind, item_id=self._item_id(item), output_index=item.index, **within, **fields)


def response_head(
    response_id: str, generation: Generation, body: ResponsesBody, toolbox: Toolbox, is_stored: bool
) -> Json:
    """The fields that do not change while the answer grows. The Open Responses schema requires every one."""
    options = generation.request.sampling
    sampling = generation.model.deployment.sampling_defaults.fill(options)
    text_format = body.text_format
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": generation.model.name,
        "instructions": body.instructions,
        "max_output_tokens": sampling.get("max_tokens"),
        "temperature": sampling.get("temperature", 1.0),
        "top_p": sampling.get("top_p", 1.0),
        "presence_penalty": options.presence_penalty,
        "frequency_penalty": options.frequency_penalty,
        "top_logprobs": body.top_logprobs,
        "tools": toolbox.describe(),
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "max_tool_calls": body.max_tool_calls,
        "text": {"format": asdict(text_format) if text_format.type == "json_schema" else text_format},
        "reasoning": {"effort": body.effort, "summary": None},
        "metadata": body.metadata,
        "safety_identifier": body.safety_identifier,
        "prompt_cache_key": body.prompt_cache_key,
        "previous_response_id": body.previous_response_id,
        "truncation": "disabled",
        "service_tier": "default",
        "background": body.background,
        "store": is_stored,
    }


def _describe_error(error: RequestError) -> Json:
    """Agents go by the code: they compact a conversation that is too long, and retry after a server's error."""
    code = (error.code or "invalid_prompt") if error.status < 500 else "server_error"
    return {"code": code, "message": error_message(error)}


def _raw_message(text: str, token_ids: list[int]) -> Json:
    return {"type": "raw_message_tokens", "message": text, "tokens": token_ids}
