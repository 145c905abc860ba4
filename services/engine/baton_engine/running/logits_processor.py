"""What one sequence does to its logits before a draw: penalties, bias, a minimum length, allowed tokens, a grammar."""

import numpy as np

from baton_engine.running.grammars import Grammar, mask_words
from baton_engine.running.staging import Array
from baton_engine.scheduling.plan import Admission
from baton_shared.messages.engine import Sampling


def has_edits(sampling: Sampling) -> bool:
    restricted = sampling.logit_bias or sampling.min_tokens or sampling.allowed_token_ids is not None
    return bool(restricted or sampling.depends_on_history)


class LogitsProcessor:
    """Is rebuilt from the tokens at each admission, so a preempted or resumed sequence draws as it would have."""

    def __init__(self, admission: Admission, vocab_size: int, grammar: Grammar | None) -> None:
        sampling = admission.sampling
        prompt = admission.token_ids[: admission.prompt_length]
        answer = admission.token_ids[admission.prompt_length :]
        self.sampling = sampling
        self.grammar = grammar
        self._allowed = None if sampling.allowed_token_ids is None else _bits(sampling.allowed_token_ids, vocab_size)

        # A table with a column for each token that is edited, which grows as new tokens are drawn.
        repeated = prompt if sampling.repetition_penalty != 1 else []
        early = sampling.stop_token_ids if sampling.min_tokens else []
        ids = [token for token in dict.fromkeys([*sampling.logit_bias, *early, *repeated]) if token < vocab_size]
        self._column_of = {token: column for column, token in enumerate(ids)}
        self._ids = np.array(ids, np.int32)
        self._bias = np.array([sampling.logit_bias.get(token, 0) for token in ids], np.float32)
        self._in_prompt = np.isin(self._ids, repeated)
        self._counts = np.zeros(len(ids), np.float32)
        self._stop_columns = [self._column_of[token] for token in early if token < vocab_size]
        for token in answer:
            self.record(token)

    def record(self, token: int) -> None:
        """Note a drawn token. Only a sampling that `depends_on_history` needs this."""
        if self.grammar:
            self.grammar.consume(token)
        if self.sampling.has_penalties:
            column = self._column_of.setdefault(token, len(self._column_of))
            if column == len(self._ids):
                tables: list[Array] = [self._ids, self._bias, self._in_prompt, self._counts]
                self._ids, self._bias, self._in_prompt, self._counts = (np.pad(x, (0, column + 16)) for x in tables)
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
        if self.grammar is None:
            return self._allowed
        return self.grammar.mask() if self._allowed is None else self.grammar.mask() & self._allowed

    def explain_dead_end(self, index: int) -> str | None:
        """Why no token could be drawn, if these edits can be the reason."""
        if self.grammar and (error := self.grammar.error):
            return f"The output constraint could not be followed: {error}"
        if (mask := self.mask()) is None:
            return None
        ids, _, offsets = self.edits(index)
        if (mask & ~_bits(ids[np.isneginf(offsets)].tolist(), 32 * len(mask))).any():
            return None
        return "No token is left to draw: the output constraint, allowed_token_ids and min_tokens rule out every one."


def _bits(token_ids: list[int], vocab_size: int) -> Array:
    allowed = np.zeros(mask_words(vocab_size) * 32, np.bool_)
    allowed[token_ids] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)
