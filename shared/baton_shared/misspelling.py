"""Tells a misspelt name from one that is merely unknown."""

from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches

MAX_NAME_LENGTH = 64
LETTERS_PER_FURTHER_SLIP = 10


def intended_name(given: str, names: Iterable[str]) -> str | None:
    """The name that `given` misses by one wrong, missing, extra or swapped letter, or by two if the name is long.

    Case, dashes and underscores do not count, so `topP` stands for `top_p`.
    """
    if len(given) > MAX_NAME_LENGTH:
        return None
    letters, by_letters = _letters(given), {_letters(name): name for name in names}
    for close in get_close_matches(letters, by_letters, cutoff=0.75):
        in_common = sum(match.size for match in SequenceMatcher(None, letters, close).get_matching_blocks())
        if max(len(letters), len(close)) - in_common <= 1 + len(close) // LETTERS_PER_FURTHER_SLIP:
            return by_letters[close]
    return None


def _letters(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")
