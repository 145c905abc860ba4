"""Parses a JSON body, within stated limits."""

import codecs
import json
import re
from array import array
from itertools import accumulate
from typing import Any

import msgspec

from baton_shared.errors import RequestError

MAX_DEPTH = 64
MAX_VALUES = 2_000_000
STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes
NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
SURROGATE = re.compile(r"[\ud800-\udfff]")


def parse_json(raw: bytes) -> dict[str, Any]:
    """A body's fields, less the null ones: null means absent."""
    raw = raw.removeprefix(codecs.BOM_UTF8)
    _check_shape(raw)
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
