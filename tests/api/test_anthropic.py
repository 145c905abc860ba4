"""The Messages API, through Anthropic's client and in the shapes that Claude Code sends."""

import re
from typing import Literal

import anthropic
import pytest
from pydantic import BaseModel

from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import MediaPart, TextPart, ToolCall, Turn, unreadable
from tests.api.conversations import chat_of
from tests.support.stack import PATIENCE

ASK = [{"role": "user", "content": "Paint it."}]
COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}
PAINT = {"name": "paint", "description": "Paints.", "input_schema": COLOUR}
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


class Paint(BaseModel):
    colour: Literal["red", "blue"]


@pytest.fixture(scope="module")
def client(tiny_stack):
    return anthropic.Anthropic(base_url=tiny_stack.url, api_key="unused", max_retries=0, timeout=PATIENCE)


@pytest.fixture(scope="module")
def options(tiny_stack):
    return {"model": tiny_stack.model, "messages": ASK, "max_tokens": 12, "extra_body": {"seed": 1}}


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_is_the_chat_answer_whole_or_streamed(tiny_stack, client, options):
    messages = [{"role": "system", "content": "Be brief."}, *ASK]
    chat = tiny_stack.request("/v1/chat/completions", {"messages": messages, "max_tokens": 12, "seed": 1})[1]
    with client.messages.stream(system="Be brief.", **options) as stream:
        streamed = stream.get_final_message()
    for message in (client.messages.create(system="Be brief.", **options), streamed):
        assert [block.text for block in message.content] == [chat["choices"][0]["message"]["content"]]
        assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 12)
        assert prompt_tokens(message) == chat["usage"]["prompt_tokens"]
    counted = client.messages.count_tokens(model=tiny_stack.model, system="Be brief.", messages=ASK)
    assert counted.input_tokens == chat["usage"]["prompt_tokens"]


def test_a_stop_sequence_is_named_and_left_out(client, options):
    text = client.messages.create(**options).content[0].text
    stop = next(letter for letter in text[1:] if letter.isascii() and letter != text[0])
    message = client.messages.create(stop_sequences=[stop], **options)
    assert (message.content[0].text, message.stop_reason) == (text.partition(stop)[0], "stop_sequence")
    assert message.stop_sequence == stop


@pytest.mark.parametrize(
    "choice", [{"type": "tool", "name": "paint"}, {"type": "any", "disable_parallel_tool_use": True}]
)
def test_a_tool_is_called_and_its_result_is_taken_back(client, options, choice):
    asked = options | {"tools": [PAINT], "tool_choice": choice, "max_tokens": 200}
    message = client.messages.create(**asked)
    with client.messages.stream(**asked) as stream:
        assert stream.get_final_message().content[0].input == message.content[0].input
    (call,) = message.content
    assert (message.stop_reason, call.name) == ("tool_use", "paint")
    Paint(**call.input)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Done."}
    history = [*ASK, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert prompt_tokens(client.messages.create(**options | {"tools": [PAINT], "messages": history})) > prompt_tokens(
        message
    )


def test_an_answer_is_parsed_into_a_model(client, options):
    assert client.messages.parse(output_format=Paint, **options | {"max_tokens": 200}).parsed_output.colour in (
        "red",
        "blue",
    )


def test_claude_codes_next_turn_finds_all_of_the_last_in_the_cache(tiny_stack, client, options):
    def turn(billing, messages):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch={billing};"},
            {"type": "text", "text": "You are a coding agent.", **CACHED},
        ]
        return client.beta.messages.create(
            **options | {"messages": messages},
            system=system,
            tools=[PAINT | CACHED, {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}],
            metadata={"user_id": "someone"},
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            betas=["claude-code-20250219"],
        )

    def step(number):
        use = {"type": "tool_use", "id": f"toolu_{number}", "name": "paint", "input": {"colour": "red"}}
        return [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Red.", "signature": ""}, use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use["id"], "content": "Done."}]},
            {"role": "system", "content": [{"type": "text", "text": f"{9 - number} tokens left", **CACHED}]},
        ]

    first, second = turn("1a2b3", ASK + step(1)), turn("9f8e7", ASK + step(1) + step(2))
    assert second.usage.cache_read_input_tokens > prompt_tokens(first) - 32  # The cache holds whole blocks.
    assert "Skipping the tool web_search_20250305" in tiny_stack.log


def test_blocks_become_turns():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    messages = [
        {"role": "user", "content": "Look."},
        {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "https://a.example/b.png"}}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "shoot", "input": {}}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "t", "content": [image], "is_error": True}],
        },
        {"role": "assistant", "content": "I see"},
    ]
    chat = chat_of(system="x-anthropic-billing-header: cch=1;\nBe brief.", messages=messages)
    shot = MediaPart("image", "data:;base64,AAAA", "messages[3].content[0].content[0]")
    assert chat.turns == [
        Turn("system", [TextPart("Be brief.")]),
        Turn("user", [TextPart("Look."), MediaPart("image", "https://a.example/b.png", "messages[1].content[0]")]),
        Turn("assistant", [], tool_calls=[ToolCall("t", "shoot", "{}")]),
        Turn("tool", [TextPart("Error:"), shot], tool_call_id="t"),
        Turn("assistant", [TextPart("I see")]),
    ]
    assert chat.continue_final_message


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"model": "claude"}, anthropic.NotFoundError, "claude"),
        ({"system": "x" * 5000}, anthropic.BadRequestError, "^prompt is too long"),
        ({"tool_choice": {"type": "tool", "name": "fly"}}, anthropic.BadRequestError, "fly"),
        ({"extra_body": {"mcp_servers": [{}]}}, anthropic.BadRequestError, "mcp_servers"),
    ],
)
def test_a_refusal_comes_before_any_event_in_anthropics_shape(client, options, change, error, words):
    with pytest.raises(error) as refusal:
        client.messages.create(stream=True, **options | change)
    assert refusal.value.body["type"] == "error"
    assert re.search(words, refusal.value.body["error"]["message"])


def test_a_history_with_anthropics_own_blocks_or_a_tools_pdf_is_accepted():
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
    found = {
        "type": "search_result",
        "source": "a.example",
        "title": "A",
        "content": [{"type": "text", "text": "Red."}],
    }
    said = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "paint"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"type": "web_search_result", "url": "a"}]},
        {"type": "code_execution_tool_result", "tool_use_id": "c", "content": {"type": "result", "stdout": "4"}},
        {"type": "a_later_invention"},
        {"type": "compaction", "content": "We paint."},
        {"type": "tool_use", "id": "t", "name": "read", "input": {}},
    ]
    result = {"type": "tool_result", "tool_use_id": "t", "content": [pdf, found]}
    messages = [{"role": "assistant", "content": said}, {"role": "user", "content": [result, pdf]}]
    assert chat_of(messages=messages).turns == [
        Turn("assistant", [TextPart("We paint.")], tool_calls=[ToolCall("t", "read", "{}")]),
        Turn("tool", [unreadable("a PDF"), *map(TextPart, ("A", "a.example", "Red."))], tool_call_id="t"),
        Turn("user", [unreadable("a PDF")]),
    ]
    for role, block in (("user", pdf), ("user", {"type": "video"})):
        with pytest.raises(RequestError, match=r"messages\[0\]\.content\[0\]: .* not supported"):
            chat_of(messages=[{"role": role, "content": [block]}])
