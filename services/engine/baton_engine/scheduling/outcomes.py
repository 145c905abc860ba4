"""Turns what a step has computed for one sequence into its output, or into the error that ends it."""

from math import isfinite

from baton_engine.scheduling.allocator import Allocator
from baton_engine.scheduling.plan import StepResult
from baton_engine.scheduling.pooling import PoolingSequence
from baton_engine.scheduling.sequence import Sequence
from baton_shared.errors import RequestError
from baton_shared.messages.engine import EngineLoad, Output

NOT_A_NUMBER = (
    "The model gave NaN or infinite logits for this request. If it runs in float16, try --dtype bfloat16 or"
    " float32; otherwise the checkpoint or the adapter may be damaged."
)


class OutcomeReader:
    def __init__(self, allocator: Allocator, stats: EngineLoad) -> None:
        """`stats` is the scheduler's, to which this adds its counts of draft tokens."""
        self._allocator = allocator
        self._stats = stats

    def read(
        self, sequence: Sequence, result: StepResult, positions: range, samples: range, drafts: list[int]
    ) -> Output | RequestError | None:
        """`positions` are those that the step has computed, and `samples` the sequence's rows of `result.token_ids`.

        Returns None in the middle of a prompt.
        """
        if sequence.prompt_logprobs is not None:
            if error := self._store_prompt_logprobs(sequence, result, positions.start):
                return error
        elif isinstance(sequence, PoolingSequence):
            pooled = result.pooled.get(sequence.slot)
            if pooled and not sequence.store_output(pooled):
                return self._fail_on_nan(sequence)
        if samples:
            return self._accept_tokens(sequence, result, samples.start, drafts)
        if positions.stop >= sequence.max_length:
            return sequence.append([], None)  # The request asked for no tokens.
        return None

    def _store_prompt_logprobs(self, sequence: Sequence, result: StepResult, start: int) -> RequestError | None:
        assert sequence.prompt_logprobs is not None
        logprobs = result.prompt_logprobs.get(sequence.slot, [])
        sequence.prompt_logprobs[start : start + len(logprobs)] = logprobs
        if not all(isfinite(entry.logprob) for entry in logprobs):
            return self._fail_on_nan(sequence)
        if logprobs and self._allocator.scores:
            self._allocator.scores.store(sequence, start, start + len(logprobs))
        return None

    def _accept_tokens(
        self, sequence: Sequence, result: StepResult, first: int, drafts: list[int]
    ) -> Output | RequestError:
        """`first` is the sequence's first sampled row. A draft is accepted if it is the token that was sampled."""
        accepted = 0
        if drafts:
            while accepted < len(drafts) and drafts[accepted] == result.token_ids[first + accepted]:
                accepted += 1
            self._stats.draft_tokens += len(drafts)
            self._stats.accepted_tokens += accepted
            sequence.num_computed_tokens += accepted
        sequence.num_pending_tokens -= 1
        stop = first + accepted + 1
        token_ids = result.token_ids[first:stop]
        if token_ids[-1] < 0:
            reason = result.errors.get(sequence.slot)
            return RequestError(reason) if reason else self._fail_on_nan(sequence)
        wants_logprobs = sequence.request.sampling.logprobs is not None
        return sequence.append(token_ids, result.logprobs[first:stop] if wants_logprobs else None)

    def _fail_on_nan(self, sequence: Sequence) -> RequestError:
        self._allocator.uncache(sequence.block_tables, 0)
        if self._allocator.states:
            self._allocator.states.uncache(sequence)
        return RequestError(NOT_A_NUMBER, status=500, code="nan_logits")
