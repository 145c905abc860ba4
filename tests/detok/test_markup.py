"""Reasoning and tool calls are parsed out of an answer, however it is split."""

import json
import random

import pytest
from msgspec.structs import replace

from baton_shared import markup_formats as formats
from baton_shared.markup.cursor import MAX_HELD
from baton_shared.messages.detok import Job, Markup, TextOptions
from tests.support.detok_jobs import detokenize, letters, parsed, random_cuts, split_at


def markup_of(tool_format, reasoning="qwen3"):
    tools = {"f": {"text": "string", "note": "string or null"}, "g": {}}
    return Markup(formats.REASONING_FORMATS.get(reasoning), tool_format=tool_format, tools=tools)


THINK = Markup(formats.THINK)
HERMES, XML = markup_of(formats.HERMES), markup_of(formats.QWEN_XML)
LLAMA, MISTRAL = markup_of(formats.LLAMA3, None), markup_of(formats.MISTRAL, "mistral")
GEMMA, LFM, GLM = markup_of(formats.GEMMA4, "gemma4"), markup_of(formats.LFM2), markup_of(formats.GLM47)
HARMONY, GLIMMER = markup_of(formats.HARMONY, "openai_gptoss"), markup_of(formats.MUSE_GLIMMER, "muse_glimmer")
NEXT = "<|start|>assistant"
TRICKY = r'{"a": ["}", {"b": "\"</tool_call>\\"}], "é": 1}'
ANN = '{"name": "Ann", "age": 3}'
F, G = ("f", TRICKY), ("g", "{}")
F_CALL, G_CALL = f'{{"name": "f", "arguments": {TRICKY}}}', '{"name":"g","arguments":{}}'


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def xml(**values):
    return tagged(
        "<function=f>\n" + "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items()) + "</function>"
    )


def as_f(**values):
    return "", "", [("f", json.dumps(values, ensure_ascii=False))]


def content(markup, text):
    return markup, text, ("", text, [])


