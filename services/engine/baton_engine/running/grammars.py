"""Follows each sequence through its grammar with llguidance, on other threads than the step's.

A mask takes from microseconds to seconds and cannot be interrupted. While a request's masks are quick, its sequences
are scheduled like any other and the sampler waits a moment for them. Otherwise a sequence sits out steps until its mask
is ready. A mask that is late after all costs its sequence a preemption, and the others one `MASK_WAIT_SECONDS`.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from baton_engine.running.staging import Array
from baton_engine.sizes import ceil_div
from baton_shared.fair_threads import FairThreads
from baton_shared.messages.tenant import Tenant

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

CACHED_GRAMMARS = 256
MASK_WAIT_SECONDS = 0.05  # for all masks of one step
# These are processor time, averaged over a request's last `AVERAGED_MASKS` or so.
AVERAGED_MASKS = 8
CHEAP_MASK_SECONDS = 0.0002  # A request is quick if each of its masks takes no longer,
QUICK_STEP_SECONDS = 0.002  # or if all of them together take no longer than this.
SLOW_MASK_SECONDS = 0.005  # Slower ones all share one thread, which bounds what they take from the model.
MASKS_AFTER_A_LATE_ONE = 16  # before the request counts as quick again
# A request ends once its masks have fallen this much processor time behind a pace of one in `ALLOWED_MASK_SECONDS`.
ALLOWED_MASK_SECONDS, MAX_OVERDUE_SECONDS = 0.05, 20.0


def mask_words(vocab_size: int) -> int:
    """A mask has one bit for each token, in int32 words."""
    return ceil_div(vocab_size, 32)


class GrammarWorkers:
    """The threads and the compiled grammars. Its methods, and the public ones below, are for the step's thread."""

    def __init__(self, load_tokenizer: Callable[[], "LLTokenizer"], vocab_size: int) -> None:
        self.words = mask_words(vocab_size)
        self.compilers = FairThreads(2, "grammar")
        self.quick, self.slow = FairThreads(2, "mask"), FairThreads(1, "slow-mask")
        self.compile = lru_cache(CACHED_GRAMMARS)(self._compile)
        self.requests: dict[Hashable, RequestGrammar] = {}
        self.matchers: dict[int, Matcher] = {}  # by id, which is how a plan names one
        self.ids = count(1)
        self._tokenizer = cache(load_tokenizer)

    def open(self, grammar: str, tenant: Tenant) -> "SequenceGrammar":
        name = (tenant.request or object(), grammar)
        if name not in self.requests:
            self.requests[name] = RequestGrammar(self, name, grammar, tenant)
        return SequenceGrammar(self, self.requests[name])

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer(), grammar, log_level=0)
        matcher.compute_bitmask()  # The first mask builds most of the lexer.
        return matcher


class RequestGrammar:
    """What the choices of one request share. Their masks are made one at a time, so they hold at most one thread."""

    def __init__(self, workers: GrammarWorkers, name: Hashable, grammar: str, tenant: Tenant) -> None:
        self.name = name
        self.compiled = workers.compilers.submit(tenant, partial(workers.compile, grammar))
        self.num_sequences = self.num_matchers = 0
        self.mask_seconds = self.overdue_seconds = 0.0
        self.masks_until_trusted = 0
        self._workers, self._tenant = workers, tenant
        self._lock = threading.Lock()
        self._queue: deque[Matcher] = deque()  # A thread has the first, or has been asked for.

    @property
    def is_quick(self) -> bool:
        is_cheap = self.mask_seconds <= max(CHEAP_MASK_SECONDS, QUICK_STEP_SECONDS / max(1, self.num_matchers))
        return is_cheap and self.masks_until_trusted <= 0

    def queue(self, matcher: "Matcher") -> None:
        with self._lock:
            self._queue.append(matcher)
            if len(self._queue) == 1:
                self._ask_for_thread()

    def note_mask(self, seconds: float) -> None:
        self.mask_seconds += (seconds - self.mask_seconds) / AVERAGED_MASKS
        self.overdue_seconds = max(0.0, self.overdue_seconds + seconds - ALLOWED_MASK_SECONDS)
        self.masks_until_trusted -= 1

    def _ask_for_thread(self) -> None:
        threads = self._workers.slow if self.mask_seconds > SLOW_MASK_SECONDS else self._workers.quick
        threads.submit(self._tenant, self._work)

    def _work(self) -> None:
        self._queue[0].work()
        with self._lock:
            self._queue.popleft()
            if self._queue:
                self._ask_for_thread()


