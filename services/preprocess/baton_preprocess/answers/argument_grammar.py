"""Writes the grammar of one tool's arguments, in the syntax of the model's tool format.

Whatever that syntax cannot hold to the schema, such as a string with a pattern, is written as JSON, which the parser
reads in every format.
"""

import re
from dataclasses import replace
from string import Template
from typing import Any

from baton_preprocess.grammars.branch import Branch
from baton_preprocess.grammars.json_grammar import VALUES_OF_TYPE, JsonGrammar, OtherKey, listed_values
from baton_preprocess.grammars.lark import ANY_TEXT, LarkBuilder, either, lark_string, repeat_count
from baton_preprocess.grammars.schema import Schema
from baton_shared.markup_formats import MARKER, Literals, Tags

BARE_KEY = r"[\w.$@-]{1,128}"


def arguments_grammar(lark: LarkBuilder, syntax: Tags | Literals | None, schema: Schema) -> str:
    schema.check_limits()
    branches = schema.branches(schema.root)
    grammar = JsonGrammar(lark, schema)
    if syntax and all(map(_has_bare_keys, branches)):
        own = TagGrammar(lark, schema, syntax) if isinstance(syntax, Tags) else LiteralGrammar(lark, schema, syntax)
        if forms := [form for branch in branches if (form := own.arguments(branch)) is not None]:
            return own.finish(either(forms))
    return grammar.finish(grammar.value(schema.root))


def is_json_between_tags(part: Any, schema: Schema) -> bool:
    """Whether a value is written as JSON: if it is constrained, and is neither a plain string nor null."""
    branches = schema.branches(part)
    return branches != schema.branches(True) and not all(each.type == "null" or _is_plain(each) for each in branches)


def _is_plain(branch: Branch) -> bool:
    """Whether it is a string that can be held to its constraints without JSON's quotes."""
    if branch.values is None:
        return branch.type == "string" and not branch.patterns and not branch.formats
    return replace(branch, values=None) == Branch("string") and not any(map(MARKER.search, branch.values))


def _has_bare_keys(branch: Branch) -> bool:
    has_bare_names = all(re.fullmatch(BARE_KEY, key) for key in (*branch.properties, *branch.required))
    return branch.type == "object" and branch.values is None and branch.property_names is True and has_bare_names


def _text_without(marker: str, branch: Branch) -> str:
    return f"/(?s:.){repeat_count(branch.min_size, branch.max_size)}/ & ~({ANY_TEXT} {lark_string(marker)} {ANY_TEXT})"


class BareKeyGrammar(JsonGrammar):
    def _bare_key(self, key: str | OtherKey) -> str:
        """A terminal."""
        return lark_string(key) if isinstance(key, str) else f"/{BARE_KEY}/ & {self._key_terminal(key)}"


class TagGrammar(BareKeyGrammar):
    def __init__(self, lark: LarkBuilder, schema: Schema, syntax: Tags) -> None:
        super().__init__(lark, schema)
        self._before_key, _, rest = syntax.parameter.partition("$key")
        self._after_key, _, self._after_value = rest.partition("$value")

    def arguments(self, branch: Branch) -> str | None:
        if (inside := self.members(branch, self._parameter, separator="", in_order=False)) is None:
            return None
        members, may_be_empty = inside
        return (f"({members})?" if may_be_empty else members) if members else '""'

    def _parameter(self, key: str | OtherKey, part: Any) -> str:
        lark, branches = self._lark, self._schema.branches(part)
        as_string, as_other = (
            lark.between(self._before_key, self._bare_key(key), Template(self._after_key).substitute(is_string=word))
            for word in ("true", "false")
        )
        if is_json_between_tags(part, self._schema):
            # Qwen's template prints these as Python does, so that is how its models have learned to write them.
            words = [value for each in branches for value in listed_values(each) or () if each.type in VALUES_OF_TYPE]
            value = either([self.value(part), *(lark_string(repr(word)) for word in words)])
            return lark.rule(f"{as_other} {value} {lark.literal(self._after_value)}")
        texts = [lark_string(value) for each in branches if each.type == "string" for value in each.values or ()]
        end = self._after_value.strip()
        texts += [_text_without(end, each) for each in branches if each.type == "string" and each.values is None]
        forms = [f"{as_string} {lark.between('', either(texts), self._after_value)}"] if texts else []
        if as_other != as_string and branches == self._schema.branches(True):
            forms.append(f"{as_other} {self.value(part)} {lark.literal(self._after_value)}")
        elif any(each.type == "null" for each in branches):
            forms.append(f"{as_other} {lark.between('', '/null|None/', self._after_value)}")
        return lark.rule(either(forms))


class LiteralGrammar(BareKeyGrammar):
    def __init__(self, lark: LarkBuilder, schema: Schema, syntax: Literals) -> None:
        super().__init__(lark, schema)
        self._syntax = syntax

    def arguments(self, branch: Branch) -> str | None:
        return self._enclosed(self._syntax.brackets, self.members(branch, self._argument, self._comma, in_order=False))

    def _argument(self, key: str | OtherKey, part: Any) -> str:
        return f"{self._lark.between('', self._bare_key(key), self._syntax.after_key)} {self.value(part)}"

    def _form(self, branch: Branch) -> str | None:
        syntax = self._syntax
        if syntax.brackets == "{}" and _has_bare_keys(branch):  # Python has bare keys only for a call's own arguments.
            return self.arguments(branch)
        if branch.values is not None or not _is_plain(branch):
            return super()._form(branch)
        if MARKER.fullmatch(syntax.quote):
            return self._lark.between(syntax.quote, _text_without(syntax.quote, branch), syntax.quote)
        length = repeat_count(branch.min_size, branch.max_size)
        return either([rf"""/{mark}([^{mark}\\]|\\[\\'"nrt]){length}{mark}/""" for mark in "'\""])

    def _key(self, key: str | OtherKey) -> str:
        return self._listed([key]) if isinstance(key, str) else super()._key(key)

    def _listed(self, values: list[Any]) -> str:
        """In the format's own syntax where that is safe, and always in JSON: LFM's template mixes the two."""
        simple = [value for value in values if re.fullmatch(r"[\w .,:/+-]*", str(value))]
        forms, quote = [super()._listed(values)], self._syntax.quote
        if texts := [lark_string(value) for value in simple if isinstance(value, str)]:
            forms.append(self._lark.between(quote, either(texts), quote))
        words = [self._syntax.write_value(value) for value in simple if value is None or isinstance(value, bool)]
        return either([*forms, *map(lark_string, words)])
