"""Converts plain values to a typed struct, and words a mismatch for the client, naming the field."""

import re
from typing import Any, TypeVar

import msgspec

from baton_shared.errors import RequestError

Target = TypeVar("Target")

MAX_QUOTED_LENGTH = 200
PLACE = re.compile(r" - at (?:`key` in )?`\$\.?([^`]*)`$")
MISSING = re.compile(r"Object missing required field `(\w+)`")


def convert(value: Any, kind: type[Target], where: str = "") -> Target:
    """A number may have any spelling, such as "0.5" or 3.0. `where` is the value's own place in the request."""
    try:
        return msgspec.convert(value, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        problem = str(error)
    path = [where]
    if place := PLACE.search(problem):
        problem = problem[: place.start()]
        path.append(place[1].removesuffix("[...]"))
    if missing := MISSING.fullmatch(problem):
        problem = "This field is required"
        path.append(missing[1])
    param = ".".join(filter(None, path)).replace(".[", "[")
    raise RequestError(f"{param or 'The body'}: {shorten(problem)}.", param=param or None)


def shorten(text: str) -> str:
    """For a client's own words, where an error quotes them."""
    return text if len(text) <= MAX_QUOTED_LENGTH else text[:MAX_QUOTED_LENGTH] + "..."
