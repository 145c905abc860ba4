"""Converts a body's fields to a struct, and decides what becomes of those that the struct does not declare.

A struct at any depth may describe such fields in three class variables:

- `ALIASES` maps other servers' names to its own.
- `UNSUPPORTED` has the fields that would change the answer, each with the values at which it does not. Any other value
  is refused.
- `NO_EFFECT` has the fields that cannot change the answer. They are accepted without a word.

Any other field is ignored and reported, unless it is a misspelling of one that matters. A null field counts as absent.

A struct that stands for objects of many types lists those that Baton reads in `READ_TYPES`. An object of another type,
such as a hosted tool's, may have any fields, and all but `type` are dropped unread.
"""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any, TypeAlias, TypeVar, get_args
from urllib.parse import quote

import msgspec
from msgspec import Struct

from baton_api.validation import convert, shorten
from baton_shared.errors import RequestError
from baton_shared.misspelling import MAX_NAME_LENGTH, intended_name

log = logging.getLogger(__name__)

Body = TypeVar("Body", bound=Struct)
Path: TypeAlias = tuple[str | int, ...]

IGNORED_FIELDS_HEADER = "X-Ignored-Fields"
MAX_IGNORED_NAMES = 128  # Further unknown fields of one request are ignored without a look.
MAX_HEADER_LENGTH = 1024
MAX_LOGGED_NOTICES = 1024
INDEX = re.compile(r"\[\d+\]")
# Other servers' fields that are one letter away from one of Baton's, and are not misspellings of it.
LOOKALIKES = {"context", "mode", "models", "reasoning_format", "speed"}

_logged: set[str] = set()


def parse_fields(fields: dict[str, Any], kind: type[Body], strict: bool = False) -> tuple[Body, dict[str, str]]:
    """The struct, and the fields that it ignores, each with the reason. If `strict`, an unknown field is refused."""
    checker = _Checker(strict)
    checker.check_object(fields, _rules(kind), ())
    return convert(fields, kind), checker.ignored


def report_ignored(ignored: dict[str, str]) -> str:
    """Log the names, and give them as a header's value. They are the client's text, so they are percent-encoded."""
    for name, reason in ignored.items():
        log_skipped(f"the field {name}", reason)
    listing = ", ".join(quote(name, safe="[]") for name in ignored)
    if len(listing) > MAX_HEADER_LENGTH or len(ignored) >= MAX_IGNORED_NAMES:
        return listing[:MAX_HEADER_LENGTH].rsplit(", ", 1)[0] + ", ..."
    return listing


def log_skipped(what: str, why: str) -> None:
    """Tell the operator once, since a client sends the same with every request."""
    what = quote(shorten(what), safe="[] '")
    if what in _logged or len(_logged) >= MAX_LOGGED_NOTICES:
        return
    _logged.add(what)
    log.warning("Skipping %s in requests: %s", what, why)
    if len(_logged) == MAX_LOGGED_NOTICES:
        log.warning("That makes %d such notices, and no more will be logged", MAX_LOGGED_NOTICES)


def structs_within(kinds: Iterable[type[Struct]]) -> set[type[Struct]]:
    """These structs, and those that their fields hold at any depth."""
    found: set[type[Struct]] = set()
    while new := set(kinds) - found:
        found |= new
        kinds = [inner for kind in new for structs in _rules(kind).nested.values() for inner in structs.values()]
    return found


def undeclared_properties(kind: type[Struct], declared: dict[str, Any]) -> dict[str, Any]:
    """JSON schemas for the fields in a struct's class variables, given those of its declared fields."""
    rules = _rules(kind)
    no_effect: dict[str, Any] = {name: {} for name in sorted(rules.accepted - declared.keys())}
    aliases = {alias: declared[name] for alias, name in rules.aliases.items()}
    return no_effect | aliases | {name: {"enum": values or [None]} for name, values in rules.unsupported.items()}


class _Rules:
    """What one struct says about the fields of a JSON object."""

    def __init__(self, kind: type[Struct]) -> None:
        declared, config = msgspec.structs.fields(kind), kind.__struct_config__
        self.aliases: dict[str, str] = getattr(kind, "ALIASES", {})
        self.unsupported: dict[str, list[Any]] = getattr(kind, "UNSUPPORTED", {})
        self.read_types: set[str] = getattr(kind, "READ_TYPES", set())
        no_effect: set[str] = getattr(kind, "NO_EFFECT", set())
        self.types = {field.encode_name: field.type for field in declared}
        names = self.types.keys() | ({config.tag_field} if config.tag_field else set())
        self.accepted = (names | no_effect) - self.unsupported.keys()
        significant = sorted((names | self.aliases.keys() | self.unsupported.keys()) - no_effect)
        self.intended_name = lru_cache(MAX_IGNORED_NAMES)(partial(intended_name, names=significant))
        # For each field that holds structs: those structs by their `type`, or under None if there is only one.
        self.nested = {name: structs for name, each in self.types.items() if (structs := dict(_structs_in(each)))}


