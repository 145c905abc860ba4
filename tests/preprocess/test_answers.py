"""The grammars that preprocess writes, as the engine follows them and as detok then reads what they let through."""

import json
import random

import pytest

from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Chat, Constraint, Text, Tool, ToolCall
from tests.support.answers import MARKER_KINDS, Model, marker_folder
from tests.support.prompts import say
from tests.support.schemas import FLAG, TEXT, record
from tests.support.tool_templates import TOOL_TEMPLATES

ASK = [say("user", "Go")]
TOOLS = [Tool("set", "Sets.", json.dumps(record(on=FLAG))), Tool("set_all")]
STRICT = [Tool("set", None, TOOLS[0].parameters, strict=True), Tool("any", None, '{"not": {}}')]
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


def test_with_tools_and_a_constraint_the_answer_is_one_or_the_other(plain):
    model, rng = Model(plain), random.Random(0)
    prepared = model.prepare(Chat(ASK, tools=TOOLS), constraint=YES_OR_NO)
    answers = [model.random_answer(prepared, rng) for _ in range(30)]
    assert {(content, bool(calls)) for _, content, calls in answers} == {("yes", False), ("no", False), ("", True)}


def test_a_schemas_size_is_counted_in_its_own_characters(plain):
    schema = json.dumps(FLAG | {"description": "模" * 200_000}, ensure_ascii=False)
    assert Model(plain).prepare(Text("a"), constraint=Constraint("json_schema", schema, "field")).grammar


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(3000)}}
BAD_CONSTRAINTS = [
    ("json_schema", '{"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}', "uniqueItems"),
    ("json_schema", '{"type": "string", "format": "colour"}', "format"),
    ("json_schema", '{"$ref": "other.json"}', r"\$ref"),
    ("json_schema", '{"minimum": 2, "maximum": 1, "type": "integer"}', "minimum"),
    ("json_schema", "{", "not JSON"),
    ("json_schema", "[]", "must be an object"),
    ("json_schema", '{"items": ' * 100 + "{}" + "}" * 100, "nested"),
    ("json_schema", "[" * 100_000, "nested"),
    ("json_schema", json.dumps(CHAIN), "too many"),
    ("regex", "(?=a)", "look-around"),
    ("regex", "a" * 300_000, "at most"),
    ("choice", "[]", "at least one"),
    ("grammar", "root := 1", "neither Lark"),
    ("grammar", "start: missing", "missing"),
    ("grammar", "start: <|nothing|>", "nothing"),
    ("grammar", "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(9000)), "at most"),
]


@pytest.mark.parametrize(("kind", "text", "reason"), BAD_CONSTRAINTS, ids=[row[2] for row in BAD_CONSTRAINTS])
def test_a_bad_constraint_is_refused_with_its_reason(plain, kind, text, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        Model(plain).prepare(Text("a"), constraint=Constraint(kind, text, "field"))
    assert (refusal.value.status, refusal.value.param) == (400, "field")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [Tool('a"b')]}, "tools[0]"),
        ({"tools": [Tool("a"), Tool("a")]}, "tools[1]"),
        ({"tools": STRICT, "tool_choice": "required"}, "tools[1]"),
        ({"tools": [Tool(f"t{n}") for n in range(513)]}, "tools"),
        ({"tools": [Tool(f"t{n}", None, "{}" + " " * 99_999, strict=True) for n in range(11)]}, "tools"),
        ({"tools": TOOLS, "named_tool": "other"}, "tool_choice"),
    ],
)
def test_bad_tools_are_refused_by_place(plain, fields, param):
    with pytest.raises(RequestError) as refusal:
        Model(plain).prepare(Chat(ASK, **fields))
    assert refusal.value.param == param
