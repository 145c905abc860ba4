"""One choice of one request, as the scheduler tracks it."""

import time
from collections import abc
from itertools import accumulate

from baton_engine.scheduling.lookup import PromptLookup
from baton_engine.scheduling.plan import CrossSpan
from baton_shared.messages.engine import FinishReason, Generate, Logprobs, Output, Started
from baton_shared.messages.prompt import MediaUnit
from baton_shared.prefix import BLOCK_SIZE, PrefixChain

# A suspect stays isolated for this many new tokens, which covers those that its last engine drew but never sent.
ISOLATED_TOKENS = 4
FAILED_STEPS_BEFORE_ALONE = 3
MAX_CROSS_KEYS = 1 << 17  # in one sequence
FOR_EVER = 2**31 - 1


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class Sequence:
    def __init__(self, request: Generate, max_model_len: int, frames: abc.Sequence[bytes] = (), session: bytes = b""):
        prompt, sampling = request.prompt, request.sampling
        self.request = request
        self.frames = frames
        self.session = session
        self.token_ids = prompt.token_ids + request.output_ids
        self.prompt_length = len(prompt.token_ids)
        self.max_length = min(max_model_len, self.prompt_length + sampling.max_tokens)
        self.chain = PrefixChain(prompt.media, request.adapter.digest if request.adapter else "", request.cache_salt)
        self.cross_spans, self.cross_starts = _lay_out_cross_keys(prompt.media)
        self.num_cross_blocks = blocks_for(count_cross_keys(prompt.media))
        self.prompt_logprobs: list[Logprobs] | None = None if sampling.prompt_logprobs is None else []
        self.lookup: PromptLookup | None = None
        self.failed_steps = 0  # in a row, for lack of memory
        self.epoch = 0  # rises each time it leaves its slot, which makes its steps in flight stale
        self._isolated_until = len(self.token_ids) + ISOLATED_TOKENS if request.isolate else 0
        self._stop_ids = frozenset(sampling.stop_token_ids)
        self._arrival = time.monotonic()
        self._started: Started | None = None
        self._has_answered = False
        self._clear()

    def _clear(self) -> None:
        self.slot = -1
        self.blocks: list[int] = []
        self.cross_blocks: list[int] = []
        self.stored_cross_units: set[int] = set()
        self.num_computed_tokens = 0  # tokens whose KV is there once the steps in flight have run
        self.num_pending_tokens = 0  # tokens that those steps are drawing
        self.num_published = 0  # blocks

    def enter(self, slot: int, blocks: list[int], num_cached_blocks: int, cross_blocks: list[int]) -> None:
        self.slot, self.blocks, self.cross_blocks = slot, blocks, cross_blocks
        self.num_published = num_cached_blocks
        self.num_computed_tokens = num_cached_blocks * BLOCK_SIZE
        if self._started is None:
            self._started = Started(min(self.num_computed_tokens, self.prompt_length), time.monotonic() - self._arrival)

    def leave(self) -> None:
        self.epoch += 1
        self._clear()

    @property
    def is_new(self) -> bool:
        return self._started is None

    @property
    def runs_alone(self) -> bool:
        return len(self.token_ids) < self._isolated_until or self.failed_steps >= FAILED_STEPS_BEFORE_ALONE

    @property
    def reusable_blocks(self) -> int:
        """How many blocks may come from the prefix cache."""
        # The last token is always recomputed: a full hit would leave no logits to sample from. So is every token
        # whose logits the prompt logprobs still need.
        if self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length - 1:
            return len(self.prompt_logprobs) // BLOCK_SIZE
        return (len(self.token_ids) - 1) // BLOCK_SIZE

    def extend(self, token_ids: list[int], logprobs: list[Logprobs] | None) -> Output:
        """Take drawn tokens, up to the one that ends the sequence."""
        index = len(self.token_ids) - self.prompt_length
        reason: FinishReason | None = None
        for count, token in enumerate(token_ids, 1):
            if token in self._stop_ids:
                token_ids, reason = token_ids[:count], "stop"
                break
        self.token_ids += token_ids
        if reason is None and len(self.token_ids) >= self.max_length:
            reason = "length"
        output = Output(self.request.id, index, token_ids, reason)
        if logprobs is not None:
            top = self.request.sampling.logprobs
            kept = logprobs[: len(token_ids)]
            output.logprobs = [Logprobs(x.logprob, x.rank, x.top_ids[:top], x.top_logprobs[:top]) for x in kept]
        if not self._has_answered and self._started:
            self._has_answered, self._started.prompt_logprobs = True, self.prompt_logprobs
            output.started = self._started
        return output


def count_cross_keys(media: abc.Sequence[MediaUnit]) -> int:
    return sum(unit.rows for unit in media if unit.cross_keys)


def _lay_out_cross_keys(media: abc.Sequence[MediaUnit]) -> tuple[list[CrossSpan], list[tuple[int, int]]]:
    """Gives who sees which keys, and where each unit's keys and its padding start.

    The units' keys lie end to end, and all padding after them, so that what any token sees is one range.
    """
    starts = list(accumulate((unit.cross_keys for unit in media), initial=0))
    padding_starts = list(accumulate((unit.padding_keys for unit in media), initial=starts[-1]))
    spans = [
        CrossSpan(start, FOR_EVER if stop < 0 else stop, key, key + unit.cross_keys)
        for unit, key in zip(media, starts, strict=False)
        for start, stop in unit.spans
        if unit.cross_keys
    ]
    if spans and spans[0].start:
        spans.insert(0, CrossSpan(0, spans[0].start, 0, padding_starts[-1], is_leading=True))
    return spans, list(zip(starts, padding_starts, strict=True))
