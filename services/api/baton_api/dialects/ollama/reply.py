"""An answer as Ollama's lines of JSON, or as the one object that joins them, and Ollama's form of an error."""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from aiohttp import web

from baton_api.dialects.ollama.fields import OllamaAnswerBody, OllamaChatBody
from baton_api.dialects.openai.logprobs import chat_logprobs
from baton_api.generation.deployment import ServedModel
from baton_api.generation.events import End, Event, Token, new_call_id
from baton_api.generation.generation import Generation
from baton_api.http.exchange import Exchange, Json, json_response
from baton_api.http.streaming import Encoder, EventStream
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import ToolCall

LINES_HEADERS = {"Content-Type": "application/x-ndjson", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def error_response(error: RequestError) -> web.Response:
    return json_response({"error": error.message}, error.status)


def json_line(value: Any) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))


def line_fields(body: OllamaAnswerBody, model: ServedModel, text: str = "", **more: Any) -> Json:
    """What every line has. Those of `more` that are not empty go beside the text."""
    said = {name: value for name, value in more.items() if value}
    content = {"message": {"role": "assistant", "content": text} | said}
    return {
        "model": body.model or model.name,
        "created_at": timestamp(time.time()),
        **(content if isinstance(body, OllamaChatBody) else {"response": text} | said),
        "done": False,
    }


class OllamaReply(Encoder):
    """Tool calls are held back until the answer ends, since Ollama's arrive whole."""

    headers = LINES_HEADERS

    def __init__(self, exchange: Exchange, generation: Generation, body: OllamaAnswerBody) -> None:
        self._exchange = exchange
        self._generation = generation
        self._body = body
        self._calls: list[ToolCall] = []

    async def send(self) -> web.StreamResponse:
        if self._body.stream:
            return await EventStream(self._exchange, self._generation, self).send()
        (answer,) = await self._generation.answers()
        return json_response(self._line(answer.tokens, answer.end.text, answer.tool_calls) | self._ending(answer.end))

    def encode(self, events: list[Event]) -> bytes:
        lines = []
        for event in events:
            if isinstance(event, Token):
                for delta in event.calls:
                    if delta.name is not None:
                        self._calls.append(ToolCall(new_call_id(), delta.name, ""))
                    self._calls[delta.index].arguments += delta.arguments
                if event.text or event.reasoning or event.logprobs:
                    lines.append(self._line([event]))
            elif isinstance(event, End):
                if event.text or self._calls:  # Some clients read no message in the last line.
                    lines.append(self._line([], event.text, self._calls))
                lines.append(self._line([]) | self._ending(event))
        return b"".join(map(json_line, lines))

    def keep_alive(self) -> bytes:
        """A blank line would break most clients."""
        return json_line(self._line([]))

    def finish(self) -> bytes:
        return b""

    def fail(self, error: RequestError) -> bytes:
        return json_line({"error": error.message})

    def _line(self, tokens: Sequence[Token], last_text: str = "", calls: Sequence[ToolCall] = ()) -> Json:
        line = line_fields(
            self._body,
            self._generation.model,
            "".join(token.text for token in tokens) + last_text,
            thinking="".join(token.reasoning for token in tokens),
            tool_calls=_whole_calls(calls),
        )
        if tokens and self._body.logprobs:
            line["logprobs"] = chat_logprobs(tokens, as_ids=False)["content"]
        return line

    def _ending(self, end: End) -> Json:
        stats = self._generation.stats
        usage, stages = stats.usage, stats.stages
        return {
            "done": True,
            "done_reason": "length" if end.reason == "length" else "stop",
            "total_duration": nanoseconds(time.monotonic() - self._exchange.arrived_at),
            "load_duration": nanoseconds(stats.first_engine_seconds),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(stages.prefill),
            "eval_count": usage.completion_tokens,
            "eval_duration": nanoseconds(stages.decode),
        }


def _whole_calls(calls: Sequence[ToolCall]) -> list[Json]:
    """Without one that the token limit has cut short: its arguments are no object, and it must not be run."""
    whole: list[Json] = []
    for call in calls:
        with suppress(msgspec.DecodeError):
            arguments = msgspec.json.decode(call.arguments, type=dict[str, msgspec.Raw])
            # Compact, since a line break within the model's JSON would end the line.
            compact = msgspec.Raw(msgspec.json.format(msgspec.json.encode(arguments), indent=-1))
            whole.append({"id": call.id, "function": {"index": len(whole), "name": call.name, "arguments": compact}})
    return whole
