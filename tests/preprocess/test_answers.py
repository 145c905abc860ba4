"""The grammars that preprocess writes, as the engine follows them and as detok then reads what they let through."""

import json
import random

import pytest
from llguidance import LLMatcher
from tokenizers import AddedToken, Tokenizer

from baton_detok.detokenizer import Detokenizer
from baton_shared.errors import RequestError
from baton_shared.messages.detok import TextOptions
from baton_shared.messages.preprocess import Chat, Constraint, Text, Tool, ToolCall
from baton_shared.tokenizer.grammar import wrap_for_grammars
from tests.support.checkpoints import END_TOKEN_ID, write_tokenizer
from tests.support.detok_jobs import detokenize, parsed
from tests.support.prompts import TOOL_TEMPLATES, Prompts, say
from tests.support.schemas import FLAG, TEXT, record
from tests.support.tokenizer_folders import mistral_folder, new_folder, tokenizer_of

ASK = [say("user", "Go")]
TOOLS = [Tool("set", "Sets.", json.dumps(record(on=FLAG))), Tool("set_all")]
ARGUMENTS = {"set": [{"on": True}, {"on": False}], "set_all": [{}]}
STRICT = [Tool("set", None, TOOLS[0].parameters, strict=True), Tool("any", None, '{"not": {}}')]
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]
YES_OR_NO = Constraint("choice", '["yes", "no"]', "guided_choice")


class Model(Prompts):
    def __init__(self, path, **settings):
        super().__init__(path, **settings)
        self.tokenizer = tokenizer_of(path)
        self.size = len(self.tokenizer.vocabulary.token_bytes)
        self.wrapped = wrap_for_grammars(self.tokenizer, [END_TOKEN_ID], self.size)

    def prompt(self, chat):
        return b"".join(self.tokenizer.vocabulary.token_bytes[token] for token in self.ids(chat)).decode()

    def read(self, prepared, ids):
        detok = Detokenizer(self.tokenizer.vocabulary)
        return parsed(detokenize(detok, TextOptions(markup=prepared.markup), ids)[0])

    def random_answer(self, prepared, rng):
        matcher, ids = LLMatcher(self.wrapped, prepared.grammar), []
        while END_TOKEN_ID not in ids:
            ids.append(rng.choice([token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]))
            assert matcher.consume_token(ids[-1])
        return self.read(prepared, ids)

    def answer(self, prepared, text):
        """What detok makes of the text, or None if the grammar does not allow it."""
        ids = [*self.tokenizer.encode(text, False), END_TOKEN_ID]
        allowed = LLMatcher(self.wrapped, prepared.grammar, log_level=0).consume_tokens(ids)
        return self.read(prepared, ids) if allowed else None


@pytest.fixture(params=["text", "tokens", "special tokens"])
def folder(request, tmp_path):
    """Models have their markers in each of these three ways."""
    write_tokenizer(new_folder(tmp_path))
    if request.param != "text":
        tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        tokenizer.add_tokens([AddedToken(marker, special=request.param != "tokens") for marker in MARKERS])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.fixture
def plain(tmp_path):
    write_tokenizer(new_folder(tmp_path))
    return tmp_path


def check_required_calls(model, most):
    prepared, rng = model.prepare(Chat(ASK, tools=TOOLS, tool_choice="required")), random.Random(0)
    answers = [model.random_answer(prepared, rng) for _ in range(12)]
    for reasoning, content, calls in answers:
        assert calls and not reasoning and not content
        assert all(json.loads(arguments) in ARGUMENTS[name] for name, arguments in calls)
    assert min(2, max(len(calls) for _, _, calls in answers)) == most


@pytest.mark.parametrize("style", TOOL_TEMPLATES)
def test_whatever_a_required_choice_allows_is_read_as_valid_calls(folder, style):
    model = Model(folder, chat_template=TOOL_TEMPLATES[style], markup={"reasoning_parser": "none"})
    assert "You can call" not in model.prompt(Chat(ASK, tools=TOOLS))
    check_required_calls(model, most=1 if style == "llama3" else 2)  # its template takes one call a turn


