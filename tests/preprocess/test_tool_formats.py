"""Each format is recognised from its template, parsed however it is cut, and enforced by its grammar."""

import json
import random
from functools import cache

import pytest
from jsonschema import Draft202012Validator as Validator
from tokenizers import Tokenizer

from baton_shared import markup_formats as formats
from baton_shared.messages.preprocess import Chat, Constraint, Tool, ToolCall
from tests.support.answers import MARKER_KINDS, Model, marker_folder
from tests.support.checkpoints import END_TOKEN_ID
from tests.support.detok_jobs import random_cuts
from tests.support.prompts import say
from tests.support.schemas import FLAG, SCHEMAS, TEXT, WHOLE, array, record
from tests.support.tokenizer_folders import mistral_folder
from tests.support.tool_templates import ARGUMENTS, TOOL_TEMPLATES, chatml

FORMATS = {
    "hermes": formats.HERMES,
    "qwen xml": formats.QWEN_XML,
    "llama3": formats.LLAMA3,
    "mistral": formats.MISTRAL,
    "mistral named": formats.MISTRAL_NAMED,
    "gemma4": formats.GEMMA4,
    "harmony": formats.HARMONY,
    "glm45": formats.GLM45,
    "glm47": formats.GLM47,
    "deepseek v3": formats.DEEPSEEK_V3,
    "deepseek v31": formats.DEEPSEEK_V31,
    "deepseek v32": formats.DEEPSEEK_V32,
    "deepseek v4": formats.DEEPSEEK_V4,
    "kimi": formats.KIMI_K2,
    "minimax": formats.MINIMAX_M2,
    "lfm2": formats.LFM2,
    "glimmer": formats.MUSE_GLIMMER,
}
ONE_CALL = {"llama3", "harmony"}  # their templates take no more in a turn

ASK = [say("user", "Go")]
EDIT = record(
    text=TEXT,
    line=WHOLE,
    dry=FLAG,
    mode={"enum": ["1", "a b"]},
    note={"anyOf": [TEXT, {"type": "null"}]},
    ranges=array({"$ref": "#/$defs/range"}),
) | {"required": ["line", "text"], "$defs": {"range": record(name=TEXT, to=WHOLE)}}
TOOLS = [Tool("edit", "Edits.", json.dumps(EDIT)), Tool("edit_all")]
# Not in the schema's order, with strings that look like other values and with text that looks like markup.
VALUES = {
    "dry": True,
    "line": -12,
    "mode": "1",
    "note": None,
    "ranges": [{"name": "7", "to": 7}],
    "text": ' é\n"<b>" it\'s {a: [\\n]}, </para\n',
}
CALLS = [("edit", VALUES), ("edit_all", {})]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {kind: marker_folder(tmp_path_factory.mktemp("markers"), kind) for kind in MARKER_KINDS}
    return cache(lambda style, kind: Model(folders[kind], chat_template=TOOL_TEMPLATES.get(style, style)))


@pytest.fixture(params=["text", pytest.param("tokens", marks=pytest.mark.full), "special tokens"])
def kind(request):
    return request.param


def calls_of(style):
    return CALLS[:1] if style in ONE_CALL else CALLS


def rendered_answer(model, text="", calls=(), reasoning=None):
    """What the template writes for an assistant's turn, which is what the model was trained to write."""
    tool_calls = [ToolCall(f"id{index}", name, json.dumps(values)) for index, (name, values) in enumerate(calls)]
    turn = say("assistant", text, reasoning=reasoning, tool_calls=tool_calls)
    prompt, whole = (model.prompt(Chat(turns, turns == ASK, tools=TOOLS)) for turns in (ASK, [*ASK, turn]))
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).removesuffix("<|im_end|>")


def decoded(answer):
    reasoning, content, calls = answer
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def test_every_format_has_a_template_to_be_tested_with():
    listed = {each for spellings in formats.TOOL_FORMATS.values() for each in spellings}
    assert listed == {*FORMATS.values(), formats.MISTRAL_SENTENCEPIECE}  # which has Mistral's real tokenizer


