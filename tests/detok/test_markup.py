"""Reasoning and tool calls are parsed out of an answer, however it is split."""

import json
import random

import pytest
from msgspec.structs import replace

from baton_detok.markup.reading import MAX_HELD
from baton_shared.messages.detok import Job, Markup, TextOptions
from tests.support.detok_jobs import detokenize, letters, parsed, random_cuts, split_at

THINK = Markup(("<think>", "</think>"))
HERMES = replace(THINK, call_syntax="hermes", tools={"f": {"text": False, "note": True}, "g": {}})
LLAMA = Markup(call_syntax="llama3", tools={"f": {}, "g": {}})
MISTRAL = Markup(("[THINK]", "[/THINK]"), call_syntax="mistral", tools={"f": {}, "g": {}})
TRICKY = r'{"a": ["}", {"b": "\"</tool_call>\\"}], "é": 1}'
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
    "reasoning cut short": (THINK, "<think>Hm </thi", ("Hm </thi", "", [])),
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
    "cut in the arguments": (HERMES, '<tool_call>{"name": "f", "arguments": {"a', ("", "", [("f", '{"a')])),
    "cut in the closing tag": (HERMES, tagged(G_CALL)[:-1], ("", "", [G])),
    "cut in a later call": (HERMES, tagged(G_CALL) + tagged(F_CALL)[:20], ("", "", [G])),
    "cut in the name": content(HERMES, 'So <tool_call>\n{"name": "f'),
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


def parse(markup, tokens, cuts=(), special=(), **options):
    detok, ids = letters(tokens, special)
    return parsed(detokenize(detok, TextOptions(markup=markup, **options), ids, cuts)[0])


def parse_in_pieces(rng, markup, text):
    tokens = split_at(text, random_cuts(rng, text))
    return parse(markup, tokens, random_cuts(rng, tokens))


@pytest.mark.parametrize(("markup", "text", "expected"), CASES.values(), ids=CASES)
def test_an_answer_is_parsed_rightly_however_it_is_split(markup, text, expected):
    rng = random.Random(0)
    assert parse(markup, [text]) == expected
    for _ in range(30):
        assert parse_in_pieces(rng, markup, text) == expected


def test_even_a_garbled_answer_is_parsed_the_same_for_any_split():
    rng, cases = random.Random(1), list(CASES.values())
    for _ in range(800):
        markup, text, _ = rng.choice(cases)
        other = rng.choice(cases)[1]
        text = text[: rng.randint(0, len(text))] + other[rng.randint(0, len(other)) :] + rng.choice(["", text])
        assert parse_in_pieces(rng, markup, text) == parse(markup, [text]), text


def test_markers_that_are_special_tokens_are_read_though_the_others_are_skipped():
    tokens = ["[THINK]", "Hm", "[/THINK]", "[INST]", "[TOOL_CALLS]", "g", "[ARGS]", "{}", "</s>"]
    assert parse(MISTRAL, tokens, special=[token for token in tokens if token[0] in "[<"]) == ("Hm", "", [G])


def test_reasoning_that_is_continued_keeps_its_first_space():
    detok, ids = letters(["<think>It", " is</think>So"])
    job = Job(TextOptions(markup=replace(THINK, in_reasoning=True)), ids[1:], context_ids=ids[:1], final=True)
    assert parsed(detok.run(job).pieces) == (" is", "So", [])


def test_a_stop_string_releases_what_the_parser_held():
    assert parse(HERMES, ["a <tool", "STOP", "b"], stop=["STOP"]) == ("", "a <tool", [])


def test_arguments_are_streamed_before_the_call_ends():
    for text in (tagged(F_CALL)[:60], xml(text="x" * 99)[:60]):
        detok, ids = letters([text])
        ((_, arguments),) = parsed(detok.run(Job(TextOptions(markup=HERMES), ids)).pieces)[2]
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