CASES = {
    "reasoning": (THINK, "\n<think>\nHm, a < b.\n\nSo.\n</think>\n\nYes. \n", ("Hm, a < b.\n\nSo.", "Yes. \n", [])),
    "opened by the prompt": (replace(THINK, in_reasoning=True), "Hm</think>Yes", ("Hm", "Yes", [])),
    "a tag within content": content(THINK, " Write <think> and </think>.\n"),
    "nearly a tag": content(THINK, "<thin"),
    "only white space": content(HERMES, " \n" * 50),
    "hermes": (HERMES, f"<think>Hm</think>Wait.\n{tagged(F_CALL)}\n{tagged(G_CALL)}\n", ("Hm", "Wait.", [F, G])),
    "text after a call": (HERMES, f"One.\n{tagged(G_CALL)}\nTwo.", ("", "One.\nTwo.", [G])),
    "a call within reasoning": (HERMES, f"<think>{tagged(G_CALL)}</think>No", (tagged(G_CALL), "No", [])),
    "name last": (HERMES, tagged('{"arguments": {"a": 1}, "name": "f"}'), as_f(a=1)),
    "no arguments": (HERMES, tagged('{"name": "g"}'), ("", "", [G])),
    "arguments as text": (HERMES, tagged(r'{"name": "f", "arguments": "{\"a\": 1}"}'), as_f(a=1)),
    "a bracket missing": (HERMES, tagged(G_CALL[:-1]) + tagged(F_CALL), ("", "", [G, F])),
    "no brackets at all": (
        HERMES,
        tagged('{"name": "f", "arguments": {"a":[1') + "So",
        ("", "So", [("f", '{"a":[1]}')]),
    ),
    "no value": (HERMES, tagged('{"name": "f", "arguments": {"a": 1, "b":'), ("", "", [("f", '{"a": 1, "b":null}')])),
    "a comma too many": (HERMES, tagged('{"name": "f", "arguments": {"a": [1,],}}'), as_f(a=[1])),
    "no closing quote": (HERMES, tagged('{"name": "f", "arguments": {"a": "b'), as_f(a="b")),
    "no escapes": (HERMES, tagged('{"name": "f", "arguments": {"a": "\\d\n"}}'), as_f(a="\\d\n")),
    "only the end token": (LLAMA, '{"name": "f", "parameters": {"a": 12', as_f(a=12)),
    "ended in the name": content(HERMES, 'So <tool_call>\n{"name": "f'),
    "JSON after a call": (HERMES, tagged(G_CALL) + ANN, ("", ANN, [G])),
    "JSON after a list of calls": (MISTRAL, f"[TOOL_CALLS][{G_CALL}] {ANN}", ("", ANN, [G])),
    "JSON after a call with no marker": (LLAMA, f"{G_CALL} {ANN}", ("", ANN, [G])),
    "two calls in one tag": (HERMES, tagged(G_CALL + F_CALL), ("", "", [G, F])),
    "not a call": content(HERMES, f"Use <tool_call> like {tagged('{oops}')} or {tagged('<b>')}."),
    "one call only": (replace(HERMES, parallel_calls=False), tagged(F_CALL) + tagged(G_CALL), ("", "", [F])),
    "constrained": content(replace(HERMES, constrained=True), f'["{tagged(G_CALL)}"] '),
    "xml": (
        HERMES,
        xml(text='12\n"<b>"\n', n=12, on="True", l='["é"]', x="no"),
        as_f(text='12\n"<b>"\n', n=12, on=True, l=["é"], x="no"),
    ),
    "xml, nullable": (HERMES, xml(note="null", text="null"), as_f(note=None, text="null")),
    "xml, nullable and empty": (HERMES, xml(note="7", text=""), as_f(note="7", text="")),
    "xml, no parameters": (HERMES, xml(), as_f()),
    "xml, the last closing tag missing": (XML, xml(n=1).replace("</parameter>\n", "") + "So", ("", "So", as_f(n=1)[2])),
    "xml, every one missing": (XML, xml(text="a", n=1).replace("</parameter>\n", ""), as_f(text="a", n=1)),
    "xml, only the call's end": (XML, tagged("<function=f><parameter=text>a"), as_f(text="a")),
    "xml, a tag in a value": (XML, xml(text="</tool_call> <function=g>"), as_f(text="</tool_call> <function=g>")),
    "xml, no wrapper": (XML, xml(n=1).removeprefix("<tool_call>"), as_f(n=1)),
    "xml, within reasoning": (XML, f"<think>Hm\n{xml()}</think>", ("Hm", "", [("f", "{}")])),
    "glm, no arguments": (GLM, "So<tool_call>g</tool_call><tool_call>g\n</tool_call>", ("", "So", [G, G])),
    "glm, not a call": content(GLM, "Write <tool_call> and a name."),
    "gemma": (
        GEMMA,
        '<|channel>thought\nHm<channel|><|tool_call>call:f{a b:<|"|>"\\n,}<|"|>,c:[{d:-1.5e3},null]}<tool_call|>',
        ("Hm", "", [("f", r'{"a b":"\"\\n,}","c":[{"d":-1.5e3},null]}')]),
    ),
    "python": (
        LFM,
        r"""<|tool_call_start|>[f(a='it's \'\x41\'', b=(1, None), c="\n"), h(d='''"'x''')]<|tool_call_end|>g()""",
        ("", "g()", [("f", r"""{"a":"it's 'A'", "b":[1, null], "c":"\n"}"""), ("h", r"""{"d":"\"'x"}""")]),
    ),
    "harmony": (
        HARMONY,
        f"<|channel|>analysis<|message|>Hm<|end|>{NEXT}<|channel|>commentary<|message|>Wait.<|end|>{NEXT}"
        f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{TRICKY}",
        ("Hm", "Wait.", [F]),
    ),
    "harmony, another header": (HARMONY, "<|channel|>analysis to=functions.g code<|message|>{}", ("", "", [G])),
    "harmony, JSON content": (HARMONY, f"<|channel|>final <|constrain|>json<|message|>{ANN}", ("", ANN, [])),
    "harmony, no header": content(HARMONY, "to be"),
    "glimmer": (GLIMMER, f" to=self<|message|>Hm<|eom|>{NEXT} to=user<|message|>to=f", ("Hm", "to=f", [])),
    "glimmer, two calls in one message": (
        GLIMMER,
        " to=g<|message|><atem:function_calls>" + '<atem:invoke name="g"></atem:invoke>' * 2 + "</atem:function_calls>",
        ("", "", [G, G]),
    ),
    "llama": (LLAMA, F_CALL.replace("arguments", "parameters") + "; " + G_CALL, ("", "", [F, G])),
    "llama, tagged": (LLAMA, '<|python_tag|>{"type": "function", "name": "g", "parameters": {}}', ("", "", [G])),
    "llama, an answer in JSON": content(LLAMA, '{"name": "Bob", "parameters": {"a": 1}}'),
    "llama, other JSON": content(LLAMA, ' {"a": {"name": "f"}} {}'),
    "mistral": (MISTRAL, f'[TOOL_CALLS] [{F_CALL[:-1]}, "id": "a1b2c3d4e"}}, {G_CALL}]', ("", "", [F, G])),
    "mistral, named": (
        MISTRAL,
        f"[THINK]Hm[/THINK]So[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{{}}",
        ("Hm", "So", [F, G]),
    ),
}

