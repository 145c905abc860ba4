"""What one sequence does to its logits before each token is sampled.

Penalties, bias and a minimum length edit single logits. Allowed tokens, bad words, a grammar and a thinking budget
make a mask.
"""

from collections import defaultdict
from functools import reduce

import numpy as np

from baton_engine.running.grammars import Matcher, mask_words
from baton_engine.running.staging import Array
from baton_engine.scheduling.plan import NewSequence
from baton_shared.messages.engine import Sampling
from baton_shared.messages.prompt import ThinkingBudget

NOTHING_LEFT = (
    "No token is left to draw: the output constraint, allowed_token_ids, bad_words and min_tokens rule out every one."
)


def needs_processor(sampling: Sampling) -> bool:
    has_mask = sampling.allowed_token_ids is not None or sampling.bad_words_token_ids
    return bool(has_mask or sampling.logit_bias or sampling.min_tokens or sampling.depends_on_history)


class BadWords:
    """Bans a word's last token wherever the answer ends with its other tokens. The prompt does not count."""

    def __init__(self, words: list[list[int]]) -> None:
        self._banned_after: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for *start, last in words:
            self._banned_after[tuple(start)].append(last)
        self._lengths = {len(start) for start in self._banned_after}

    def banned(self, answer: list[int]) -> list[int]:
        endings = (tuple(answer[len(answer) - length :]) for length in self._lengths if length <= len(answer))
        return [token for ending in endings for token in self._banned_after.get(ending, ())]


class ThinkingCounter:
    """Counts the answer's tokens of reasoning, and once the budget is spent, says which token closes it."""

    def __init__(self, budget: ThinkingBudget) -> None:
        self._budget = budget
        self._is_thinking = budget.is_open
        self._num_tokens = 0

    def record(self, answer: list[int]) -> None:
        """`answer` has grown by one token."""
        start, end = self._budget.start_token_ids, self._budget.end_token_ids
        if self._is_thinking:
            self._is_thinking = answer[-len(end) :] != end
            self._num_tokens += 1
        else:
            self._is_thinking = bool(start) and answer[-len(start) :] == start

    def forced_token(self, answer: list[int]) -> int | None:
        """The next token of the end marker, which the answer may have begun."""
        if not self._is_thinking or self._num_tokens < self._budget.max_tokens:
            return None
        end = self._budget.end_token_ids
        written = next((count for count in range(len(end) - 1, 0, -1) if answer[-count:] == end[:count]), 0)
        return end[written]


class LogitsProcessor:
    """Built from the tokens whenever a sequence starts to run, so a preemption or a resume changes no sample."""

    def __init__(self, new: NewSequence, vocab_size: int, matcher: Matcher | None) -> None:
        sampling = new.sampling
        self.sampling = sampling
        self._vocab_size = vocab_size
        self.matcher = matcher  # It has been given the answer so far.
        self._allowed = None if sampling.allowed_token_ids is None else _bits(sampling.allowed_token_ids, vocab_size)
        self._bad_words = BadWords(sampling.bad_words_token_ids)
        self._thinking = ThinkingCounter(sampling.thinking) if sampling.thinking else None
        self._answer: list[int] = []

        # A table with a column for each token that is edited, which grows as new tokens are sampled.
        penalized = new.token_ids[: new.prompt_length] if sampling.repetition_penalty != 1 else []
        stops = sampling.stop_token_ids if sampling.min_tokens else []
        ids = [token for token in dict.fromkeys([*sampling.logit_bias, *stops, *penalized]) if token < vocab_size]
        self._column_of = {token: column for column, token in enumerate(ids)}
        self._ids = np.array(ids, np.int32)
        self._bias = np.array([sampling.logit_bias.get(token, 0) for token in ids], np.float32)
        self._in_prompt = np.isin(self._ids, penalized)
        self._counts = np.zeros(len(ids), np.float32)
        self._stop_columns = [self._column_of[token] for token in stops if token < vocab_size]
        for token in new.token_ids[new.prompt_length :]:
            self._append(token)

    def record(self, token: int) -> None:
        """Note a sampled token. Only a sampling that `depends_on_history` reads what this keeps."""
        if self.matcher:
            self.matcher.consume(token)
        self._append(token)

    def _append(self, token: int) -> None:
        self._answer.append(token)
        if self._thinking:
            self._thinking.record(self._answer)
        if self.sampling.has_penalties:
            column = self._column_of.setdefault(token, len(self._column_of))
            if column == len(self._ids):
                tables: list[Array] = [self._ids, self._bias, self._in_prompt, self._counts]
                grown = [np.pad(table, (0, column + 16)) for table in tables]
                self._ids, self._bias, self._in_prompt, self._counts = grown
            self._ids[column] = token
            self._counts[column] += 1

    def edits(self, index: int) -> tuple[Array, Array, Array]:
        """(ids, penalties, offsets) for the answer's token number `index`."""
        sampling, used = self.sampling, len(self._column_of)
        counts = self._counts[:used]
        penalties = np.where(self._in_prompt[:used] | (counts > 0), sampling.repetition_penalty, 1)
        offsets = self._bias[:used] - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        if index < sampling.min_tokens:
            offsets[self._stop_columns] = -np.inf
        return self._ids[:used], penalties, offsets

    def mask(self) -> Array | None:
        """A bit for each token that may come next, or None if any may."""
        masks = [self.matcher.mask] if self.matcher else []
        if self._thinking and (forced := self._thinking.forced_token(self._answer)) is not None:
            # The forced token waits while a grammar forbids it, such as in the middle of a character.
            only_forced = _bits([forced], self._vocab_size)
            if all((mask & only_forced).any() for mask in masks):
                return only_forced
        if self._allowed is not None:
            masks.append(self._allowed)
        if banned := self._bad_words.banned(self._answer):
            masks.append(~_bits(banned, self._vocab_size))
        return reduce(np.bitwise_and, masks) if masks else None

    def explain_dead_end(self, index: int) -> str | None:
        """Why no token could be sampled, if this processor can be the reason."""
        if self.matcher and (error := self.matcher.error):
            return f"The request's grammar (its schema, regular expression or tools) could not be followed: {error}"
        if (mask := self.mask()) is None:
            return None
        ids, _, offsets = self.edits(index)
        allowed = np.unpackbits(mask.view(np.uint8), count=self._vocab_size, bitorder="little")
        allowed[ids[np.isneginf(offsets)]] = 0
        return None if allowed.any() else NOTHING_LEFT


def _bits(token_ids: list[int], vocab_size: int) -> Array:
    allowed = np.zeros(mask_words(vocab_size) * 32, np.bool_)
    allowed[token_ids] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)