_rules = cache(_Rules)


def _structs_in(annotation: Any) -> Iterator[tuple[str | int | None, type[Struct]]]:
    if isinstance(annotation, type) and issubclass(annotation, Struct):
        yield annotation.__struct_config__.tag, annotation
    for argument in get_args(annotation):
        yield from _structs_in(argument)


class _Checker:
    """Walks one body. It drops null fields and renames aliases in place."""

    def __init__(self, strict: bool) -> None:
        self.ignored: dict[str, str] = {}  # Names have no indexes, as in `messages[].weight`.
        self._strict = strict
        self._unknown: set[tuple[_Rules, str]] = set()
        self._unread_types: set[str] = set()

    def check_object(self, fields: dict[str, Any], rules: _Rules, path: Path) -> None:
        if rules.read_types and isinstance(kind := fields.get("type"), str) and kind not in rules.read_types:
            self._check_unread_type(kind, rules, path)
            fields.clear()
            fields["type"] = kind
        for name, value in list(fields.items()):
            if value is None:
                if fields[name] is None:  # An alias may have filled it.
                    del fields[name]
            elif name in rules.aliases:
                self._rename(fields, name, rules, path)
            elif name in rules.unsupported:
                _require_neutral(fields.pop(name), rules.unsupported[name], (*path, name))
            elif name not in rules.accepted and len(self.ignored) < MAX_IGNORED_NAMES:
                self._check_unknown(name, rules, path)
        for name, structs in rules.nested.items():
            if name in fields:
                self._check_nested(fields[name], structs, (*path, name))

    def _check_nested(self, value: Any, structs: dict[str | int | None, type[Struct]], path: Path) -> None:
        if isinstance(value, list):
            for index, each in enumerate(value):
                self._check_nested(each, structs, (*path, index))
        elif isinstance(value, dict) and (kind := structs.get(None) or structs.get(str(value.get("type")))):
            self.check_object(value, _rules(kind), path)

    def _rename(self, fields: dict[str, Any], alias: str, rules: _Rules, path: Path) -> None:
        """The alias wins over Baton's own name, as it does on the server that it comes from."""
        name = rules.aliases[alias]
        convert(fields[alias], rules.types[name], _spell((*path, alias)))  # An error names what the client sent.
        if fields.get(name) not in (None, fields[alias]):
            self.ignored[INDEX.sub("[]", _spell((*path, name)))] = f"{alias} overrides it"
        fields[name] = fields.pop(alias)

    def _check_unread_type(self, kind: str, rules: _Rules, path: Path) -> None:
        if kind in self._unread_types or len(self._unread_types) >= MAX_IGNORED_NAMES:
            return
        self._unread_types.add(kind)
        if intended := intended_name(kind, rules.read_types):
            param = _spell((*path, "type"))
            raise RequestError(f"{param} cannot be {kind}. Did you mean {intended}?", param=param)

    def _check_unknown(self, name: str, rules: _Rules, path: Path) -> None:
        name = name[: MAX_NAME_LENGTH + 1]
        if (rules, name) in self._unknown:  # Every message of a long conversation may have it.
            return
        self._unknown.add((rules, name))
        param = _spell((*path, name))
        intended = None if name in LOOKALIKES else rules.intended_name(name)
        if intended or self._strict:
            advice = f"Did you mean {intended}?" if intended else "Leave it out: this server has --strict-fields."
            problem = f"{param} is not a field of this request. {advice}"
            raise RequestError(problem, param=param, code="unsupported_parameter")
        self.ignored[INDEX.sub("[]", param)] = "Baton does not know it"


def _require_neutral(value: Any, neutral_values: list[Any], path: Path) -> None:
    for neutral in neutral_values:
        with suppress(msgspec.ValidationError):
            if value == neutral or msgspec.convert(value, type(neutral), strict=False) == neutral:
                return
    param = _spell(path)
    allowed = "".join(f", or send {msgspec.json.encode(each).decode()}" for each in neutral_values)
    raise RequestError(f"{param} is not supported. Leave it out{allowed}.", param=param, code="unsupported_parameter")


def _spell(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