# What the answers are if a limit cuts them there.
CUT_CASES = {
    "in reasoning": (THINK, "<think>Hm </thi", ("Hm </thi", "", [])),
    "in what may be text": content(HERMES, "a <"),
    "in the first marker of a required call": (replace(HERMES, must_call=True), "<", ("", "", [])),
    "in a required call with no marker": (replace(LLAMA, must_call=True), '{"name": "', ("", "", [])),
    "in the name": (HERMES, 'So <tool_call>\n{"name": "f', ("", "So ", [])),
    "in a header": (GLIMMER, " to=se", ("", "", [])),
    "in the arguments": (HERMES, '<tool_call>{"name": "f", "arguments": {"a', ("", "", [("f", '{"a')])),
    "in the closing tag": (HERMES, tagged(G_CALL)[:-1], ("", "", [G])),
    "in a later call": (HERMES, tagged(G_CALL) + tagged(F_CALL)[:20], ("", "", [G])),
}


def parse(markup, tokens, cuts=(), special=(), finished=True, **options):
    detok, ids = letters([*tokens, "</s>"] if finished else tokens, special)
    return parsed(detokenize(detok, TextOptions(markup=markup, **options), ids, cuts, finished)[0])


def parse_in_pieces(rng, markup, text, finished):
    tokens = split_at(text, random_cuts(rng, text))
    return parse(markup, tokens, random_cuts(rng, tokens), finished=finished)


@pytest.mark.parametrize("name", CASES | CUT_CASES)
def test_an_answer_is_parsed_rightly_wherever_it_is_split(name):
    markup, text, expected = (CASES | CUT_CASES)[name]
    for tokens in [[text], list(text), *([text[:cut], text[cut:]] for cut in range(1, len(text)))]:
        assert parse(markup, tokens, range(1, len(tokens)), finished=name in CASES) == expected


EVERY_FORMAT = list(dict.fromkeys(each for spellings in formats.TOOL_FORMATS.values() for each in spellings))
SAMPLE_CALLS = [("f", {"text": 'a "b"\n<c>', "note": None, "n": [1, {"k": "é"}]}), ("g", {})]


@pytest.mark.parametrize("tool_format", EVERY_FORMAT, ids=lambda each: each.write([("f", {})])[:24])
def test_each_format_gives_the_same_calls_whole_as_with_a_cut_at_any_place(tool_format):
    markup, text = markup_of(tool_format, None), tool_format.write(SAMPLE_CALLS)
    if tool_format == formats.HARMONY:
        markup = HARMONY
    whole = parse(markup, [text])
    assert whole[:2] == ("", "") and [(name, json.loads(arguments)) for name, arguments in whole[2]] == SAMPLE_CALLS
    assert all(parse(markup, [text[:cut], text[cut:]], [1]) == whole for cut in range(1, len(text)))


def test_even_a_garbled_answer_is_parsed_the_same_for_any_split_and_its_finished_calls_are_json():
    rng = random.Random(1)
    cases = [case[:2] for case in CASES.values()] + [
        (markup_of(each), each.write(SAMPLE_CALLS)) for each in EVERY_FORMAT
    ]
    for _ in range(800):
        markup, text = rng.choice(cases)
        other = rng.choice([text, rng.choice(cases)[1]])
        text = text[: rng.randint(0, len(text))] + other[rng.randint(0, len(other)) :] + rng.choice(["", text])
        finished = rng.random() < 0.7
        whole = parse(markup, [text], finished=finished)
        assert parse_in_pieces(rng, markup, text, finished) == whole, text
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2][: None if finished else -1]), (
            text
        )


def test_markers_that_are_special_tokens_are_read_though_the_others_are_skipped():
    tokens = ["[THINK]", "Hm", "[/THINK]", "[INST]", "[TOOL_CALLS]", "g", "[ARGS]", "{}"]
    assert parse(MISTRAL, tokens, special=[token for token in tokens if token[0] in "[<"]) == ("Hm", "", [G])


def test_reasoning_that_is_continued_keeps_its_first_space():
    detok, ids = letters(["<think>It", " is</think>So"])
    job = Job(TextOptions(markup=replace(THINK, in_reasoning=True)), ids[1:], context_ids=ids[:1], final=True)
    assert parsed(detok.run(job).deltas) == (" is", "So", [])


def test_a_stop_string_releases_what_the_parser_held():
    assert parse(HERMES, ["a <tool", "STOP", "b"], stop=["STOP"]) == ("", "a <tool", [])


def test_arguments_are_streamed_before_the_call_ends():
    for text in (tagged(F_CALL)[:60], xml(text="x" * 99)[:60]):
        detok, ids = letters([text])
        ((_, arguments),) = parsed(detok.run(Job(TextOptions(markup=HERMES), ids)).deltas)[2]
        assert len(arguments) > 15


LONG = "x" * 2 * MAX_HELD


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (xml(note=LONG), as_f(note=LONG)),
        (xml(l=f'["{LONG}"]'), as_f(l=[LONG])),
        content(HERMES, tagged("{" + LONG))[1:],
    ],
    ids=["string", "list", "no call"],
)
def test_the_state_is_bounded_and_loses_nothing(text, expected):
    detok, ids = letters([text[:-40], text[-40:]])
    assert len(detok.run(Job(TextOptions(markup=HERMES), ids[:1])).state) < MAX_HELD
    assert parse(HERMES, [text]) == expected
