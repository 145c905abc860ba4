"""What proposes draft tokens, and the drafter that finds a sequence's last few tokens earlier in its own text."""

from collections.abc import Mapping
from typing import Protocol
from weakref import WeakKeyDictionary

from baton_engine.scheduling.sequence import Sequence

NGRAM_SIZES = (3, 2)
MIN_STREAK = 2


class Drafter(Protocol):
    def propose(self, limits: Mapping[Sequence, int], reads_prompts: bool) -> dict[Sequence, list[int]]:
        """Guess the next tokens of the sequences that decode in the next step, each up to its limit, which may be 0.

        At most `max_drafting_seqs` sequences are running. `reads_prompts` says that some are still in their prompt.
        """


class PromptLookup:
    """Tracks which earlier passage the text is repeating, and proposes that passage's next tokens.

    It proposes no more tokens than have matched in a row, so the rows wasted on a miss stay in proportion to the gain.
    """

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}  # n-gram -> the index after its latest occurrence
        self._num_seen = 0
        self._source: int | None = None  # where the next token is expected to be copied from
        self._streak = 0  # how many tokens in a row were copied from there

    def propose(self, token_ids: list[int], limit: int) -> list[int]:
        for index in range(self._num_seen, len(token_ids)):
            self._follow(token_ids, index)
        self._num_seen = len(token_ids)
        if self._source is None or self._streak < MIN_STREAK:
            return []
        return token_ids[self._source : self._source + min(limit, self._streak)]

    def _follow(self, token_ids: list[int], index: int) -> None:
        if self._source is not None and token_ids[self._source] == token_ids[index]:
            self._source += 1
            self._streak += 1
        else:
            self._source, self._streak = None, 0
        for size in NGRAM_SIZES:
            if index + 1 >= size:
                ngram = tuple(token_ids[index + 1 - size : index + 1])
                if self._source is None and ngram in self._after:
                    self._source, self._streak = self._after[ngram], size - NGRAM_SIZES[-1]
                self._after[ngram] = index + 1


class LookupDrafter:
    """Implements `Drafter`."""

    def __init__(self) -> None:
        self._lookups: WeakKeyDictionary[Sequence, PromptLookup] = WeakKeyDictionary()

    def propose(self, limits: Mapping[Sequence, int], reads_prompts: bool) -> dict[Sequence, list[int]]:
        return {
            sequence: self._lookups.setdefault(sequence, PromptLookup()).propose(sequence.token_ids, limit)
            for sequence, limit in limits.items()
            if limit
        }
