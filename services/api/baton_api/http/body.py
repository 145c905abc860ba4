"""Parses a JSON body, within stated limits."""

import codecs
import json
import re
from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import msgspec

from baton_shared.errors import RequestError

MAX_DEPTH = 64
MAX_VALUES = 2_000_000
# Decoding holds the GIL, and these cost several times what a number does. A bias may name a whole vocabulary.
MAX_STRINGS = 300_000  # the names of fields too
MAX_CONTAINERS = 100_000
LARGE_BODY_BYTES = 128 << 10  # A smaller body cannot pass those three limits.
SLICE_BYTES = 1 << 20
# Roughly what Python takes to hold any value, and what a string or a container takes on top of that.
VALUE_BYTES, STRING_BYTES, CONTAINER_BYTES = 40, 150, 200
DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes
NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
SURROGATE = re.compile(r"[\ud800-\udfff]")


def parse_json(raw: bytes) -> dict[str, Any]:
    """A body's fields, less the null ones: null means absent. Call `check_shape` first."""
    raw = raw.removeprefix(codecs.BOM_UTF8)
    try:
        fields = _decode(raw)
    except (msgspec.DecodeError, ValueError) as error:
        raise RequestError(
            f"The body is not valid JSON in UTF-8 ({error}). NaN and Infinity are not allowed."
        ) from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


def _decode(raw: bytes) -> Any:
    """A client that cuts an emoji in two keeps the half in its history. Such a lone surrogate becomes U+FFFD."""
    try:
        return msgspec.json.decode(raw)
    except msgspec.DecodeError:
        if not SURROGATE_ESCAPE.search(raw):
            raise
    unescaped = json.dumps(json.loads(raw.decode()), ensure_ascii=False)  # `json` joins the pairs and keeps the rest.
    return msgspec.json.decode(SURROGATE.sub("\ufffd", unescaped))


def check_shape(raw: bytes) -> int:
    """Bound the depth and the number of values before anything is built. Returns the memory that they will take."""
    if len(raw) < LARGE_BODY_BYTES and raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH:
        return 0
    values = strings = containers = depth = 0
    for skeleton, num_strings in _without_strings(raw):
        changes = skeleton.translate(DEPTH_CHANGES, NOT_BRACKETS)
        depths = array("q", accumulate(array("b", changes), initial=depth))
        if max(depths) > MAX_DEPTH:
            raise RequestError(f"The body's JSON is nested more than {MAX_DEPTH} levels deep.")
        depth, opened = depths[-1], changes.count(1)
        values, strings, containers = values + skeleton.count(b",") + opened, strings + num_strings, containers + opened
        for count, limit, what in (
            (values, MAX_VALUES, "values"),
            (strings, MAX_STRINGS, "strings and field names"),
            (containers, MAX_CONTAINERS, "objects and arrays"),
        ):
            if count > limit:
                raise RequestError(f"The body holds more than {limit:,} JSON {what}.", status=413)
    return VALUE_BYTES * values + STRING_BYTES * strings + CONTAINER_BYTES * containers


def _without_strings(raw: bytes) -> Iterator[tuple[bytes, int]]:
    """Slice by slice, so that no call holds the GIL for long: what lies outside strings, and how many of them begin."""
    in_string, backslash = False, b""
    for start in range(0, len(raw), SLICE_BYTES):
        text = (backslash + raw[start : start + SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        backslash = b"\\" if text.endswith(b"\\") else b""
        pieces = text.split(b'"')
        outside, inside = (pieces[1::2], pieces[2::2]) if in_string else (pieces[::2], pieces[1::2])
        yield b"".join(outside), len(inside)
        in_string ^= len(pieces) % 2 == 0
