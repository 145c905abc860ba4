"""A message, its events and its errors. Each item of the answer is one content block."""

from collections.abc import Iterator
from typing import Any

import msgspec
from aiohttp import web

from baton_api.dialects.anthropic.fields import MessagesBody
from baton_api.dialects.conversation import pack_reasoning
from baton_api.dialects.items import ItemReply, OutputItem
from baton_api.dialects.openai.errors import error_message
from baton_api.http.exchange import Exchange, Json, json_response
from baton_shared.errors import RequestError

# By an item's kind: the type of its deltas, and the field that holds their text.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: RequestError) -> Json:
    kind = ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": error_message(error)}}


def error_response(error: RequestError) -> web.Response:
    return json_response(error_body(error), error.status)


class MessageReply(ItemReply):
    """With `thinking.display: "omitted"`, reasoning travels in `signature`, so that it is back in the next request."""

    def __init__(self, exchange: Exchange, model_name: str, body: MessagesBody) -> None:
        super().__init__(exchange, body)
        self._model_name = model_name
        self._omits_thinking = body.thinking_config is not None and body.thinking_config.display == "omitted"

    def whole(self) -> Json:
        return {
            "id": self.exchange.response_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": list(map(self._content_block, self.items)),
            **self._ending(),
            "usage": self._usage(),
        }

    def on_start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def on_open(self, item: OutputItem) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": item.index, "content_block": self._content_block(item)}

    def on_delta(self, item: OutputItem, delta: str) -> Iterator[Json]:
        if not self._is_omitted(item):
            yield _delta_event(item, *DELTAS[item.kind], delta)

    def on_close(self, item: OutputItem) -> Iterator[Json]:
        if self._is_omitted(item):
            yield _delta_event(item, "signature_delta", "signature", pack_reasoning(item.text))
        yield {"type": "content_block_stop", "index": item.index}

    def last_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def on_silence(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def on_failure(self, error: RequestError) -> Iterator[Json]:
        yield error_body(error)

    def _is_omitted(self, item: OutputItem) -> bool:
        return item.kind == "reasoning" and self._omits_thinking

    def _content_block(self, item: OutputItem) -> Json:
        if item.kind == "text":
            return {"type": "text", "text": item.text}
        if item.kind == "call":
            return {"type": "tool_use", "id": item.call_id, "name": item.tool_name, "input": _tool_input(item.text)}
        if self._omits_thinking and item.text:
            return {"type": "thinking", "thinking": "", "signature": pack_reasoning(item.text)}
        return {"type": "thinking", "thinking": item.text, "signature": ""}

    def _ending(self) -> Json:
        end = self.end
        if end is None:
            return {"stop_reason": None, "stop_sequence": None}
        if isinstance(end.stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop}
        if end.reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        return {"stop_reason": "tool_use" if end.awaits_tool_results else "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        """The three kinds of input tokens add up to the prompt."""
        assert self.start
        return {
            "input_tokens": len(self.start.prompt_token_ids) - self.start.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self.start.cached_tokens,
            "output_tokens": self.output_tokens,
        }


def _delta_event(item: OutputItem, kind: str, field: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": item.index, "delta": {"type": kind, field: text}}


def _tool_input(arguments: str) -> Json:
    """Empty for a call that has only begun, or that `max_tokens` cut short."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, Any])
    except (msgspec.MsgspecError, RecursionError):
        return {}
