"""One choice of one request, as the scheduler tracks it."""

import time
from collections import abc
from itertools import accumulate

from baton_engine.scheduling.plan import NO_END, CrossSpan, GrammarState
from baton_shared.messages.engine import FinishReason, Generate, Logprobs, Output, Started
from baton_shared.messages.pooling import EncodedInput
from baton_shared.messages.prompt import MediaUnit
from baton_shared.prefix import BLOCK_SIZE, PrefixChain

# A request that may have killed an engine stays isolated for this many new tokens. That covers the tokens which
# its last engine sampled but never sent.
ISOLATED_TOKENS = 4
FAILED_STEPS_BEFORE_ISOLATION = 3


class Sequence:
    pooled_input: EncodedInput | None = None  # if the prompt's hidden states are to be pooled

    def __init__(self, request: Generate, max_model_len: int, frames: abc.Sequence[bytes] = (), session: bytes = b""):
        prompt, sampling = request.prompt, request.sampling
        self.request = request
        self.frames = frames  # the request's tensors
        self.session = session  # of the API that sent it
        self.token_ids = prompt.token_ids + request.output_ids
        self.prompt_length = len(prompt.token_ids)
        self.max_length = min(max_model_len, self.prompt_length + sampling.max_tokens)
        self.prefix_chain = PrefixChain(
            prompt.media, request.adapter.digest if request.adapter else "", request.cache_salt
        )
        self.cross_spans, self.cross_starts = _lay_out_cross_keys(prompt.media)
        self.media_spans = [span for unit in prompt.media if not unit.cross_keys for span in unit.spans]
        self.num_cross_keys = count_cross_keys(prompt.media)
        self.prompt_logprobs: list[Logprobs] | None = None if sampling.prompt_logprobs is None else []
        self.grammar: GrammarState | None = None
        self.failed_steps = 0  # how many of its steps in a row have run out of memory
        self.failed_alone_at: set[int] = set()  # for each such step that it had to itself, the count of good steps then
        self.has_lost_state = False  # a step that failed may have overwritten its recurrent state
        self.run_id = 0  # rises at each preemption or finish; a step scheduled under an older one is stale
        self._isolated_until = len(self.token_ids) + ISOLATED_TOKENS if request.isolate else 0
        self._stop_ids = frozenset(sampling.stop_token_ids)
        self._arrival = time.monotonic()
        self._started: Started | None = None
        self._has_output = False
        self._reset()

    def _reset(self) -> None:
        """Set what a sequence has only while it runs."""
        self.slot = -1
        # One of each for every cache group. A sliding window has freed a table's blocks before `first_blocks`.
        self.block_tables: list[list[int]] = []
        self.first_blocks: list[int] = []
        self.stored_cross_units: set[int] = set()
        self.num_allocated_tokens = 0  # how many tokens the block tables have room for
        self.num_computed_tokens = 0  # counts the tokens of the steps in flight too
        self.num_pending_tokens = 0  # tokens that the steps in flight are sampling: vLLM's output placeholders
        self.num_cached_blocks = 0  # leading blocks that have been entered into the prefix cache

    def start_running(
        self, slot: int, block_tables: list[list[int]], first_blocks: list[int], num_hit_blocks: int
    ) -> None:
        """`num_hit_blocks` counts the blocks that the prefix cache lets it skip."""
        self.slot, self.block_tables, self.first_blocks = slot, block_tables, first_blocks
        self.num_cached_blocks = num_hit_blocks
        self.num_computed_tokens = self.num_allocated_tokens = num_hit_blocks * BLOCK_SIZE
        if self._started is None:
            cached_tokens = min(self.num_computed_tokens, self.prompt_length)
            self._started = Started(cached_tokens, queue_seconds=time.monotonic() - self._arrival)

    def stop_running(self) -> None:
        self.run_id += 1
        if self.grammar:
            self.grammar.stop()
        self._reset()

    @property
    def is_running(self) -> bool:
        return self.slot >= 0

    @property
    def has_run(self) -> bool:
        return self._started is not None

    @property
    def needs_isolation(self) -> bool:
        """Whether it may be why an engine died or steps ran out of memory. It then runs in steps of its own."""
        return len(self.token_ids) < self._isolated_until or self.failed_steps >= FAILED_STEPS_BEFORE_ISOLATION

    @property
    def max_drafts(self) -> int:
        """How many draft tokens it has a use for. None can be verified if a draw depends on the token before it."""
        return 0 if self.request.sampling.depends_on_history else max(0, self.max_length - len(self.token_ids) - 1)

    @property
    def max_hit_blocks(self) -> int:
        """How many blocks may come from the prefix cache."""
        # The last token is always recomputed: a full hit would leave no logits to sample from. So is every token
        # whose logits the prompt logprobs still need.
        if self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length - 1:
            return len(self.prompt_logprobs) // BLOCK_SIZE
        return (len(self.token_ids) - 1) // BLOCK_SIZE

    def append(self, token_ids: list[int], logprobs: list[Logprobs] | None) -> Output:
        """Take sampled tokens, up to the one that ends the sequence."""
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
            # A step gathers as many top logprobs as its most demanding row wants.
            top = len(self.request.sampling.logprob_token_ids or ()) or self.request.sampling.logprobs
            kept = logprobs[: len(token_ids)]
            output.logprobs = [
                Logprobs(row.logprob, row.rank, row.top_ids[:top], row.top_logprobs[:top]) for row in kept
            ]
        if not self._has_output and self._started:
            self._has_output = True
            self._started.prompt_logprobs = self.prompt_logprobs
            output.started = self._started
        return output


def count_cross_keys(media: abc.Sequence[MediaUnit]) -> int:
    return sum(unit.rows for unit in media if unit.cross_keys)


def _lay_out_cross_keys(media: abc.Sequence[MediaUnit]) -> tuple[list[CrossSpan], list[tuple[int, int]]]:
    """Returns which tokens attend to which keys, and where each unit's keys and its padding start.

    The units' keys lie end to end, and all padding after them, so that any token attends to one range of keys.
    """
    starts = list(accumulate((unit.cross_keys for unit in media), initial=0))
    padding_starts = list(accumulate((unit.padding_keys for unit in media), initial=starts[-1]))
    spans = [
        CrossSpan(start, NO_END if stop < 0 else stop, key, key + unit.cross_keys)
        for unit, key in zip(media, starts, strict=False)
        for start, stop in unit.spans
        if unit.cross_keys
    ]
    if spans and spans[0].start:
        spans.insert(0, CrossSpan(0, spans[0].start, 0, padding_starts[-1], is_leading=True))
    return spans, list(zip(starts, padding_starts, strict=True))
