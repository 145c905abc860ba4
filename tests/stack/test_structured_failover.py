"""A structured answer and a tool call are the same whether or not a worker dies under them."""

import json
import os
import signal
from itertools import islice

import pytest
from jsonschema import validate

from tests.support.stack import Stack, wait_for

COLOURS = {"type": "array", "items": {"enum": ["red", "blue", "grün"]}, "minItems": 150, "maxItems": 150}
SCHEMA = {"type": "object", "properties": {"coats": COLOURS}, "required": ["coats"], "additionalProperties": False}
STRUCTURED = {"response_format": {"type": "json_schema", "json_schema": {"name": "coats", "schema": SCHEMA}}}
CALLING = {
    "tools": [{"type": "function", "function": {"name": "paint", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "paint"}},
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    from tests.support.checkpoints import tiny_checkpoint

    with Stack(tiny_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)) as stack:
        yield stack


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
def undisturbed(stack):
    answers = [list(pieces(stream)) for stream in begin(stack)]
    for answer in answers:
        validate(json.loads("".join(text for text, _, _ in answer)), SCHEMA)
    assert [answer[-1][2] for answer in answers] == ["stop", "tool_calls"]
    return answers


@pytest.mark.parametrize("service", ["engine", "detok"])
def test_both_survive_a_killed_worker_unchanged(stack, undisturbed, service):
    def generated():
        return stack.request("/status")[1]["replicas"][0]["generated_tokens"]

    def killed_in_mid_answer():
        before, streams = generated(), list(map(pieces, begin(stack)))
        heads = [list(islice(stream, 80)) for stream in streams]
        os.kill(stack.replicas(service)[0]["pid"], signal.SIGKILL)
        in_time = generated() - before < min(map(len, undisturbed)) - 2
        assert [head + list(stream) for head, stream in zip(heads, streams, strict=True)] == undisturbed
        stack.wait_until_healthy()
        return in_time

    wait_for(killed_in_mid_answer, "a death that comes before either answer's end")
