"""Writes the grammar of the JSON that a schema allows.

llguidance compiles schemas too, but it keeps optional properties in the schema's order, so a model that writes another
first can never come back to it. It also refuses much that pydantic and zod write. So it gets only strings and numbers.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import regex

from baton_preprocess.grammars.branch import Branch, all_of, intersect
from baton_preprocess.grammars.checks import cannot_enforce
from baton_preprocess.grammars.lark import MAX_TRACKED, LarkBuilder, either, lark_string, repeat_count
from baton_preprocess.grammars.scalars import quoted, scalar_grammar, scientific_numbers, text_terminal
from baton_preprocess.grammars.schema import Schema
from baton_shared.errors import RequestError
from baton_shared.markup_formats import to_json

WHITESPACE = r"/( |\n[ \t]{0,20})?/"  # at each gap in JSON: room for indentation, and none for a loop
MAX_ALTERNATIVES = 900  # at one place; llguidance's parser gives up at 2,000 items, and each takes up to two
MAX_OPTIONAL_ITEMS = 256  # of `prefixItems`, each of which is a rule within the one before
VALUES_OF_TYPE: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
MATCH_SECONDS = 0.1  # for a client's pattern on one property's name


@dataclass(frozen=True)
class OtherKey:
    """The key of a property that the schema does not list."""

    text: Branch
    other_than: tuple[str, ...]
    unmatched: tuple[str, ...]  # patterns


WriteMember: TypeAlias = Callable[[str | OtherKey, Any], str]  # from a key and the schema of its value


def json_value(lark: LarkBuilder, root: Any, where: str, any_whitespace: bool = True) -> str:
    schema = Schema(root, where)
    schema.check_limits()
    grammar = JsonGrammar(lark, schema, any_whitespace)
    return grammar.finish(grammar.value(root))


class JsonGrammar:
    """Its methods return expressions. A tool format whose arguments are only like JSON overrides some of them."""

    def __init__(self, lark: LarkBuilder, schema: Schema, any_whitespace: bool = True) -> None:
        self._lark = lark
        self._schema = schema
        self._blank = WHITESPACE if any_whitespace else ""
        self._comma = lark.terminal(f'{self._blank} "," {self._blank}')
        self._colon = lark.terminal(f'{self._blank} ":" {self._blank}')
        self._names: dict[str, str] = {}  # of the rules, by their part of the schema as JSON
        self._undefined: list[tuple[str, Any]] = []

    def value(self, part: Any) -> str:
        """The name of a rule that `finish` defines, so a part may refer to itself."""
        text = json.dumps(part)
        if text not in self._names:
            self._schema.count_work(1 + len(text) // 100)
            self._names[text] = self._lark.new_name()
            self._undefined.append((self._names[text], part))
        return self._names[text]

    def finish(self, expression: str) -> str:
        while self._undefined:
            name, part = self._undefined.pop()
            forms = list(dict.fromkeys(filter(None, map(self._form, self._schema.branches(part)))))
            if not forms:
                self._schema.refuse(f"No value fits {to_json(part)[:200]}.")
            self._lark.define(name, self._either(forms) if forms else self.value(True))
        return expression

    def _either(self, forms: list[str]) -> str:
        if len(forms) > MAX_ALTERNATIVES:
            reason = f"It may have at most {MAX_ALTERNATIVES} alternatives or optional properties in one place."
            raise cannot_enforce(self._schema.where, reason)
        return either(forms)

    def _form(self, branch: Branch) -> str | None:
        """None if the branch allows no value."""
        if branch.type in ("string", "integer", "number") and replace(branch, values=None) != Branch(branch.type):
            return self._scalar(branch)
        if (values := listed_values(branch)) is not None:
            return self._listed(values)
        if branch.type == "array":
            return self._array(branch)
        if branch.type == "object":
            return self._enclosed("{}", self.members(branch, self._member, self._comma))
        return self._scalar(branch)

    def _listed(self, values: list[Any]) -> str:
        texts = [json.dumps(value, ensure_ascii=False, separators=(",", ":")) for value in values]
        spaced = list(map(to_json, values)) if self._blank else []
        return self._lark.terminal(" | ".join(map(lark_string, dict.fromkeys(texts + spaced))))

    def _scalar(self, branch: Branch) -> str:
        try:
            form = self._lark.subgrammar(scalar_grammar(branch), self._schema.where)
        except (RequestError, ValueError, RecursionError) as error:
            reason = str(error).partition("cannot be enforced. ")[2] or f"{error}."
            subject = f'For "pattern" {to_json(branch.patterns)[1:-1][:200]}: ' if branch.patterns else ""
            self._schema.refuse(subject + reason)
            return self._scalar(Branch(branch.type))
        return either([form, *scientific_numbers(branch)])

    def _enclosed(self, brackets: str, inside: tuple[str, bool] | None) -> str | None:
        """`inside` is the expression for one or more members, if there can be any, and whether there may be none."""
        if inside is None:
            return None
        (members, may_be_empty), (opening, closing) = inside, map(lark_string, brackets)
        opened = self._lark.terminal(f"{opening} {self._blank}")
        forms = [f"{opened} {members} {self._lark.terminal(f'{self._blank} {closing}')}"] if members else []
        return either([*forms, f"{opened} {closing}"] if may_be_empty else forms)

    def _array(self, branch: Branch) -> str | None:
        schemas = [*branch.prefix_items, branch.items]  # the last one repeats
        most = min([branch.max_size, *(index for index, each in enumerate(schemas) if not self._schema.branches(each))])
        if branch.min_size > most:
            return None
        if not most:
            return self._enclosed("[]", ("", True))
        if branch.unique and not branch.prefix_items and (values := self._few_values(branch.items)):
            if branch.min_size > len(values):
                return None
            members = [self._listed([value]) for value in values]
            items = self._lark.each_once([], members, self._comma, in_order=False, count=(branch.min_size, most))
        else:
            items = self._items(branch, most)
        return self._enclosed("[]", (items, not branch.min_size))

    def _items(self, branch: Branch, most: float) -> str:
        first = [
            self.value(branch.item_schema(index)) for index in range(int(min(most, len(branch.prefix_items) or 1)))
        ]
        if len(first) - branch.min_size > MAX_OPTIONAL_ITEMS:
            raise cannot_enforce(self._schema.where, f"prefixItems may have {MAX_OPTIONAL_ITEMS} beyond minItems.")
        rest = ""
        if most > len(first):
            count = repeat_count(max(0, branch.min_size - len(first)), most - len(first))
            rest = f"({self._comma} {self.value(branch.items)}){count}"
        for index in reversed(range(1, len(first))):
            rest = f"{self._comma} {first[index]} {rest}"
            if index >= branch.min_size:
                rest = self._lark.rule(f"({rest})?")
        return f"{first[0]} {rest}"

    def _few_values(self, part: Any) -> list[Any] | None:
        """All that the part allows, if they are few enough for a grammar to remember which ones it has written."""
        values: dict[str, Any] = {}
        for branch in self._schema.branches(part):
            if (listed := listed_values(branch) or _small_range(branch)) is None:
                return None
            values |= {to_json(value): value for value in listed}
        return list(values.values()) if len(values) <= MAX_TRACKED else None

    def members(
        self, branch: Branch, member: WriteMember, separator: str, in_order: bool = True
    ) -> tuple[str, bool] | None:
        """An object's members, as `_enclosed` takes them."""
        listed, unlisted = self._properties(branch)
        if not listed.keys() >= set(branch.required) or len(branch.required) > branch.max_size:
            return None
        required = [member(key, part) for key, part in listed.items() if key in branch.required]
        optional = [member(key, part) for key, part in listed.items() if key not in branch.required]
        others = [member(key, part) for key, part in unlisted]
        if branch.min_size > len(listed) and not others:
            return None
        if branch.min_size > len(required) or branch.max_size < (math.inf if others else len(listed)):
            members = self._counted_members(branch, required, optional, others, separator, in_order)
        else:
            members = self._free_members(required, optional, others, separator, in_order)
        return members, not required and not branch.min_size

    def _free_members(
        self, required: list[str], optional: list[str], others: list[str], separator: str, in_order: bool
    ) -> str:
        # Optional properties beyond those that can be tracked may come more than once, as unlisted ones may.
        num_tracked = max(0, MAX_TRACKED - len(required))
        optional, others = optional[:num_tracked], others + optional[num_tracked:]
        other = self._lark.rule(self._either(others)) if others else ""
        if optional or (not in_order and 0 < len(required) <= MAX_TRACKED):
            return self._lark.each_once(required, optional, separator, in_order=in_order, other=other)
        if not other:
            return f" {separator} ".join(required)
        more = f"({separator} {other})*"
        if not required:
            return f"{other} {more}"
        return f"({other} {separator})* " + f" {separator} ".join(f"{member} {more}" for member in required)

    def _counted_members(
        self,
        branch: Branch,
        required: list[str],
        optional: list[str],
        others: list[str],
        separator: str,
        in_order: bool,
    ) -> str:
        """A grammar can count either optional properties or unlisted ones, so an answer has only one of the kinds."""
        least, most = branch.min_size, branch.max_size
        if optional and most and least <= len(required) + len(optional) <= MAX_TRACKED:
            return self._lark.each_once(required, optional, separator, in_order=in_order, count=(least, most))
        members = required + optional[: max(0, least - len(required))]
        if not others or most == len(members):
            return f" {separator} ".join(members)
        other = self._lark.rule(self._either(others))
        members = members or [other]
        count = repeat_count(max(0, least - len(members)), most - len(members))
        return f" {separator} ".join(members) + (f" ({separator} {other}){count}" if most > len(members) else "")

    def _properties(self, branch: Branch) -> tuple[dict[str, Any], list[tuple[OtherKey, Any]]]:
        """The schema of each property that has a name of its own, and of each kind of other property."""
        branches, patterns = self._schema.branches, branch.pattern_properties
        texts = [each for each in branches(branch.property_names) if each.type == "string"]
        names = [*branch.properties, *branch.required]
        if has_few_names := all(each.values for each in texts):
            allowed = [name for each in texts for name in each.values or ()]
            names = [name for name in names if name in allowed] + (allowed if branch.written_others else [])
        listed = {name: self._named_property(branch, name) for name in names}
        unlisted = []
        for pattern, part in [] if has_few_names else [*patterns.items(), (None, branch.written_others)]:
            matching = Branch("string", patterns=(pattern,) if pattern else ())
            unmatched = tuple(each for each in patterns if each != pattern)
            keys = filter(None, (intersect(matching, each) for each in texts))
            unlisted += [(OtherKey(key, tuple(listed), unmatched), part) for key in keys if branches(part)]
        return {name: part for name, part in listed.items() if branches(part)}, unlisted

    def _named_property(self, branch: Branch, name: str) -> Any:
        parts = [branch.properties[name]] if name in branch.properties else []
        for pattern, part in branch.pattern_properties.items():
            self._schema.count_work(100)
            try:
                parts += [part] if regex.search(pattern, name, timeout=MATCH_SECONDS) else []
            except (regex.error, TimeoutError) as error:
                raise cannot_enforce(self._schema.where, f'"patternProperties" has a bad pattern: {error}.') from None
        return all_of(*parts) if parts or branch.other_properties is None else branch.other_properties

    def _member(self, key: str | OtherKey, part: Any) -> str:
        return f"{self._key(key)} {self._colon} {self.value(part)}"

    def _key(self, key: str | OtherKey) -> str:
        if isinstance(key, str):
            return lark_string(to_json(key))
        if key.text.values or not (key.other_than or key.unmatched):
            return self._scalar(key.text)
        return self._lark.subgrammar(quoted(self._key_terminal(key)), self._schema.where)

    def _key_terminal(self, key: OtherKey) -> str:
        try:
            return text_terminal(key.text, key.other_than, key.unmatched)
        except (ValueError, RecursionError) as error:
            raise cannot_enforce(self._schema.where, f"A pattern for keys cannot be used: {error}.") from None


def listed_values(branch: Branch) -> list[Any] | None:
    if branch.values is not None:
        return branch.values
    return VALUES_OF_TYPE.get(branch.type)


def _small_range(branch: Branch) -> list[int] | None:
    lowest, highest = max(branch.minimum, branch.exclusive_minimum), min(branch.maximum, branch.exclusive_maximum)
    if branch.type != "integer" or branch.multiples or highest - lowest > MAX_TRACKED:
        return None
    candidates = range(math.ceil(lowest), math.floor(highest) + 1)
    return [each for each in candidates if branch.exclusive_minimum < each < branch.exclusive_maximum]
