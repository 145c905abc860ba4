"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_right
from collections.abc import Sequence


def first_stop(stops: Sequence[str], text: str, seen: int) -> tuple[int, str] | None:
    """The start and the text of the stop string that ends first, past the `seen` characters; the longest of a tie."""
    found = [
        (start + len(stop), start, stop)
        for stop in stops
        if stop and (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
    ]
    return min(found)[1:] if found else None


def unfinished_from(sorted_strings: Sequence[str], text: str) -> int:
    """Where the longest end of `text` starts that more text could make into one of the strings.

    A caller that keeps only that end passes over each character once, so its time is level in the text's length.
    """
    for start in range(len(text)):
        end = text[start:]
        after = bisect_right(sorted_strings, end)
        if after < len(sorted_strings) and sorted_strings[after].startswith(end):
            return start
    return len(text)