class Matcher:
    """One run of one sequence. A step that is taken back may still give it a token, so the next run gets a new one."""

    def __init__(self, request: RequestGrammar, words: int, answer: list[int]) -> None:
        self.ready = threading.Event()  # set while `mask` is that of the next token
        self.mask: Array = np.full(words, -1, np.int32)
        self.error = ""  # With one, nothing is allowed, which fails the request instead of ending it as if whole.
        self.is_closed = False
        self._request = request
        self._matcher: LLMatcher | None = None
        self._tokens = answer  # that it has yet to consume
        request.queue(self)

    def consume(self, token: int) -> None:
        if not self.is_closed:
            self._tokens = [token]
            self.ready.clear()
            self._request.queue(self)

    def wait(self, deadline: float) -> bool:
        """False if the mask is late. What is then sampled for the sequence must be dropped."""
        if not self.is_closed and not self.ready.wait(max(0.0, deadline - time.monotonic())):
            self.is_closed = True
            self._request.masks_until_trusted = MASKS_AFTER_A_LATE_ONE
        return not self.is_closed

    def work(self) -> None:
        try:
            self._advance()
        except BaseException as error:  # A panic in a Rust library is no `Exception`.
            self.error = str(error) or type(error).__name__
        if self.error:
            self.mask = np.zeros_like(self.mask)
        self.ready.set()

    def _advance(self) -> None:
        request = self._request
        if self.is_closed:
            return
        matcher = self._matcher = self._matcher or request.compiled.result().deep_copy()
        started = time.thread_time()
        for token in self._tokens:
            started = time.thread_time()  # Catching up with a resumed answer says nothing about its masks.
            if not (self.is_closed or matcher.is_stopped()):
                matcher.consume_token(token)
        self.mask = np.frombuffer(matcher.compute_bitmask(), np.int32)[: len(self.mask)]
        request.note_mask(time.thread_time() - started)
        if matcher.is_error():
            self.error = matcher.get_error().partition("\n")[0]
        elif request.overdue_seconds > MAX_OVERDUE_SECONDS:
            self.error = f"it takes {request.mask_seconds:.2f} s for each token. Make it less ambiguous."


class SequenceGrammar:
    """Implements `GrammarState`."""

    def __init__(self, workers: GrammarWorkers, request: RequestGrammar) -> None:
        self.matcher_id = 0
        self._workers, self._request = workers, request
        request.num_sequences += 1

    def can_start(self, answer: list[int]) -> bool:
        workers, request = self._workers, self._request
        if not request.compiled.done():
            return False
        if not self.matcher_id:
            self.matcher_id = next(workers.ids)
            workers.matchers[self.matcher_id] = Matcher(request, workers.words, answer)
            request.num_matchers += 1
        return workers.matchers[self.matcher_id].ready.is_set() or (request.is_quick and not answer)

    def can_sample(self, has_pending_token: bool) -> bool:
        is_ready = not has_pending_token and self._workers.matchers[self.matcher_id].ready.is_set()
        return is_ready or self._request.is_quick

    def stop(self) -> None:
        if matcher := self._workers.matchers.pop(self.matcher_id, None):
            matcher.is_closed = True
            self._request.num_matchers -= 1
        self.matcher_id = 0

    def close(self) -> None:
        self.stop()
        self._request.num_sequences -= 1
        if not self._request.num_sequences:
            self._request.compiled.cancel()
            del self._workers.requests[self._request.name]