@pytest.mark.parametrize("style", FORMATS)
def test_a_format_is_recognised_from_its_template(models, style, kind):
    model = models(style, kind)
    markup = model.prepare(Chat(ASK, tools=TOOLS)).markup
    assert (markup.tool_format, markup.parallel_calls) == (FORMATS[style], style not in ONE_CALL)
    prompt = model.prompt(Chat(ASK, tools=TOOLS))
    assert "Edits." in prompt and ("You can call" in prompt) == (style in ("deepseek v3", "deepseek v31"))


@pytest.mark.parametrize("style", FORMATS)
def test_what_the_template_writes_is_parsed_back_wherever_it_is_cut(models, style, kind):
    model, rng = models(style, kind), random.Random(0)
    prepared = model.prepare(Chat(ASK, tools=TOOLS))
    for content, calls in [("", calls_of(style)), ("So [it] <is>.", [])]:
        text = rendered_answer(model, content, calls, "Hm, a < b.")
        ids = [*model.tokenizer.encode(text, False), END_TOKEN_ID]
        whole = model.read(prepared, ids)
        assert decoded(whole) == ("Hm, a < b.", content, calls)
        for cuts in (range(1, len(ids)), random_cuts(rng, ids)):
            assert model.read(prepared, ids, cuts) == whole


@pytest.mark.parametrize("style", FORMATS)
def test_a_required_call_may_be_written_as_the_model_was_trained_to(models, style, kind):
    model, tool_format = models(style, kind), FORMATS[style]
    prepared = model.prepare(Chat(ASK, tools=TOOLS, tool_choice="required"))
    # The keys of JSON arguments come in the schema's order.
    values = VALUES if tool_format.arguments else {key: VALUES[key] for key in EDIT["properties"]}
    calls = [("edit", values), *calls_of(style)[1:]]
    text = rendered_answer(model, "", calls, "Hm.")
    if style == "harmony":  # The model itself puts the channel first.
        text = text.partition(" to=")[0] + tool_format.write(calls)
    assert decoded(model.answer(prepared, text)) == ("Hm.", "", calls)
    for wrong in ({"text": "a"}, {"text": "a", "line": "one"}, {"text": "a", "line": 1, "mode": "2"}):
        assert model.answer(prepared, tool_format.write([("edit", wrong)])) is None
    assert model.answer(prepared, tool_format.write([("edit_all", {"more": 1})])) is None


@pytest.mark.parametrize("style", ["glm45", "deepseek v4", "minimax"])
def test_line_breaks_may_precede_a_required_call_and_its_reasoning(models, style, kind):
    model, call = models(style, kind), FORMATS[style].write(CALLS[1:])
    prepared = model.prepare(Chat(ASK, tools=TOOLS, tool_choice="required"))
    assert decoded(model.answer(prepared, f"\n\n{call}")) == ("", "", CALLS[1:])
    assert decoded(model.answer(prepared, f"\n<think>Hm.\n</think>\n\n\n{call}")) == ("Hm.", "", CALLS[1:])
    assert model.answer(prepared, "\n" * 5 + call) is None


@pytest.mark.parametrize("style", ["hermes", "qwen xml", "glm45"])
def test_a_line_break_after_a_required_call_does_not_force_another(models, style, kind):
    model = models(style, kind)
    prepared = model.prepare(Chat(ASK, tools=TOOLS, tool_choice="required"))
    assert decoded(model.answer(prepared, FORMATS[style].write(CALLS[1:]) + "\n")) == ("", "", CALLS[1:])


def test_a_required_call_may_have_pythons_words_as_qwens_template_prints_them(models, kind):
    model = models("qwen xml", kind)
    schema = record(on=FLAG, off={"const": False}, count={"type": ["integer", "null"]}, note=EDIT["properties"]["note"])
    prepared = model.prepare(Chat(ASK, tools=[Tool("f", None, json.dumps(schema))], tool_choice="required"))
    values = {"on": True, "off": False, "count": None, "note": None}
    text = formats.QWEN_XML.write([("f", {key: repr(value) for key, value in values.items()})])
    assert decoded(model.answer(prepared, text)) == ("", "", [("f", values)])
    assert model.answer(prepared, text.replace("False", "True")) is None


