"""Writes the grammar of one tool's arguments, in the syntax of the model's tool format.

llguidance enforces a schema only on JSON. So objects, arrays and plain strings are spelled out here in the format's own
syntax, and any value with other keywords is written as JSON, which the parser reads in every format.
"""

import re
from string import Template
from typing import Any

from baton_preprocess.answers.constraints import compile_schema, lark_string
from baton_preprocess.answers.lark import ANY_TEXT, LarkBuilder, either
from baton_preprocess.answers.parameters import (
    Schema,
    allows_null,
    branches,
    is_string,
    keywords,
    listed_values,
    standalone,
)
from baton_shared.markup.formats import MARKER, Literals, Tags, to_json

KEY = r"[\w.$@-]{1,128}"  # what can be a key without quotes
MAX_PROPERTIES = 63  # llguidance keeps track of those that have been written in the bits of one word
OTHERS = "additionalProperties"
MAX_NESTING = 8  # deeper values are JSON


def arguments_grammar(lark: LarkBuilder, syntax: Tags | Literals | None, schema: Schema, where: str) -> str:
    as_json = compile_schema(schema, where)  # which also refuses a schema that is not valid
    if syntax is None or not _is_plain_object(schema):
        return lark.subgrammar(as_json)
    if isinstance(syntax, Tags):
        return TagGrammar(lark, syntax, schema, where).members(schema)
    opening, closing = map(lark_string, syntax.brackets)
    return f"{opening} {LiteralGrammar(lark, syntax, schema, where).members(schema)} {closing}"


def is_json_between_tags(options: list[Schema]) -> bool:
    """Whether a value with these alternatives is written as JSON: if it is constrained, and is no plain string."""
    return all(map(keywords, options)) and not all(map(_is_plain_string, options))


def _is_plain_string(branch: Schema) -> bool:
    if (values := listed_values(branch)) is not None:
        has_marker = any(MARKER.search(value) for value in values if isinstance(value, str))
        return is_string(branch) and not has_marker and keywords(branch) <= {"type", "enum", "const"}
    return is_string(branch) and keywords(branch) <= {"type", "minLength", "maxLength"}


def _is_plain_object(branch: Schema) -> bool:
    if branch.get("type") != "object" or not keywords(branch) <= {"type", "properties", "required", OTHERS}:
        return False
    properties = branch.get("properties", {})
    has_plain_keys = len(properties) <= MAX_PROPERTIES and all(re.fullmatch(KEY, key) for key in properties)
    return has_plain_keys and properties.keys() >= set(branch.get("required", []))


def _repeat(branch: Schema) -> str:
    """A string's length, as a regular expression's count."""
    return f"{{{int(branch.get('minLength', 0))},{int(branch['maxLength']) if 'maxLength' in branch else ''}}}"


def _text_without(marker: str, branch: Schema) -> str:
    return f"/(?s:.){_repeat(branch)}/ & ~({ANY_TEXT} {lark_string(marker)} {ANY_TEXT})"


class ObjectGrammar:
    """The part that both syntaxes share: an object's members, each at most once and in any order."""

    def __init__(self, lark: LarkBuilder, root: Schema, where: str, separator: str) -> None:
        self._lark = lark
        self._root = root
        self._where = where
        self._separator = lark.literal(separator)

    def members(self, schema: Schema) -> str:
        lark, required = self._lark, set(schema.get("required", []))
        properties = {key: each for key, each in schema.get("properties", {}).items() if branches(each, self._root)}
        keys = sorted(properties, key=lambda key: key not in required)  # so the lowest bits are the required ones
        # `rest` has a parameter, with a bit set for each property that has been written.
        rest = lark.new_name()
        firsts, nexts = [], []
        for bit, key in enumerate(keys):
            member = lark.rule(self._member(lark_string(key), properties[key]))
            firsts.append(f"{member} {rest}::{1 << bit:#x}")
            nexts.append(f"{self._separator} {member} {rest}::set_bit({bit}) %if bit_clear({bit})")
        # An object that lists properties has no others unless it says so.
        if (others := schema.get(OTHERS, not schema.get("properties"))) is not False:
            unlisted = f" & ~{either(list(map(lark_string, schema['properties'])))}" if schema.get("properties") else ""
            member = lark.rule(self._member(f"/{KEY}/{unlisted}", others))
            firsts.append(f"{member} {rest}::0x0")
            nexts.append(f"{self._separator} {member} {rest}::_")
        if not firsts:
            return ""
        done = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        lark.define(f"{rest}::_", "\n    | ".join([done, *nexts]))
        return lark.rule(either(firsts) if required else f"{either(firsts)}?")

    def _member(self, key: str, schema: Any) -> str:
        """`key` is a terminal."""
        raise NotImplementedError

    def _json(self, schema: Any) -> str:
        return self._lark.subgrammar(compile_schema(standalone(schema, self._root), self._where))


