"""Reads how long an idle model stays loaded, in the forms that Ollama takes."""

import math
import re

UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,20})?"
PART = re.compile(rf"({NUMBER})({'|'.join(UNIT_SECONDS)})")
DURATION = re.compile(rf"-?(?:({NUMBER})|(?:{PART.pattern}){{1,8}})")
LONGEST_SECONDS = 10 * 365 * 86400.0  # A longer time counts as for ever, so that every expiry has a date.


def keep_alive_seconds(given: str | float) -> float:
    """From seconds, or from a duration such as 1h30m. A negative one means for ever, which is infinity."""
    if isinstance(given, str):
        if (match := DURATION.fullmatch(given.strip())) is None:
            raise ValueError("it must be seconds or a duration such as 90s, 10m or 1h30m; -1 means for ever")
        length = float(match[1] or sum(float(count) * UNIT_SECONDS[unit] for count, unit in PART.findall(given)))
        given = -length if "-" in given else length
    return given if 0 <= given <= LONGEST_SECONDS else math.inf