def check_random_calls(model, tools, count):
    prepared, rng = model.prepare(Chat(ASK, tools=tools, tool_choice="required")), random.Random(0)
    schemas = {tool.name: json.loads(tool.parameters or '{"maxProperties": 0}') for tool in tools}
    for _ in range(count):
        _, content, calls = decoded(model.random_answer(prepared, rng))
        assert calls and not content
        for name, arguments in calls:
            Validator(schemas[name]).validate(arguments)


@pytest.mark.parametrize("style", FORMATS)
def test_whatever_a_required_choice_allows_is_read_as_valid_calls(models, style, kind):
    check_random_calls(models(style, kind), TOOLS, 4)


@pytest.mark.parametrize(
    "style", ["qwen xml", "gemma4", *(pytest.param(each, marks=pytest.mark.full) for each in ("deepseek v32", "lfm2"))]
)
def test_every_keyword_is_enforced_in_arguments_that_are_not_json(models, style):
    for schema in SCHEMAS.values():
        nested = record(value={key: schema[key] for key in schema.keys() - {"$defs"}}) | {
            "$defs": schema.get("$defs", {})
        }
        for parameters in (nested, schema) if schema.get("type", "object") == "object" else (nested,):
            check_random_calls(models(style, "special tokens"), [Tool("f", None, json.dumps(parameters))], 1)


def test_required_calls_work_with_a_real_mistral_tokenizer(tmp_path):
    model = Model(mistral_folder(tmp_path, "v3"))
    assert model.prepare(Chat(ASK, tools=TOOLS)).markup.tool_format == formats.MISTRAL_SENTENCEPIECE
    check_random_calls(model, [Tool("set", None, json.dumps(record(on=FLAG)))], 3)


@pytest.mark.parametrize("style", FORMATS)
def test_a_strict_tool_leaves_text_free_but_holds_a_call_to_its_schema(models, style, kind):
    model, write = models(style, kind), FORMATS[style].write
    tools = [Tool("set", None, json.dumps(record(on=FLAG)), strict=True), Tool("any", None, '{"not": {}}')]
    prepared = model.prepare(Chat(ASK, tools=tools))
    assert model.answer(prepared, rendered_answer(model, "No <tool>.", [], "Hm")) == ("Hm", "No <tool>.", [])
    for call in [("set", {"on": True}), ("any", {"x": 1, "y": "a"})]:
        assert decoded(model.answer(prepared, write([call]))) == ("", "", [call])
    assert model.answer(prepared, write([("set", {"on": 1})])) is None


@pytest.mark.parametrize("style", ["hermes", "gemma4", "harmony", "glimmer"])
def test_reasoning_may_precede_constrained_content(models, style, kind):
    model = models(style, kind)
    prepared = model.prepare(Chat(ASK), constraint=Constraint("choice", '["yes", "no"]', "guided_choice"))
    assert model.answer(prepared, rendered_answer(model, "yes", [], "Hm")) == ("Hm", "yes", [])
    assert model.answer(prepared, rendered_answer(model, "no")) == ("", "no", [])
    assert model.answer(prepared, rendered_answer(model, "maybe", [], "Hm")) is None


@pytest.mark.parametrize("style", FORMATS)
def test_whatever_a_model_can_write_is_rendered_as_history(models, style):
    calls = [ToolCall(f"call_{name}", "edit", json.dumps({"text": name})) for name in ("Ann", "Bob")]
    results = [say("tool", f"done {call.id}", tool_call_id=call.id) for call in calls]
    turns = [*ASK, say("assistant", "Wait.", reasoning="Hm.", tool_calls=calls), *results]
    prompt = models(style, "text").prompt(Chat(turns, tools=TOOLS))
    assert all(prompt.count(name) == 2 for name in ("Ann", "Bob")) and "Hm." in prompt
    assert ("functions.edit:1" in prompt) == (style == "kimi")


