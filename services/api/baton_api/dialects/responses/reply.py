"""A response and its events. Each block of the answer is one output item."""

import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from baton_api.dialects.blocks import Block, BlockReply
from baton_api.dialects.responses.fields import ResponsesBody
from baton_api.dialects.responses.tools import OWN_TYPES, Toolbox, custom_input
from baton_api.generation.generation import Generation
from baton_api.http.exchange import Exchange, Json
from baton_shared.errors import RequestError

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponseReply(BlockReply):
    def __init__(self, exchange: Exchange, generation: Generation, body: ResponsesBody, toolbox: Toolbox) -> None:
        super().__init__(exchange, generation)
        self._toolbox = toolbox
        self._numbers = count()
        self._item_stem = secrets.token_hex(12)  # A client may use one request id twice.
        self._head: Json = {
            "id": f"resp_{exchange.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model.name,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "tools": [tool for tool in body.tools if tool.type in OWN_TYPES],
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
            "metadata": body.metadata or {},
            "previous_response_id": None,
            "truncation": "disabled",
            "store": False,
            "error": None,
        }

    def whole(self) -> Json:
        return self._head | {
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [self._item(block, self._status_of(block)) for block in self.blocks],
            "usage": self._usage() if self.end else None,
        }

    def on_start(self) -> Iterator[Json]:
        yield self._event("created", response=self.whole())
        yield self._event("in_progress", response=self.whole())

    def on_open(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        if block.kind == "call":
            yield self._event("output_item.added", output_index=block.index, item=item)
        else:
            yield self._event("output_item.added", output_index=block.index, item=item | {"content": []})
            yield self._block_event("content_part.added", block, part=_part(block))

    def on_piece(self, block: Block, piece: str) -> Iterator[Json]:
        if block.kind == "text":
            yield self._block_event("output_text.delta", block, delta=piece, logprobs=[])
        elif block.kind == "reasoning":
            yield self._block_event("reasoning_text.delta", block, delta=piece)
        elif not self._toolbox.origin(block.name).is_custom:  # whose text is known only once its JSON is whole
            yield self._block_event("function_call_arguments.delta", block, delta=piece)

    def on_close(self, block: Block) -> Iterator[Json]:
        item = self._item(block, self._status if self.end else "completed")
        if item["type"] == "custom_tool_call":
            yield self._block_event("custom_tool_call_input.delta", block, delta=item["input"])
            yield self._block_event("custom_tool_call_input.done", block, input=item["input"])
        elif item["type"] == "function_call":
            yield self._block_event("function_call_arguments.done", block, name=item["name"], arguments=block.text)
        else:
            more: Json = {"logprobs": []} if block.kind == "text" else {}
            yield self._block_event(f"{_part(block)['type']}.done", block, text=block.text, **more)
            yield self._block_event("content_part.done", block, part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def on_end(self) -> Iterator[Json]:
        yield self._event(self._status, response=self.whole())

    def on_failure(self, error: RequestError) -> Iterator[Json]:
        # Agents go by the code: they compact a conversation that is too long, and retry after a server's error.
        code = (error.code or "invalid_prompt") if error.status < 500 else "server_error"
        failure = {"status": "failed", "error": {"code": code, "message": error.message}}
        if not self.start:
            yield from self.on_start()
        yield self._event("failed", response=self.whole() | failure)

    @property
    def _status(self) -> str:
        return "in_progress" if not self.end else "incomplete" if self.end.reason == "length" else "completed"

    def _status_of(self, block: Block) -> str:
        return self._status if block is self.blocks[-1] else "completed"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        origin = self._toolbox.origin(block.name)
        item |= {"call_id": block.call_id, "name": origin.name}
        if origin.namespace:
            item["namespace"] = origin.namespace
        if origin.is_custom:
            return item | {"type": "custom_tool_call", "input": custom_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}

    def _item_id(self, block: Block) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._item_stem}{block.index}"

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
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _block_event(self, kind: str, block: Block, **fields: Any) -> Json:
        within = {} if block.kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **within, **fields)


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
