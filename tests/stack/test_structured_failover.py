"""A structured answer and a tool call are the same whether or not a worker dies under them."""

import json
import os
import signal
from itertools import islice

import pytest
from jsonschema import validate

COLOURS = {"type": "array", "items": {"enum": ["red", "blue", "grün"]}, "minItems": 30, "maxItems": 30}
SCHEMA = {"type": "object", "properties": {"coats": COLOURS}, "required": ["coats"], "additionalProperties": False}
STRUCTURED = {"response_format": {"type": "json_schema", "json_schema": {"name": "coats", "schema": SCHEMA}}}
CALLING = {
    "tools": [{"type": "function", "function": {"name": "paint", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "paint"}},
}


def begin(stack):
    client, messages = stack.client(), [{"role": "user", "content": "Paint it."}]
    return [
        client.chat.completions.create(model=stack.model, messages=messages, seed=1, stream=True, **fields)
        for fields in (STRUCTURED, CALLING)
    ]


def pieces(chunks):
    """What each chunk says, but for a call's id, which is drawn anew."""
    for choice in (chunk.choices[0] for chunk in chunks):
        call = choice.delta.tool_calls[0].function if choice.delta.tool_calls else None
        yield (call.arguments if call else choice.delta.content or "", call and call.name, choice.finish_reason)


@pytest.fixture(scope="module")
def undisturbed(tiny_stack):
    answers = [list(pieces(stream)) for stream in begin(tiny_stack)]
    for answer in answers:
        validate(json.loads("".join(text for text, _, _ in answer)), SCHEMA)
    assert [answer[-1][2] for answer in answers] == ["stop", "tool_calls"]
    return answers


def test_both_survive_a_killed_engine_and_a_killed_detok_unchanged(disposable_stack, undisturbed):
    stack = disposable_stack
    victims, resumes = [stack.replicas(service)[0]["pid"] for service in ("engine", "detok")], stack.resumes
    with stack.slowed():
        streams, heads = list(map(pieces, begin(stack))), [[], []]
        for victim in victims:
            for head, stream in zip(heads, streams, strict=True):
                head += islice(stream, 8)
            os.kill(victim, signal.SIGKILL)
    assert [head + list(stream) for head, stream in zip(heads, streams, strict=True)] == undisturbed
    stack.wait_until_replaced(victims)
    assert stack.resumes >= resumes + len(streams)
