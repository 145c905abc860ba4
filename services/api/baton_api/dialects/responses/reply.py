"""A response and its events."""

import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from msgspec.structs import asdict

from baton_api.dialects.conversation import pack_reasoning
from baton_api.dialects.items import ItemReply, OutputItem
from baton_api.dialects.openai.errors import error_message
from baton_api.dialects.openai.logprobs import chat_logprobs
from baton_api.dialects.responses.fields import ResponsesBody
from baton_api.dialects.responses.tools import Toolbox, custom_input
from baton_api.generation.events import Token
from baton_api.generation.generation import Generation
from baton_api.http.exchange import Exchange, Json
from baton_shared.errors import RequestError

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponseReply(ItemReply):
    def __init__(self, exchange: Exchange, generation: Generation, body: ResponsesBody, toolbox: Toolbox) -> None:
        super().__init__(exchange, generation, body)
        self._body = body
        self._toolbox = toolbox
        self._head = _head(exchange.response_id("resp_"), generation, body, toolbox)
        self._sequence_numbers = count()
        self._item_id_stem = secrets.token_hex(12)  # The request's id will not do, since a client may use one twice.
        self._is_announced = False
        # These are filled only if the request has logprobs.
        self._tokens: list[Token] = []
        self._tokens_in_deltas = 0  # The later ones have not released any text yet.
        self._logprobs_by_item: dict[int, list[Json]] = {}

    def whole(self) -> Json:
        return self._head | {
            "status": self._status,
            "completed_at": int(time.time()) if self._status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [
                self._item(item, self._status if item is self.items[-1] else "completed") for item in self.items
            ],
            "usage": self._usage() if self.end else None,
            **self._raw_messages(),
        }

    def on_start(self) -> Iterator[Json]:
        if not self._is_announced:
            yield from self.on_silence()

    def on_silence(self) -> Iterator[Json]:
        """Codex gives up on a stream that has no events for a while, and a comment does not count as one."""
        if not self._is_announced:
            self._is_announced = True
            yield self._event("created", response=self.whole())
        yield self._event("in_progress", response=self.whole())

    def on_token(self, token: Token) -> Iterator[Json]:
        if token.logprobs:
            self._tokens.append(token)
            if self._body.stream:  # The last event repeats them all.
                self.exchange.ticket.hold_tokens(1, self._body.top_logprobs)
        yield from super().on_token(token)

    def on_open(self, item: OutputItem) -> Iterator[Json]:
        fields = self._item(item, "in_progress")
        if item.kind == "call":
            yield self._event("output_item.added", output_index=item.index, item=fields)
        else:
            yield self._event("output_item.added", output_index=item.index, item=fields | {"content": []})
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
        fields = self._item(item, self._status if self.end else "completed")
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
        yield self._event("output_item.done", output_index=item.index, item=fields)

    def on_end(self) -> Iterator[Json]:
        yield self._event(self._status, response=self.whole())

    def on_failure(self, error: RequestError) -> Iterator[Json]:
        # Agents go by the code: they compact a conversation that is too long, and retry after a server's error.
        code = (error.code or "invalid_prompt") if error.status < 500 else "server_error"
        failure = {"status": "failed", "error": {"code": code, "message": error_message(error)}}
        yield from self.on_start()
        yield self._event("failed", response=self.whole() | failure)

    @property
    def _status(self) -> str:
        if self.end is None:
            return "in_progress"
        return "incomplete" if self.end.reason == "length" else "completed"

    def _item(self, item: OutputItem, status: str) -> Json:
        fields: Json = {"id": self._item_id(item), "status": status}
        if item.kind == "text":
            return fields | {"type": "message", "role": "assistant", "content": [self._part(item)]}
        if item.kind == "reasoning":
            if item.text and "reasoning.encrypted_content" in self._body.include:  # Some clients send only this back.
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
        if not self._body.wants_logprobs:
            return []
        return list(chat_logprobs(tokens, self._body.tokens_as_ids(self.exchange.server.settings))["content"])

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

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}

    def _item_event(self, kind: str, item: OutputItem, **fields: Any) -> Json:
        within = {} if item.kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=self._item_id(item), output_index=item.index, **within, **fields)


def _head(response_id: str, generation: Generation, body: ResponsesBody, toolbox: Toolbox) -> Json:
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
        "previous_response_id": None,
        "truncation": "disabled",
        "service_tier": "default",
        "background": False,
        "store": False,
        "error": None,
    }


def _raw_message(text: str, token_ids: list[int]) -> Json:
    return {"type": "raw_message_tokens", "message": text, "tokens": token_ids}
