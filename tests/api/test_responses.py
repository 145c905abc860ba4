"""The Responses API, through OpenAI's client and in the shapes that Codex sends."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from baton_shared.messages.preprocess import MediaPart, TextPart, ToolCall, Turn, unreadable
from tests.api.conversations import turns_of

COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}
PAINT = {"type": "function", "name": "paint", "description": "Paints.", "parameters": COLOUR, "strict": False}
SHELL = {"type": "custom", "name": "shell", "format": {"type": "grammar", "syntax": "regex", "definition": 'ls "[ab]"'}}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "+"'}}
STUDIO = {"type": "namespace", "name": "mcp__studio__", "description": "The studio.", "tools": [PAINT]}
CODEX = {
    "instructions": "You are a coding agent.",
    "tools": [SHELL, PATCH, STUDIO, {"type": "web_search", "external_web_access": False}],
    "parallel_tool_calls": False,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a-thread",
    "text": {"verbosity": "low"},
    "extra_body": {"seed": 1, "client_metadata": {"x-codex-installation-id": "1"}},
    "max_output_tokens": 200,
}


class Paint(BaseModel):
    colour: Literal["red", "blue"]


@pytest.fixture(scope="module")
def responses(tiny_stack):
    return tiny_stack.client(_strict_response_validation=True).responses


@pytest.fixture(scope="module")
def options(tiny_stack):
    return {"model": tiny_stack.model, "input": "Paint it.", "max_output_tokens": 16, "extra_body": {"seed": 1}}


def test_a_response_is_the_chat_answer_whole_or_streamed(tiny_stack, responses, options):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Paint it."}]
    chat = tiny_stack.request("/v1/chat/completions", {"messages": messages, "max_tokens": 16, "seed": 1})[1]
    events = list(responses.create(instructions="Be brief.", stream=True, **options))
    for response in (responses.create(instructions="Be brief.", **options), events[-1].response):
        assert response.output_text == chat["choices"][0]["message"]["content"]
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert response.usage.total_tokens == chat["usage"]["total_tokens"]
    assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == response.output_text
    assert [each.sequence_number for each in events] == list(range(len(events)))
    counted = responses.input_tokens.count(model=tiny_stack.model, input=messages)
    assert counted.input_tokens == chat["usage"]["prompt_tokens"]


def test_an_answer_is_parsed_into_a_model_whole_or_streamed(responses, options):
    asked = options | {"text_format": Paint, "max_output_tokens": 200}
    with responses.stream(**asked) as stream:
        assert stream.get_final_response().output_parsed == responses.parse(**asked).output_parsed is not None


def test_a_function_is_called_and_its_output_is_taken_back(responses, options):
    asked = options | {"tools": [PAINT], "max_output_tokens": 200}
    with responses.stream(tool_choice={"type": "function", "name": "paint"}, **asked) as stream:
        pieces = [each.delta for each in stream if each.type == "response.function_call_arguments.delta"]
        response = stream.get_final_response()
    (call,) = response.output
    assert (response.status, call.name, call.arguments) == ("completed", "paint", "".join(pieces))
    Paint(**json.loads(call.arguments))
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "Done."}
    history = [{"role": "user", "content": "Paint it."}, call, output]
    assert responses.create(**asked | {"input": history}).usage.input_tokens > response.usage.input_tokens


def test_codexs_custom_tool_gets_plain_text(tiny_stack, responses, options):
    asked = options | CODEX | {"tool_choice": {"type": "custom", "name": "shell"}}
    events = list(responses.create(stream=True, **asked))
    (call,) = [each.item for each in events if each.type == "response.output_item.done"]
    assert (call.type, call.name) == ("custom_tool_call", "shell")
    assert call.input in ('ls "a"', 'ls "b"')
    assert "".join(each.delta for each in events if each.type == "response.custom_tool_call_input.delta") == call.input
    responses.create(**asked)
    assert tiny_stack.log.count("Skipping the hosted tool web_search") == 1


def test_codexs_namespaced_tool_comes_back_under_its_namespace(responses, options):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "paint"}]}
    (call,) = responses.create(**options | CODEX | {"tool_choice": choice}).output
    assert (call.type, call.namespace, call.name) == ("function_call", "mcp__studio__", "paint")


def test_items_become_turns():
    image = {"type": "input_image", "image_url": "data:;base64,AAAA", "detail": "low"}
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Ask first."}]},
        {"role": "user", "content": [image]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "web_search_call", "status": "completed"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        {"type": "function_call", "call_id": "a", "name": "paint", "namespace": "mcp__studio__", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+\n"},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "Painted."}]},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Patched."},
    ]
    calls = [ToolCall("a", "mcp__studio__paint", "{}"), ToolCall("b", "patch", '{"input":"+\\n"}')]
    assert turns_of(instructions="Be brief.", input=items) == [
        Turn("system", [TextPart("Be brief."), TextPart("Ask first.")]),
        Turn("user", [MediaPart("image", "data:;base64,AAAA", "input[1].content[0]", low_detail=True)]),
        Turn("assistant", [TextPart("On it.")], reasoning="Hm.", tool_calls=calls),
        Turn("tool", [TextPart("Painted.")], tool_call_id="a"),
        Turn("tool", [TextPart("Patched.")], tool_call_id="b"),
    ]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"previous_response_id": "resp_1"}, "No response resp_1 is stored"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]}, "input_file"),
        ({"background": True, "store": False}, "must be stored"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice"),
    ],
)
def test_what_is_not_stored_or_needs_a_hosted_service_is_refused_by_name(responses, options, change, words):
    with pytest.raises(openai.BadRequestError, match=words):
        responses.create(stream=True, **options | change)


def test_codexs_messages_between_agents_are_shown_and_hosted_items_are_skipped():
    items = [
        {
            "type": "agent_message",
            "author": "/root",
            "recipient": "/a",
            "content": [{"type": "input_text", "text": "Go."}],
        },
        {"type": "mcp_call", "name": "search", "arguments": "{}", "output": "Found."},
        {"type": "mcp_list_tools", "tools": [{"name": "search"}]},
        {"type": "code_interpreter_call", "outputs": [], "summary": 5},
        {"type": "computer_call_output", "call_id": "c", "output": {"type": "computer_screenshot"}},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_file", "file_data": "AAAA"}]},
    ]
    assert turns_of(input=items) == [
        Turn("user", [TextPart("Message from /root:"), TextPart("Go.")]),
        Turn("tool", [unreadable("content of the type input_file")], tool_call_id="a"),
    ]


def test_a_response_has_every_field_of_the_open_responses_schema_with_the_values_used(tiny_stack):
    body = {"input": "hi", "max_output_tokens": 1, "top_p": 0.5, "prompt_cache_key": "a", "request_id": "mine"}
    body["store"] = False
    response = tiny_stack.request("/v1/responses", body | {"tools": [{"type": "function", "name": "wait"}]})[1]
    expected = {"id": "resp_mine", "temperature": 1.0, "top_p": 0.5, "presence_penalty": 0, "frequency_penalty": 0}
    expected |= {"top_logprobs": 0, "background": False, "service_tier": "default", "prompt_cache_key": "a"}
    expected |= dict.fromkeys(["completed_at", "max_tool_calls", "safety_identifier"])
    expected["tools"] = [{"type": "function", "name": "wait", "description": None, "parameters": None, "strict": False}]
    assert {name: response[name] for name in expected} == expected


def test_logprobs_and_raw_messages_are_those_of_chat(tiny_stack, responses, options):
    extra = {"seed": 1, "structured_outputs": {"regex": "[a-z]{12}"}}
    body = {"messages": [{"role": "user", "content": "Paint it."}], "logprobs": True, "top_logprobs": 2} | extra
    chat = tiny_stack.request("/v1/chat/completions", body | {"return_token_ids": True})[1]
    asked = options | {"top_logprobs": 2, "include": ["message.output_text.logprobs"]}
    response = responses.create(**asked | {"extra_body": extra | {"enable_response_messages": True}})
    *scored, _end = chat["choices"][0]["logprobs"]["content"]
    assert [each.model_dump() for each in response.output[0].content[0].logprobs] == scored
    assert response.completed_at >= response.created_at
    assert response.input_messages[0]["tokens"] == chat["prompt_token_ids"]
    assert response.output_messages[0]["message"] == response.output_text + "<|im_end|>"
    events = responses.create(stream=True, **asked | {"extra_body": extra})
    deltas = [each for each in events if each.type == "response.output_text.delta"]
    assert [entry.logprob for each in deltas for entry in each.logprobs] == [each["logprob"] for each in scored]