def test_required_calls_work_with_a_real_mistral_tokenizer(tmp_path):
    check_required_calls(Model(mistral_folder(tmp_path, "v3")), most=2)


@pytest.mark.parametrize(
    ("style", "parser", "syntax"),
    [
        ("hermes", "auto", "hermes"),
        ("llama3", "auto", "llama3"),
        ("mistral", "auto", "mistral"),
        ("llama3", "hermes", "hermes"),
    ],
)
def test_the_format_is_recognised_unless_a_parser_is_named(plain, style, parser, syntax):
    model = Model(plain, chat_template=TOOL_TEMPLATES[style], markup={"tool_call_parser": parser})
    history = [say("assistant", tool_calls=[ToolCall("any id", "set", "")]), say("tool", "ok", tool_call_id="any id")]
    prepared = model.prepare(Chat([*ASK, *history], tools=TOOLS))
    assert (prepared.markup.call_syntax, prepared.grammar) == (syntax, None)


def test_the_xml_parser_is_told_which_parameters_are_strings(plain):
    schema = record(a=TEXT, b={"anyOf": [TEXT, {"type": "null"}]}, c=FLAG, d={"$ref": "#/$defs/d"}, e={"$ref": "#"})
    tool = Tool("f", None, json.dumps(schema | {"$defs": {"d": {"enum": ["1", "2"]}}}))
    markup = Model(plain, chat_template=TOOL_TEMPLATES["qwen xml"]).prepare(Chat(ASK, tools=[tool])).markup
    assert markup.tools == {"f": {"a": False, "b": True, "d": False}}


def test_a_template_without_tools_gets_them_and_their_history_as_text(plain):
    calls = [ToolCall("1", "set", '{"on":true}'), ToolCall("2", "set_all", "")]
    turns = [*ASK, say("assistant", tool_calls=calls), say("tool", "one"), say("tool", "two"), say("user", "Thanks")]
    model = Model(plain)
    prompt = model.prompt(Chat(turns, tools=TOOLS))
    assert all(text in prompt for text in ("Sets.", '{"name": "set", "arguments": {"on": true}}', "\none\n", "\ntwo\n"))
    assert [turn.split("\n")[0] for turn in prompt.split("<|im_start|>")[1:]] == ["user", "assistant"] * 2
    refused = Chat(ASK, tools=TOOLS, tool_choice="none")
    assert model.prepare(refused) == model.prepare(Chat(ASK))


def test_a_strict_tool_leaves_text_free_but_holds_a_call_to_its_schema(folder):
    model = Model(folder, chat_template=TOOL_TEMPLATES["hermes"])
    prepared = model.prepare(Chat(ASK, tools=STRICT))
    call = '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>'.format
    assert model.answer(prepared, "<think>Hm</think>No <tool>.") == ("Hm", "No <tool>.", [])
    assert model.answer(prepared, "So\n" + call("set", '{"on": true}')) == ("", "So", [("set", '{"on": true}')])
    assert model.answer(prepared, call("any", '{"x": 1}')) == ("", "", [("any", '{"x": 1}')])
    assert model.answer(prepared, "So\n" + call("set", '{"on": 1}')) is None


def test_a_strict_tool_holds_a_call_that_has_no_marker(folder):
    model = Model(folder, chat_template=TOOL_TEMPLATES["llama3"], markup={"reasoning_parser": "none"})
    prepared = model.prepare(Chat(ASK, tools=STRICT))
    assert model.answer(prepared, "No {tool}.") == ("", "No {tool}.", [])
    assert model.answer(prepared, '{"name": "set", "parameters": {"on": true}}')[2]
    assert model.answer(prepared, '{"name": "set", "parameters": {"on": 1}}') is None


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
