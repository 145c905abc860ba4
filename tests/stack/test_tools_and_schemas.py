"""A random model has no will of its own, so whatever form its answers have, a grammar gave it to them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from jsonschema import Draft202012Validator as Validator
from pydantic import BaseModel

from tests.support.checkpoints import CHAT_TEMPLATE, tiny_checkpoint
from tests.support.schemas import FLAG, SCHEMAS, WHOLE, record
from tests.support.stack import Stack

ASK = [{"role": "user", "content": "Paint it."}]
COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}
PAINT = {"type": "function", "function": {"name": "paint", "description": "Paints.", "parameters": COLOUR}}
WAIT = {"type": "function", "function": {"name": "wait"}}
THINKING = "<think>{% if not enable_thinking %}</think>{% endif %}"
FLAG_IN_TAGS = {
    "type": "structural_tag",
    "format": {"type": "tag", "begin": "<a>", "content": {"type": "json_schema", "json_schema": FLAG}, "end": "</a>"},
}


class Paint(BaseModel):
    colour: Literal["red", "blue"]
    glossy: bool


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    model = tiny_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)
    with Stack(model, "--chat-template", CHAT_TEMPLATE + THINKING) as stack:
        yield stack


@pytest.fixture(scope="module")
def client(stack):
    return stack.client()


@pytest.fixture(scope="module")
def ask(stack, client):
    def ask(messages=ASK, max_tokens=1000, **fields):
        fields = {"seed": 1, "temperature": 1} | fields
        stream = fields.pop("stream", False)
        return client.chat.completions.create(
            model=stack.model, messages=messages, max_tokens=max_tokens, stream=stream, extra_body=fields
        )

    return ask


def token(stack, text):
    (token_id,) = stack.request("/tokenize", {"prompt": text, "add_special_tokens": False})[1]["tokens"]
    return str(token_id)


def as_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_a_named_tool_is_called_with_json_text_and_a_new_id(ask):
    named = {"type": "function", "function": {"name": "paint"}}
    choices = ask(tools=[WAIT, PAINT], tool_choice=named, n=3).choices
    for choice in choices:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "paint")
        assert json.loads(call.function.arguments) in ({"colour": "red"}, {"colour": "blue"})
    assert len({choice.message.tool_calls[0].id for choice in choices}) == 3


def test_streamed_calls_start_with_index_id_and_name_and_join_to_the_whole_ones(stack, ask):
    def both_ways(seed):
        fields = {"tools": [WAIT, PAINT], "tool_choice": "required", "seed": seed}
        chunks, calls = [chunk.choices[0] for chunk in ask(stream=True, **fields)], []
        for delta in (delta for chunk in chunks for delta in chunk.delta.tool_calls or ()):
            if delta.index == len(calls):
                assert delta.id and delta.type == "function"
                calls.append([delta.function.name, ""])
            else:
                assert delta.id is None and delta.function.name is None
            calls[delta.index][1] += delta.function.arguments
        whole = ask(**fields).choices[0]
        assert calls == [[call.function.name, call.function.arguments] for call in whole.message.tool_calls]
        assert chunks[-1].finish_reason == whole.finish_reason == "tool_calls"
        assert not any(chunk.delta.content for chunk in chunks)
        return [json.loads(arguments) for _, arguments in calls]

    assert any(len(both_ways(seed)) > 1 for seed in range(40))


def test_parallel_calls_can_be_turned_off(ask):
    choices = ask(tools=[WAIT, PAINT], tool_choice="required", parallel_tool_calls=False, n=8).choices
    assert [len(choice.message.tool_calls) for choice in choices] == [1] * 8


def test_a_call_that_is_cut_short_ends_with_length_and_is_accepted_back(ask):
    choice = ask(tools=[PAINT], tool_choice="required", max_tokens=45).choices[0]
    assert choice.finish_reason == "length"
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "cut"}
    assert ask([*ASK, choice.message, result], max_tokens=1, tools=[PAINT]).choices


def test_a_call_that_is_cut_before_its_name_leaves_no_markup_in_the_content(ask):
    choice = ask(tools=[PAINT], tool_choice="required", max_tokens=1).choices[0]
    assert choice.finish_reason == "length" and not choice.message.content and not choice.message.tool_calls


def test_a_closing_turn_that_forbids_calls_has_the_prompt_of_one_that_allows_them(ask):
    auto, none = (ask(tools=[PAINT], tool_choice=it, max_tokens=1, return_token_ids=True) for it in ("auto", "none"))
    assert none.prompt_token_ids == auto.prompt_token_ids and none.usage.prompt_tokens_details.cached_tokens > 0


def test_a_nullable_number_may_be_null(stack, ask):
    fields = {"response_format": as_schema(WHOLE | {"nullable": True}), "logit_bias": {token(stack, "n"): 100}}
    assert ask(**fields).choices[0].message.content == "null"


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_tools_and_a_call_without_content_reach_a_template_that_knows_neither(stack, ask, content):
    call = {"id": "c1", "type": "function", "function": {"name": "paint", "arguments": '{"colour":"teal"}'}}
    turns = [{"role": "assistant", "tool_calls": [call]} | content, {"role": "tool", "content": "done"}]
    ids = ask([*ASK, *turns], max_tokens=1, tools=[PAINT], return_token_ids=True).prompt_token_ids
    prompt = stack.request("/detokenize", {"tokens": ids})[1]["prompt"]
    assert "Paints." in prompt and '{"colour": "teal"}' in prompt and "done" in prompt
    assert stack.request("/tokenize", {"messages": [*ASK, *turns], "tools": [PAINT]})[1]["tokens"] == ids


def test_the_client_parses_an_answer_and_a_streamed_call_into_pydantic_models(stack, client):
    common = {"model": stack.model, "messages": ASK, "seed": 2}
    assert isinstance(client.chat.completions.parse(response_format=Paint, **common).choices[0].message.parsed, Paint)
    tools = [openai.pydantic_function_tool(Paint)]
    with client.chat.completions.stream(tools=tools, tool_choice="required", **common) as stream:
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert calls and all(isinstance(call.function.parsed_arguments, Paint) for call in calls)


@pytest.mark.parametrize("blank", ["\n", " "])
def test_white_space_in_json_is_bounded(stack, ask, blank):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema |= {"additionalProperties": False, "x-guidance": {"whitespace_flexible": True}}
    fields = {"response_format": as_schema(schema), "logit_bias": {token(stack, blank): 20}, "temperature": 0}
    choice = ask(max_tokens=128, **fields).choices[0]
    assert choice.finish_reason == "stop" and isinstance(json.loads(choice.message.content)["ok"], bool)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"response_format": as_schema({"type": "string", "pattern": "(["})}, "pattern"),
        ({"response_format": as_schema({"$ref": "#/nothing"})}, "$ref"),
        ({"response_format": as_schema({"not": {"const": 1}})}, '"not"'),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "not both"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [{"type": "retrieval"}]}, "tools[0]"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name_before_any_event(stack, fields, named):
    status, body = stack.request("/v1/chat/completions", {"messages": ASK, "stream": True} | fields)
    assert status == 400 and named in body["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r" [0-9]{3}-é"}, r" \d{3}-é"),
        ({"structured_outputs": {"choice": ["yes", 'no "way"']}}, 'yes|no "way"'),
        ({"guided_grammar": 'root ::= "a" [bc] [bc]?'}, "a[bc]{1,2}"),
        ({"structured_outputs": {"grammar": 'start: "(" start ")" | "x"'}}, r"\(*x\)*"),
        ({"guided_json": '{"const": [1]}'}, r"\[\s*1\s*\]"),
        ({"structured_outputs": {"json": record(a=FLAG), "disable_any_whitespace": True}}, '{"a":(true|false)}'),
        ({"response_format": FLAG_IN_TAGS}, "<a>(true|false)</a>"),
        ({"structured_outputs": {"structural_tag": json.dumps(FLAG_IN_TAGS)}}, "<a>(true|false)</a>"),
    ],
)
def test_each_kind_of_constraint_holds_for_chat_text_and_ids(stack, ask, fields, pattern):
    assert re.fullmatch(pattern, ask(**fields).choices[0].message.content)
    for prompt in ("one", [5, 6]):
        body = stack.request("/v1/completions", {"prompt": prompt, "max_tokens": 200, "seed": 0} | fields)[1]
        assert re.fullmatch(pattern, body["choices"][0]["text"])


def test_reasoning_that_the_template_opened_comes_back_apart_from_the_content(stack, ask):
    fields = {"reasoning_effort": "low", "allowed_token_ids": [int(token(stack, "a"))], "max_tokens": 5}
    message = ask(**fields).choices[0].message
    assert (message.reasoning, message.content) == ("aaaaa", "")
    deltas = [chunk.choices[0].delta for chunk in ask(stream=True, **fields)]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == "aaaaa"
    assert ask(**fields | {"reasoning_effort": "none"}).choices[0].message.content == "aaaaa"
    assert ask(include_reasoning=False, **fields).choices[0].message.reasoning is None


def test_a_greedy_answer_under_a_schema_is_the_same_beside_a_sampled_one(ask):
    requests = [{"response_format": as_schema(COLOUR), "temperature": 0}, {"seed": 5}]

    def text(fields):
        return ask(max_tokens=60, **fields).choices[0].message.content

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(text, requests)) == list(map(text, requests))


@pytest.mark.full
@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_sampled_answers_all_validate(stack, ask, schema):
    closers = {token(stack, closer): 4 for closer in '"]},'}  # or a random model would seldom end a string
    for choice in ask(response_format=as_schema(schema), n=10, max_tokens=3000, logit_bias=closers).choices:
        assert choice.finish_reason == "stop"
        Validator(schema, format_checker=Validator.FORMAT_CHECKER).validate(json.loads(choice.message.content))


def test_a_thinking_budget_ends_the_reasoning_in_every_dialect(stack, ask):
    def reasoning(**fields):
        message = ask(max_tokens=30, think=True, ignore_eos=True, **fields).choices[0].message
        return message.reasoning, bool(message.content)

    (short, has_content), (unlimited, _) = reasoning(thinking_token_budget=5), reasoning(thinking_token_budget=-1)
    assert has_content and unlimited.startswith(short) and 0 < len(short) < len(unlimited) / 2
    assert reasoning(reasoning={"max_tokens": 5}) == (short, True)
    body = {"messages": ASK, "max_tokens": 30, "seed": 1, "thinking": {"type": "enabled", "budget_tokens": 5}}
    assert stack.request("/v1/messages", body)[1]["content"][0]["thinking"] == short
    ids = stack.request("/tokenize", {"prompt": "<think>"})[1]["tokens"]
    for prompt in ("<think>", ids):
        body = {"prompt": prompt, "thinking_token_budget": 0, "skip_special_tokens": False}
        assert stack.request("/v1/completions", body)[1]["choices"][0]["text"].startswith("</think>")
