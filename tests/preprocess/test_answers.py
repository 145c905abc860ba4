"""The grammars that preprocess writes, as the engine follows them and as detok then reads what they let through."""

import json
import random
import re

import pytest

from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, Constraint, Tool, ToolCall
from tests.support.answers import MARKER_KINDS, Model, marker_folder
from tests.support.prompts import say
from tests.support.schemas import FLAG, TEXT, record
from tests.support.tool_templates import TOOL_TEMPLATES

ASK = [say("user", "Go")]
TOOLS = [Tool("set", "Sets.", json.dumps(record(on=FLAG))), Tool("set_all")]
STRICT = [Tool("set", None, TOOLS[0].parameters, strict=True), Tool("any", None, '{"not": {}}')]
UNENFORCEABLE = json.dumps(record(a={"type": "string", "pattern": r"(a)\1", "not": {"const": "a"}, "required": True}))
YES_OR_NO = Constraint("choice", '["yes", "no"]', "guided_choice")


@pytest.fixture(params=MARKER_KINDS)
def folder(request, tmp_path):
    return marker_folder(tmp_path, request.param)


@pytest.fixture
def plain(tmp_path):
    return marker_folder(tmp_path)


def test_the_xml_parser_is_told_which_parameters_are_strings(plain):
    schema = record(a=TEXT, b={"anyOf": [TEXT, {"type": "null"}]}, c=FLAG, d={"$ref": "#/$defs/d"}, e={"$ref": "#"})
    tool = Tool("f", None, json.dumps(schema | {"$defs": {"d": {"enum": ["1", "2"]}}}))
    markup = Model(plain, chat_template=TOOL_TEMPLATES["qwen xml"]).prepare(Chat(ASK, tools=[tool])).markup
    assert markup.tools == {"f": {"a": "string", "b": "string or null", "d": "string"}}


def test_a_template_without_tools_gets_them_and_their_history_as_text(plain):
    calls = [ToolCall("1", "set", '{"on":true}'), ToolCall("2", "set_all", "")]
    turns = [*ASK, say("assistant", tool_calls=calls), say("tool", "one"), say("tool", "two"), say("user", "Thanks")]
    model = Model(plain)
    prompt = model.prompt(Chat(turns, tools=TOOLS))
    assert all(text in prompt for text in ("Sets.", '{"name": "set", "arguments": {"on": true}}', "\none\n", "\ntwo\n"))
    assert [turn.split("\n")[0] for turn in prompt.split("<|im_start|>")[1:]] == ["user", "assistant"] * 2


@pytest.mark.parametrize("template", [None, TOOL_TEMPLATES["hermes"]])
def test_tools_that_may_not_be_called_stay_in_the_prompt_unless_the_server_excludes_them(plain, template):
    no_calls = Chat(ASK, tools=TOOLS, tool_choice="none")
    model = Model(plain, chat_template=template)
    assert model.ids(no_calls) == model.ids(Chat(ASK, tools=TOOLS))
    assert model.prepare(no_calls).markup == model.prepare(Chat(ASK)).markup
    model = Model(plain, chat_template=template, markup={"exclude_tools_when_tool_choice_none": True})
    assert model.prepare(no_calls) == model.prepare(Chat(ASK))


@pytest.mark.parametrize(("style", "banned"), [("hermes", ["<tool_call>"]), ("harmony", []), ("llama3", [])])
def test_when_no_tool_may_be_called_the_token_that_only_starts_calls_is_banned(tmp_path, style, banned):
    model = Model(marker_folder(tmp_path, "tokens"), chat_template=TOOL_TEMPLATES[style])
    words = model.prepare(Chat(ASK, tools=TOOLS, tool_choice="none")).bad_words_token_ids
    assert [model.tokenizer.vocabulary.decode(word) for word in words] == banned
    assert not model.prepare(Chat(ASK, tools=TOOLS)).bad_words_token_ids


