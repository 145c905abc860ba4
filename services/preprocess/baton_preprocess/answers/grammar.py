"""Writes the Lark grammar of a whole answer: perhaps reasoning, then content or tool calls."""

import re
from collections.abc import Mapping
from typing import Any

from baton_preprocess.answers.constraints import Grammar, compile_schema, lark_string, read_json_field
from baton_preprocess.answers.formats import CallFormat
from baton_preprocess.answers.tools import must_call
from baton_shared.errors import RequestError
from baton_shared.messages.detok import CALL_MARKERS, Markup
from baton_shared.messages.preprocess import Chat, Tool

MAX_TOOL_CHARACTERS = 1_000_000
ANY_TEXT = "/(?s:.*)/"
MARKER = re.compile(r"(</?\w+>|\[/?[A-Z_]+\])")
PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


class AnswerGrammar:
    """Gathers the rules of one answer, and the grammars that they refer to."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        self._rules: list[str] = []
        self._parts: list[Grammar] = []
        self._answers: list[str] = []  # the forms that may follow the reasoning

    def allow_content(self, grammar: Grammar) -> None:
        self._answers.append(self._refer(grammar))

    def allow_calls(self, chat: Chat, calls: CallFormat, parallel: bool, after_text: bool) -> None:
        """With `after_text`, the model is free until it starts a call, and need not start one."""
        forced = must_call(chat)
        offered = [(index, tool) for index, tool in enumerate(chat.tools) if chat.named_tool in (None, tool.name)]
        if sum(len(tool.parameters or "") for _, tool in offered if forced or tool.strict) > MAX_TOOL_CHARACTERS:
            raise RequestError(
                f"The schemas of enforced tools may have at most {MAX_TOOL_CHARACTERS} characters in all.",
                param="tools",
            )
        bodies = [
            f"{self._spell(tool.name + calls.middle)} {self._refer(_arguments(tool, index, forced))}"
            for index, tool in offered
        ]
        self._rules.append(f"call: ({' | '.join(bodies)}) {self._spell(calls.after)}")
        more = f"({self._spell(calls.separator + calls.before)} call)*" if parallel else ""
        rest = f"call {more} {self._spell(calls.closing)}"
        start, marker = calls.opening + calls.before, CALL_MARKERS[calls.syntax]
        if not after_text:
            self._answers.append(f"{self._spell(start)} {rest}")
        elif start.startswith(marker):
            lead = self._text_up_to("lead", marker)
            self._answers += [ANY_TEXT, f"{lead} {self._spell(start.removeprefix(marker))} {rest}"]
        else:  # a call is any answer that starts with a brace
            python_tag = f"<[{self._special_ids[marker]}]>?" if marker in self._special_ids else ""
            self._answers += [r"/\s*[^{\s](?s:.*)/", f"{python_tag} {self._spell(start)} {rest}"]

    def finish(self, markup: Markup) -> list[Grammar]:
        reasoning = ""
        if markup.reasoning_tags:
            opening, closing = markup.reasoning_tags
            reasoning = self._text_up_to("thought", closing) + r" /\n{0,2}/"
            if not markup.in_reasoning:
                reasoning = f"({self._spell(opening)} {reasoning})?"
        start = f"start: {reasoning} ({' | '.join(self._answers)})"
        return [{"lark_grammar": "\n".join([start, *self._rules])}, *self._parts]

    def _refer(self, grammar: Grammar) -> str:
        name = f"part{len(self._parts)}"
        self._parts.append(grammar | {"name": name})
        return "@" + name

    def _spell(self, text: str) -> str:
        """Lark for exactly this text. A marker that is a special token can only be named by its id."""
        special = self._special_ids
        pieces = [piece for piece in MARKER.split(text) if piece]
        if not any(piece in special for piece in pieces):
            return lark_string(text) if text else ""
        return " ".join(f"<[{special[piece]}]>" if piece in special else lark_string(piece) for piece in pieces)

    def _text_up_to(self, rule: str, marker: str) -> str:
        if marker in self._special_ids:
            return f"{ANY_TEXT} {self._spell(marker)}"
        self._rules.append(f"{rule}[lazy]: {ANY_TEXT} {lark_string(marker)}")
        return rule


def _arguments(tool: Tool, index: int, forced: bool) -> Grammar:
    where = f"tools[{index}]"
    schema: dict[str, Any] = {}
    if forced or tool.strict:
        schema = read_json_field(tool.parameters or '{"properties": {}}', where)
    listed, required = schema.get("properties"), schema.get("required", [])
    # A function takes only the parameters that it lists, though a JSON schema by itself would allow any more.
    plain = schema.keys() <= PLAIN_OBJECT_KEYS and isinstance(listed, dict) and isinstance(required, list)
    if plain and all(str(name) in schema["properties"] for name in required):
        schema["additionalProperties"] = False
    return compile_schema(schema | {"type": "object"}, where)
