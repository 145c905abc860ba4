"""Parses a JSON body into a struct, within stated limits, and refuses by name any field that it would ignore."""

import codecs
import re
from array import array
from difflib import get_close_matches
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from baton_api.validation import convert, shorten
from baton_shared.errors import RequestError

Body = TypeVar("Body", bound=msgspec.Struct)

MAX_DEPTH = 64
MAX_VALUES = 2_000_000
STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes
NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def parse_json(raw: bytes) -> dict[str, Any]:
    """A body's fields, less the null ones: null means absent."""
    raw = raw.removeprefix(codecs.BOM_UTF8)
    _check_shape(raw)
    try:
        fields = msgspec.json.decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(
            f"The body is not valid JSON in UTF-8 ({error}). NaN, Infinity and lone surrogates are not allowed."
        ) from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


def parse_fields(fields: dict[str, Any], kind: type[Body]) -> Body:
    """A struct may list, in a class variable `UNSUPPORTED`, fields that it takes only at values that do nothing."""
    unsupported: dict[str, list[Any]] = getattr(kind, "UNSUPPORTED", {})
    known = kind.__struct_encode_fields__
    for name, value in fields.items():
        if name in known or value in unsupported.get(name, ()):
            continue
        if name in unsupported:
            allowed = "".join(f", or send {msgspec.json.encode(each).decode()}" for each in unsupported[name])
            problem = f"{name} is not supported. Leave it out{allowed}."
        else:
            name = shorten(name)
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, known, 1))
            problem = f"{name} is not a field of this request.{hint}"
        raise RequestError(problem, param=name, code="unsupported_parameter")
    return convert(fields, kind)


def _check_shape(raw: bytes) -> None:
    """Bound depth and the number of values before anything is built from them."""
    if len(raw) <= MAX_VALUES and raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH:
        return
    too_many = RequestError(f"The body holds more than {MAX_VALUES:,} JSON values.", status=413)
    skeleton, strings = STRING.subn(b"", raw, count=MAX_VALUES)
    changes = skeleton.translate(DEPTH_CHANGES, NOT_BRACKETS)
    if max(strings + 1, skeleton.count(b",") + len(changes) // 2) > MAX_VALUES:
        raise too_many
    if max(accumulate(array("b", changes)), default=0) > MAX_DEPTH:
        raise RequestError(f"The body's JSON is nested more than {MAX_DEPTH} levels deep.")
