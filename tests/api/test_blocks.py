"""An answer with every kind of block, and one that fails half way, as each SDK's own types read them."""

import json
from types import SimpleNamespace

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from baton_api.dialects.anthropic.messages import MessageReply
from baton_api.dialects.responses.fields import ResponsesBody
from baton_api.dialects.responses.reply import ResponseReply
from baton_api.dialects.responses.tools import Toolbox
from baton_api.generation.events import End, Start, Token
from baton_shared.errors import RequestError
from baton_shared.messages.detok import CallDelta

EVENTS = [
    Start(0, [1, 2, 3], 2, 0, None),
    Token(0, 0, "", reasoning="Think"),
    Token(0, 0, "So", reasoning="."),
    Token(0, 0, ""),
    Token(0, 0, ":", calls=[CallDelta(0, "paint", '{"a"')]),
    Token(0, 0, "", calls=[CallDelta(0, None, ": 1}"), CallDelta(1, "wait", "{")]),
    Token(0, 0, "Done", calls=[CallDelta(1, None, "}")]),
    End(0, "stop", called=True),
]
EXCHANGE, GENERATION = SimpleNamespace(id="1"), SimpleNamespace(model=SimpleNamespace(name="m"), request=None)


def decode(frames):
    pairs = [frame.split("\n") for frame in frames.decode().strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [f"event: {event['type']}" for event in events] == [name for name, _ in pairs]
    return events


@pytest.fixture
def response():
    body = ResponsesBody(input="hi")
    return ResponseReply(EXCHANGE, GENERATION, body, Toolbox(body))


def test_a_response_has_an_item_for_each_block(response):
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(decode(response.encode(EVENTS)))
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in events:
        state.handle_event(event)
    thought, lead, paint, wait, last = output = events[-1].response.output
    assert output == [event.item for event in events if event.type == "response.output_item.done"]
    assert [item.content[0].text for item in (thought, lead, last)] == ["Think.", "So:", "Done"]
    assert [(call.name, call.arguments) for call in (paint, wait)] == [("paint", '{"a": 1}'), ("wait", "{}")]
    assert events[-1].response.usage.output_tokens_details.reasoning_tokens == 2


def test_a_message_opens_and_closes_each_block_in_turn():
    reply = MessageReply(EXCHANGE, GENERATION, shows_thinking=True)
    events = TypeAdapter(list[RawMessageStreamEvent]).validate_python(decode(reply.encode(EVENTS)))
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
def test_a_failure_within_a_stream_is_its_last_event(response, count):
    error = RequestError("No engine.", status=503)
    events = decode(response.encode(EVENTS[:count]) + response.fail(error))
    first, *_, last = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert (first.type, last.type, last.response.error.code) == ("response.created", "response.failed", "server_error")
    (last,) = decode(MessageReply(EXCHANGE, GENERATION, True).fail(error))
    assert last["error"] == {"type": "overloaded_error", "message": "No engine."}