def test_text_may_precede_the_call_of_a_strict_tool(folder):
    model = Model(folder, chat_template=TOOL_TEMPLATES["hermes"])
    prepared = model.prepare(Chat(ASK, tools=STRICT))
    call = 'So\n<tool_call>\n{{"name": "set", "arguments": {}}}\n</tool_call>'.format
    assert model.answer(prepared, call('{"on": true}')) == ("", "So", [("set", '{"on": true}')])
    assert model.answer(prepared, call('{"on": 1}')) is None


@pytest.mark.parametrize(
    ("opening", "allowed", "refused"),
    [
        ("<think>\n", {"Hm, no</think>\n\nyes": "Hm, no"}, ["yes", "Hm</think>maybe"]),
        ("", {"<think>Hm</think>yes": "Hm", "yes": ""}, ["Hm</think>yes"]),
        ("<think>\n\n</think>\n\n", {"yes": ""}, ["<think>Hm</think>yes"]),
    ],
)
def test_reasoning_may_precede_a_constrained_answer_as_the_template_says(folder, opening, allowed, refused):
    model = Model(folder, chat_template=TOOL_TEMPLATES["hermes"])
    prepared = model.prepare(Chat(ASK, template_kwargs={"opening": opening}), constraint=YES_OR_NO)
    assert [model.answer(prepared, text) for text in allowed] == [(why, "yes", []) for why in allowed.values()]
    assert not any(model.answer(prepared, text) for text in refused)


@pytest.mark.parametrize("style", ["hermes", "qwen xml", "gemma4"])
def test_a_tool_that_is_not_strict_is_held_to_as_much_of_its_schema_as_can_be_enforced(plain, style):
    email = json.dumps(record(a=TEXT | {"pattern": r"^(?!\.)[a-z.]+@[a-z]+$"}))
    tools = [Tool("odd", None, UNENFORCEABLE), Tool("mail", None, email), Tool("mail_again", None, email, strict=True)]
    model, rng = Model(plain, chat_template=TOOL_TEMPLATES[style]), random.Random(0)
    prepared = model.prepare(Chat(ASK, tools=tools, tool_choice="required"))
    calls = [(name, json.loads(text)["a"]) for _ in range(12) for name, text in model.random_answer(prepared, rng)[2]]
    assert {name for name, _ in calls} == {"odd", "mail", "mail_again"}
    assert all(re.fullmatch("(?s).*" if name == "odd" else "[a-z][a-z.]*@[a-z]+", value) for name, value in calls)


def test_with_tools_and_a_constraint_the_answer_is_one_or_the_other(plain):
    model, rng = Model(plain), random.Random(0)
    prepared = model.prepare(Chat(ASK, tools=TOOLS), constraint=YES_OR_NO)
    answers = [model.random_answer(prepared, rng) for _ in range(30)]
    assert {(content, bool(calls)) for _, content, calls in answers} == {("yes", False), ("no", False), ("", True)}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [Tool('a"b')]}, "tools[0]"),
        ({"tools": [Tool("a"), Tool("a")]}, "tools[1]"),
        ({"tools": [TOOLS[0], Tool("any", None, UNENFORCEABLE, strict=True)]}, "tools[1]"),
        ({"tools": [Tool(f"t{n}") for n in range(513)]}, "tools"),
        ({"tools": [Tool(f"t{n}", None, "{}" + " " * 99_999, strict=True) for n in range(11)]}, "tools"),
        ({"tools": TOOLS, "named_tool": "other"}, "tool_choice"),
    ],
)
def test_bad_tools_are_refused_by_place(plain, fields, param):
    with pytest.raises(RequestError) as refusal:
        Model(plain).prepare(Chat(ASK, **fields))
    assert refusal.value.param == param


def test_the_prompts_of_a_batch_share_one_grammar_and_another_constraint_gets_its_own(plain):
    model, chats = Model(plain), [Chat([say("user", text)]) for text in ("One", "Two")]
    first, second = (model.prepare(chat, constraint=YES_OR_NO).grammar for chat in chats)
    assert first is second
    assert "maybe" in model.prepare(chats[0], constraint=Constraint("choice", '["maybe"]', "guided_choice")).grammar