@pytest.mark.parametrize(("style", "tokens"), [("harmony", ["<|call|>", "<|return|>"]), ("gemma4", ["<turn|>"])])
def test_a_formats_end_tokens_end_the_answer_though_the_checkpoint_does_not_list_them(models, style, tokens):
    model = models(style, "special tokens")
    special_ids = model.tokenizer.vocabulary.special_ids
    assert model.prepare(Chat(ASK)).end_token_ids == [special_ids[token] for token in tokens]


@pytest.mark.parametrize(
    "call", ["<tool_call>{{ f.name }} with " + ARGUMENTS + "</tool_call>", "<TOOLCALL>{{ f | tojson }}</TOOLCALL>"]
)
def test_a_template_of_an_unknown_format_gets_its_tools_as_text(models, call):
    model = models(chatml(call), "text")
    assert model.prepare(Chat(ASK, tools=TOOLS)).markup.tool_format == formats.HERMES
    assert "You can call" in model.prompt(Chat(ASK, tools=TOOLS))


def test_mistrals_template_with_call_ids_is_taken_for_the_format_that_names_the_tool_first(models):
    model = models(chatml("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + ARGUMENTS), "special tokens")
    assert model.prepare(Chat(ASK, tools=TOOLS)).markup.tool_format == formats.MISTRAL_NAMED


def test_a_template_that_lists_tools_and_renders_no_calls_gets_the_format_that_has_a_token(tmp_path):
    tokenizer = Tokenizer.from_file(str(marker_folder(tmp_path) / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|tool_call_start|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = Model(tmp_path, chat_template=chatml(""))
    turns = [*ASK, say("assistant", tool_calls=[ToolCall("1", "edit", '{"line": 1}')]), say("tool", "done")]
    chat = Chat(turns, tools=TOOLS)
    assert model.prepare(chat).markup.tool_format == formats.LFM2
    prompt = model.prompt(chat)
    assert "Edits." in prompt and "You can call" not in prompt
    assert "<|tool_call_start|>[edit(line=1)]<|tool_call_end|><|im_end|><|im_start|>tool\ndone" in prompt


@pytest.mark.parametrize(
    ("style", "parser", "expected"),
    [("llama3", "hermes", "hermes"), ("mistral named", "mistral", "mistral named"), ("glm47", "glm45", "glm47")],
)
def test_a_named_parser_is_used_in_the_spelling_that_the_template_has(tmp_path, style, parser, expected):
    model = Model(marker_folder(tmp_path), chat_template=TOOL_TEMPLATES[style], markup={"tool_call_parser": parser})
    assert model.prepare(Chat(ASK, tools=TOOLS)).markup.tool_format == FORMATS[expected]


@pytest.mark.parametrize(
    ("variables", "effort"),
    [
        ({}, "medium"),
        ({"reasoning_effort": "high"}, "high"),
        ({"reasoning_effort": "max"}, "high"),
        ({"reasoning_effort": "none"}, "low"),
        ({"enable_thinking": False}, "low"),
        ({"enable_thinking": False, "reasoning_effort": "medium"}, "medium"),
    ],
)
def test_gpt_oss_gets_the_nearest_effort_that_it_knows(models, variables, effort):
    prompt = models("harmony", "special tokens").prompt(Chat(ASK, template_kwargs=variables))
    assert prompt.startswith(f"Reasoning: {effort}.")


def test_a_template_that_adds_a_choices_default_to_a_string_gets_it_as_text(models):
    chat = Chat(ASK, tools=[Tool("set", None, json.dumps(record(level={"enum": [1, 2], "default": 2})))])
    assert "default: 2" in models("harmony", "special tokens").prompt(chat)
    assert '"default": 2' in models("hermes", "special tokens").prompt(chat)
