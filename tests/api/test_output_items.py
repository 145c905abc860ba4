"""An answer with every kind of item, and one that fails half way, as each SDK's own types read them."""

import json
from types import SimpleNamespace

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from baton_api.dialects.anthropic.fields import MessagesBody
from baton_api.dialects.anthropic.reply import MessageReply
from baton_api.dialects.fields import ThinkingConfig
from baton_api.dialects.responses.fields import ResponsesBody
from baton_api.dialects.responses.reply import ResponseReply, response_head
from baton_api.dialects.responses.tools import Toolbox
from baton_api.generation.events import End, Start, Token
from baton_api.generation.request import SamplingOptions
from baton_shared.errors import RequestError
from baton_shared.messages.detok import CallDelta
from tests.api.conversations import chat_of, turns_of

EVENTS = [
    Start(0, [1, 2, 3], 2, 0, None),
    Token(0, 0, "", reasoning="Think"),
    Token(0, 0, "So", reasoning="."),
    Token(0, 0, ""),
    Token(0, 0, ":", calls=[CallDelta(0, "paint", '{"a"')]),
    Token(0, 0, "", calls=[CallDelta(0, None, ": 1}"), CallDelta(1, "wait", "{")]),
    Token(0, 0, "Done", calls=[CallDelta(1, None, "}")]),
    End(0, "stop", awaits_tool_results=True),
]
EXCHANGE = SimpleNamespace(response_id=lambda prefix: f"{prefix}1")
MODEL = SimpleNamespace(
    name="m", deployment=SimpleNamespace(sampling_defaults=SimpleNamespace(fill=lambda options: {}))
)
GENERATION = SimpleNamespace(model=MODEL, request=SimpleNamespace(sampling=SamplingOptions()))


def decode(frames):
    pairs = [frame.split("\n") for frame in frames.decode().strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [f"event: {event['type']}" for event in events] == [name for name, _ in pairs]
    return events


def response_reply(**fields):
    body = ResponsesBody(input="hi", **fields)
    return ResponseReply(EXCHANGE, body, Toolbox(body), response_head("resp_1", GENERATION, body, Toolbox(body), False))


def message_reply(**fields):
    return MessageReply(EXCHANGE, "m", MessagesBody(messages=[], max_tokens=9, **fields))


def test_a_response_has_each_item_in_turn():
    reply = response_reply()
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(decode(reply.encode(EVENTS) + reply.finish()))
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in events:
        state.handle_event(event)
    thought, lead, paint, wait, last = output = events[-1].response.output
    assert output == [event.item for event in events if event.type == "response.output_item.done"]
    assert [item.content[0].text for item in (thought, lead, last)] == ["Think.", "So:", "Done"]
    assert [(call.name, call.arguments) for call in (paint, wait)] == [("paint", '{"a": 1}'), ("wait", "{}")]
    assert events[-1].response.usage.output_tokens_details.reasoning_tokens == 2


def test_a_message_opens_and_closes_each_block_in_turn():
    reply = message_reply()
    events = TypeAdapter(list[RawMessageStreamEvent]).validate_python(decode(reply.encode(EVENTS) + reply.finish()))
    edges = [(each.type, each.index) for each in events if each.type in ("content_block_start", "content_block_stop")]
    assert edges == [(f"content_block_{edge}", index) for index in range(5) for edge in ("start", "stop")]
    message = Message.model_validate(reply.whole())
    thought, lead, paint, wait, last = message.content
    assert (thought.thinking, lead.text, paint.input, wait.input, last.text) == ("Think.", "So:", {"a": 1}, {}, "Done")
    assert (message.stop_reason, message.usage.input_tokens, message.usage.cache_read_input_tokens) == (
        "tool_use",
        1,
        2,
    )


@pytest.mark.parametrize("count", [0, 3])
def test_a_failure_within_a_stream_is_its_last_event(count):
    response, error = response_reply(), RequestError("No engine.", status=503)
    events = decode(response.encode(EVENTS[:count]) + response.fail(error))
    first, *_, last = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert (first.type, last.type, last.response.error.code) == ("response.created", "response.failed", "server_error")
    (last,) = decode(message_reply().fail(error))
    assert last["error"] == {"type": "overloaded_error", "message": "No engine."}


def test_reasoning_that_is_not_shown_comes_back_with_the_next_request():
    reply = message_reply(thinking=ThinkingConfig("adaptive", display="omitted"))
    deltas = [event["delta"] for event in decode(reply.encode(EVENTS)) if event.get("index") == 0 and "delta" in event]
    thought = reply.whole()["content"][0]
    assert deltas == [{"type": "signature_delta", "signature": thought["signature"]}] and not thought["thinking"]
    assert chat_of(messages=[{"role": "assistant", "content": [thought]}]).turns[0].reasoning == "Think."

    reply = response_reply(include=["reasoning.encrypted_content"])
    reply.encode(EVENTS)
    packed = reply.whole()["output"][0]["encrypted_content"]
    assert turns_of(input=[{"type": "reasoning", "encrypted_content": packed}])[0].reasoning == "Think."
