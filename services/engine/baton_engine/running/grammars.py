"""Follows a sequence through its grammar with llguidance, and says which tokens may come next."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from baton_engine.running.staging import Array
from baton_engine.sizes import ceil_div
from baton_shared.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

CACHED_GRAMMARS = 256


def mask_words(vocab_size: int) -> int:
    """A mask has one bit for each token, in int32 words."""
    return ceil_div(vocab_size, 32)


class Grammar:
    def __init__(self, matcher: "LLMatcher", vocab_size: int) -> None:
        self._matcher = matcher
        self._words = mask_words(vocab_size)

    @property
    def error(self) -> str:
        return self._matcher.get_error().partition("\n")[0]

    def consume(self, token: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)

    def mask(self) -> Array:
        """After an error nothing is allowed, which fails the request instead of ending it as if it were whole."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: self._words]
        return np.zeros(self._words, np.int32) if self._matcher.is_error() else bits


class GrammarCache:
    """Compiles each grammar once, on whichever thread asks first."""

    def __init__(self, load_tokenizer: Callable[[], "LLTokenizer"], vocab_size: int) -> None:
        self._tokenizer = cache(load_tokenizer)
        self._vocab_size = vocab_size
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile)

    def start(self, grammar: str) -> Grammar:
        return Grammar(self._compiled(grammar).deep_copy(), self._vocab_size)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer(), grammar, log_level=0)
        matcher.compute_bitmask()  # the first mask builds most of the lexer
        if matcher.is_error():
            raise RequestError(f"The output constraint does not compile: {Grammar(matcher, 0).error}")
        return matcher
