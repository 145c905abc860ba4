"""Writes the grammar of a structural tag, which is xgrammar's description of free text with constrained parts in it."""

from typing import Any, TypeAlias

import msgspec
from msgspec import Struct

from baton_preprocess.grammars.checks import cannot_enforce, read_json_field
from baton_preprocess.grammars.json_grammar import json_value
from baton_preprocess.grammars.lark import ANY_TEXT, LarkBuilder, either


class Part(Struct, tag_field="type", forbid_unknown_fields=True, kw_only=True):
    pass


class ConstString(Part, tag="const_string"):
    value: str


class JsonPart(Part, tag="json_schema"):
    json_schema: Any


class RegexPart(Part, tag="regex"):
    pattern: str


class GrammarPart(Part, tag="grammar"):
    grammar: str


class AnyText(Part, tag="any_text"):
    pass


class PartSequence(Part, tag="sequence"):
    elements: list["AnyPart"]


class PartChoice(Part, tag="or"):
    elements: list["AnyPart"]


class Tag(Part, tag="tag"):
    begin: str
    content: "AnyPart"
    end: str


class TagList(Part, kw_only=True):
    tags: list[Tag]
    at_least_one: bool = False
    stop_after_first: bool = False


class TriggeredTags(TagList, tag="triggered_tags"):
    triggers: list[str]


class SeparatedTags(TagList, tag="tags_with_separator"):
    separator: str


AnyPart: TypeAlias = (
    ConstString | JsonPart | RegexPart | GrammarPart | AnyText | PartSequence | PartChoice | Tag | TriggeredTags
) | SeparatedTags


class Structure(Struct):
    begin: str
    schema: Any
    end: str


class StructuralTag(Struct):
    format: AnyPart | None = None
    structures: list[Structure] = []  # with `triggers`, the older way to write `TriggeredTags`
    triggers: list[str] = []


def structural_tag(lark: LarkBuilder, given: Any, where: str, any_whitespace: bool) -> str:
    try:
        tag = msgspec.convert(given, StructuralTag)
    except msgspec.ValidationError as error:
        raise cannot_enforce(where, f"It is not a structural tag that Baton knows: {error}.") from None
    tags = [Tag(each.begin, JsonPart(each.schema), each.end) for each in tag.structures]
    return PartGrammar(lark, where, any_whitespace).write(tag.format or TriggeredTags(tag.triggers, tags=tags), "")


class PartGrammar:
    def __init__(self, lark: LarkBuilder, where: str, any_whitespace: bool) -> None:
        self._lark = lark
        self._where = where
        self._any_whitespace = any_whitespace

    def write(self, part: AnyPart, end: str | None) -> str:
        """The part and then the text `end`, which free text runs up to. None says that no fixed text comes next."""
        lark = self._lark
        match part:
            case ConstString():
                return lark.literal(part.value + (end or ""))
            case AnyText():
                return self._free_text(end)
            case Tag():
                return f"{lark.literal(part.begin)} {self._inside(part, end)}"
            case PartChoice():
                return lark.rule(either([self.write(element, end) for element in part.elements]))
            case PartSequence():
                return self._sequence(part.elements, end)
            case TriggeredTags():
                return self._triggered(part, end)
        return f"{self._closed_part(part)} {lark.literal(end or '')}"

    def _closed_part(self, part: JsonPart | RegexPart | GrammarPart | SeparatedTags) -> str:
        lark, where = self._lark, self._where
        match part:
            case JsonPart():
                schema = part.json_schema
                schema = read_json_field(schema, where) if isinstance(schema, str) else schema
                return json_value(lark, schema, where, self._any_whitespace)
            case RegexPart():
                return lark.regex(part.pattern, where)
            case GrammarPart():
                return lark.client_grammar(part.grammar, where)
        tag = lark.rule(either([self.write(each, None) for each in part.tags]))
        tags = tag if part.stop_after_first else f"{tag} ({lark.literal(part.separator)} {tag})*"
        return tags if part.at_least_one else f"({tags})?"

    def _inside(self, tag: Tag, end: str | None) -> str:
        if not tag.end:
            return self.write(tag.content, end)
        return f"{self.write(tag.content, tag.end)} {self._lark.literal(end or '')}"

    def _free_text(self, end: str | None) -> str:
        if end is None:
            raise cannot_enforce(self._where, "Free text must come last, or before a fixed text that ends it.")
        return self._lark.text_up_to(end) if end else ANY_TEXT

    def _sequence(self, elements: list[AnyPart], end: str | None) -> str:
        """From the last element back, so that each knows the fixed text that follows it."""
        expressions = []
        for element in reversed(elements):
            if isinstance(element, ConstString):
                end = element.value + (end or "") or end
            elif isinstance(element, Tag):
                expressions.append(self._inside(element, end))
                end = element.begin or None
            else:
                expressions.append(self.write(element, end))
                end = None
        return " ".join([self._lark.literal(end or ""), *reversed(expressions)])

    def _triggered(self, part: TriggeredTags, end: str | None) -> str:
        lark = self._lark
        by_trigger: dict[str, list[str]] = {}
        for tag in part.tags:
            triggers = [trigger for trigger in part.triggers if trigger and tag.begin.startswith(trigger)]
            if len(triggers) != 1:
                raise cannot_enforce(self._where, f"{tag.begin[:200]!r} must start with exactly one of the triggers.")
            rest = f"{lark.literal(tag.begin.removeprefix(triggers[0]))} {self._inside(tag, None)}"
            by_trigger.setdefault(triggers[0], []).append(rest)
        if not by_trigger:
            raise cannot_enforce(self._where, "It has no tags.")
        rests = {trigger: lark.rule(either(each)) for trigger, each in by_trigger.items()}
        at_once = either([f"{lark.literal(trigger)} {rest}" for trigger, rest in rests.items()])
        after_text = lark.rule(either([f"{lark.text_up_to(trigger)} {rest}" for trigger, rest in rests.items()]))
        if part.stop_after_first and part.at_least_one:
            return f"{at_once} {lark.literal(end or '')}"
        if part.stop_after_first:
            return either([f"{after_text} {lark.literal(end or '')}", self._free_text(end)])
        return f"{at_once if part.at_least_one else ''} {after_text}* {self._free_text(end)}"
