"""Refuses a constraint that is too large, that llguidance cannot compile, or that would fail in mid-answer."""

import json
import random
import re
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import msgspec
import numpy as np
from llguidance import LLMatcher, LLTokenizer

from baton_preprocess.threads import stop_if_abandoned
from baton_shared.errors import RequestError

Grammar: TypeAlias = dict[str, Any]  # one entry of llguidance's "grammars"

MAX_CHARACTERS = 262_144
MAX_DEPTH = 64
# llguidance follows references by recursion, and a chain of a few thousand steps overflows its stack.
MAX_CHAIN = 1500
MAX_REASON_LENGTH = 400

TRIAL_TOKENS = 256
# Of processor time. A trial that takes longer decides nothing, and after as long a request begins no further one.
TRIAL_SECONDS = 2.0
# A counted group, or a count within a repeated group. The states of such an expression multiply as text goes by.
NESTED_COUNT = re.compile(r"\)\s*\{\d|\}[^(){}]*\)[*+]")
OVER_A_LIMIT = re.compile("too many|max is")  # in llguidance's errors


class GrammarChecker:
    """For one request. The tokenizer takes a second to build, so it is asked for only when a check needs it."""

    def __init__(self, load_tokenizer: Callable[[], LLTokenizer]) -> None:
        self._load_tokenizer = load_tokenizer
        self._trial_seconds = 0.0

    def validate(self, grammars: list[Grammar], where: str, names_tokens: bool = False) -> str:
        """The text that the engine takes. The first grammar is the main one, and refers to the others by name."""
        stop_if_abandoned()
        text = json.dumps({"grammars": grammars}, ensure_ascii=False)
        failed, reasons = LLMatcher.validate_grammar_with_warnings(
            text, self._load_tokenizer() if names_tokens else None
        )
        if failed:
            raise cannot_enforce(where, " ".join(reasons[0].split())[:MAX_REASON_LENGTH])
        return text

    def check_part(self, grammar: Grammar, where: str, names_tokens: bool = False) -> None:
        """Also follow it for a while, if it is of a kind that can outgrow the engine's time for one token."""
        text = self.validate([grammar], where, names_tokens)
        if self._trial_seconds < TRIAL_SECONDS and (names_tokens or NESTED_COUNT.search(text)):
            tokenizer, started = self._load_tokenizer(), time.thread_time()
            has_failed = _outgrows_limits(tokenizer, text)
            self._trial_seconds += time.thread_time() - started
            if has_failed:
                raise cannot_enforce(
                    where,
                    "It can match the same text in too many ways. Lower the counts of nested repeats, make the"
                    r" separator between repeats mandatory, or write [A-Za-z0-9_] for \w.",
                )


@lru_cache(256)
def _outgrows_limits(tokenizer: LLTokenizer, grammar: str) -> bool:
    """Draws at random from the allowed tokens. Most of a vocabulary is words, so that makes a long, wordy answer."""
    deadline = time.thread_time() + TRIAL_SECONDS
    matcher, rng = LLMatcher(tokenizer, grammar, log_level=0), random.Random(0)
    for _ in range(TRIAL_TOKENS):
        stop_if_abandoned()
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
        if matcher.is_stopped() or not allowed.size or time.thread_time() > deadline:
            break
        matcher.consume_token(int(allowed[rng.randrange(allowed.size)]))
    return OVER_A_LIMIT.search(matcher.get_error().partition("\n")[0].lower()) is not None


def cannot_enforce(where: str, reason: str) -> RequestError:
    return RequestError(f"{where} cannot be enforced. {reason}", param=where)


def check_size(text: str, where: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"{where} may have at most {MAX_CHARACTERS} characters.", param=where)


def read_json_field(text: str, where: str) -> Any:
    try:
        value = msgspec.json.decode(text)
        too_deep = _depth(value) > MAX_DEPTH
    except RecursionError:
        too_deep = True
    except msgspec.MsgspecError as error:
        raise RequestError(f"{where} is not JSON: {error}.", param=where) from None
    if too_deep:
        raise RequestError(f"{where} is nested more than {MAX_DEPTH} deep.", param=where)
    return value


def children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, children(value)), default=0)
