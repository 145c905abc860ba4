"""POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator
from typing import Any

import msgspec
from aiohttp import web

from baton_api.dialects.anthropic.conversation import to_chat
from baton_api.dialects.anthropic.errors import error_body
from baton_api.dialects.anthropic.fields import CountBody, MessagesBody
from baton_api.dialects.blocks import Block, BlockReply
from baton_api.dialects.json_text import json_text
from baton_api.generation.generation import Generation
from baton_api.generation.request import Request
from baton_api.http.exchange import Exchange, Json, json_response
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Constraint

# By a block's kind: the type of its deltas, and their field.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


async def create(exchange: Exchange) -> web.StreamResponse:
    """Answer a conversation."""
    body = await exchange.read(MessagesBody)
    wanted = (body.output_config and body.output_config.format) or body.output_format
    schema = json_text(wanted.schema) if wanted else None
    request = Request(
        inputs=[to_chat(body)],
        sampling=body,
        stop=body.stop_sequences,
        cache_salt=body.cache_salt,
        constraint=Constraint("json_schema", schema, "output_config.format") if schema else None,
        stream=body.stream,
        input_param="messages",
    )
    generation = exchange.generate(await exchange.find_model(body.model), request)
    return await MessageReply(exchange, generation, not body.thinking or body.thinking.display != "omitted").send()


async def count_tokens(exchange: Exchange) -> web.Response:
    """Count the tokens of a conversation's prompt."""
    body = await exchange.read(CountBody)
    model = await exchange.find_model(body.model)
    token_ids = await model.tokenize(to_chat(body))
    return json_response({"input_tokens": len(token_ids)})


class MessageReply(BlockReply):
    def __init__(self, exchange: Exchange, generation: Generation, shows_thinking: bool) -> None:
        super().__init__(exchange, generation)
        self._shows_thinking = shows_thinking

    def whole(self) -> Json:
        return {
            "id": f"msg_{self.exchange.id}",
            "type": "message",
            "role": "assistant",
            "model": self.generation.model.name,
            "content": list(map(self._content, self.blocks)),
            **self._ending(),
            "usage": self._usage(),
        }

    def on_start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def on_open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def on_piece(self, block: Block, piece: str) -> Iterator[Json]:
        kind, key = DELTAS[block.kind]
        if block.kind != "reasoning" or self._shows_thinking:
            yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}

    def on_close(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def on_end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def on_failure(self, error: RequestError) -> Iterator[Json]:
        yield error_body(error)

    def _content(self, block: Block) -> Json:
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _tool_input(block.text)}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text if self._shows_thinking else "", "signature": ""}
        return {"type": "text", "text": block.text}

    def _ending(self) -> Json:
        end = self.end
        if end and isinstance(end.stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop}
        reason = end and ("max_tokens" if end.reason == "length" else "tool_use" if end.called else "end_turn")
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """The three kinds of input tokens add up to the prompt."""
        assert self.start
        return {
            "input_tokens": len(self.start.prompt_token_ids) - self.start.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self.start.cached_tokens,
            "output_tokens": self.output_tokens,
        }


def _tool_input(arguments: str) -> Json:
    """Empty for a call that has only begun, or that `max_tokens` cut short."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, Any])
    except (msgspec.MsgspecError, RecursionError):
        return {}