class TagGrammar(ObjectGrammar):
    def __init__(self, lark: LarkBuilder, syntax: Tags, root: Schema, where: str) -> None:
        super().__init__(lark, root, where, separator="")
        self._before_key, _, rest = syntax.parameter.partition("$key")
        self._after_key, _, self._after_value = rest.partition("$value")

    def _member(self, key: str, schema: Any) -> str:
        lark, options = self._lark, branches(schema, self._root)
        as_string, as_other = (
            lark.between(self._before_key, key, Template(self._after_key).substitute(is_string=word))
            for word in ("true", "false")
        )
        if is_json_between_tags(options):
            return f"{as_other} {self._json(schema)} {lark.literal(self._after_value)}"
        forms, is_any_value = [], not all(map(keywords, options))
        if texts := self._texts([{}] if is_any_value else options):
            forms.append(f"{as_string} {lark.between('', either(texts), self._after_value)}")
        if is_any_value and as_other != as_string:
            forms.append(f"{as_other} {self._json({})} {lark.literal(self._after_value)}")
        elif any(map(allows_null, options)):
            forms.append(f"{as_other} {lark.between('', lark_string('null'), self._after_value)}")
        return either(forms)

    def _texts(self, options: list[Schema]) -> list[str]:
        texts = []
        for branch in options:
            if (values := listed_values(branch)) is not None:
                texts += [lark_string(value) for value in values if value is not None]
            elif branch.get("type") != "null":
                texts.append(_text_without(self._after_value.strip(), branch))
        return texts


class LiteralGrammar(ObjectGrammar):
    def __init__(self, lark: LarkBuilder, syntax: Literals, root: Schema, where: str) -> None:
        super().__init__(lark, root, where, syntax.separator)
        self._syntax = syntax
        self._rules: dict[int, str] = {}  # by the id of a part of the root schema, which may refer to itself
        self._nesting = 0

    def _member(self, key: str, schema: Any) -> str:
        after_key = self._syntax.after_key
        if self._nesting and self._syntax.brackets != "{}":  # Python has bare keys only for a call's own arguments.
            key, after_key = f"""("'" ({key}) "'" | "\\"" ({key}) "\\"")""", ": "
        return f"{self._lark.between('', key, after_key)} {self._value(schema)}"

    def _value(self, schema: Any) -> str:
        if self._nesting == MAX_NESTING:
            return self._json(schema)
        if id(schema) not in self._rules:
            self._rules[id(schema)] = self._lark.new_name()
            self._nesting += 1
            forms = [(branch, self._own_syntax(branch)) for branch in branches(schema, self._root)]
            self._nesting -= 1
            as_json = [branch for branch, form in forms if form is None or not keywords(branch)]
            expressions = [form for _, form in forms if form] + ([self._json({"anyOf": as_json})] if as_json else [])
            self._lark.define(self._rules[id(schema)], either(expressions))
        return self._rules[id(schema)]

    def _own_syntax(self, branch: Schema) -> str | None:
        """None if the branch has to be written as JSON. One that allows any value gets both a string and JSON."""
        kind, values = branch.get("type"), listed_values(branch)
        if keywords(branch) == {"type"} and kind in ("boolean", "null"):
            return self._listed([True, False] if kind == "boolean" else [None])
        if values is not None:
            is_plain = _is_plain_string(branch) and all(str(value).isprintable() for value in values)
            return self._listed(values) if is_plain else None
        if not keywords(branch) or (kind == "string" and _is_plain_string(branch)):
            return self._string(branch)
        if kind == "array" and keywords(branch) == {"type", "items"} and isinstance(branch["items"], dict):
            item = self._value(branch["items"])
            return f'"[" ({item} ({self._separator} {item})*)? "]"'
        return f'"{{" {self.members(branch)} "}}"' if _is_plain_object(branch) else None

    def _listed(self, values: list[Any]) -> str:
        """In JSON too, since LFM's template writes a nested object so."""
        texts = {write(value) for value in values for write in (self._syntax.write_value, to_json)}
        return either([self._lark.literal(text) for text in sorted(texts)])

    def _string(self, branch: Schema) -> str:
        quote = self._syntax.quote
        if MARKER.fullmatch(quote):
            return self._lark.between(quote, _text_without(quote, branch), quote)
        return either([rf"""/{mark}([^{mark}\\]|\\[\\'"nrt]){_repeat(branch)}{mark}/""" for mark in "'\""])
