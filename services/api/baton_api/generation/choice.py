"""The life of one choice: wait for tokens, turn them into text, yield them, and again until something stops it."""

from collections.abc import AsyncGenerator

from msgspec.structs import replace

from baton_api.generation.events import Echo, End, Event, Start, Token
from baton_api.generation.sequence import Sequence
from baton_api.generation.tokens import MAX_JOB_TOKENS, detokenize, to_tokens
from baton_api.replicas.detok import DetokPool
from baton_shared.errors import RequestError
from baton_shared.messages.detok import Job, TextDelta
from baton_shared.messages.engine import Logprobs

# Without a stream or a stop string, nothing needs the text at once, so this many tokens go to detok together.
DETOK_BATCH_TOKENS = 64
MAX_SILENT_TOKENS = 256  # An answer fails after this many tokens in a row that have no text.


class Choice:
    def __init__(self, index: int, sequence: Sequence, detok: DetokPool) -> None:
        self.index = index
        self.sequence = sequence
        self.num_tokens = 0  # yielded so far; the engine may have made more before it heard of a stop string
        self.end: End | None = None
        self._detok = detok
        self._request = sequence.processed.request
        markup = sequence.processed.prepared.markup if self._request.parses_markup else None
        self._options = replace(self._request.text_options, markup=markup)
        self._detok_state = b""  # Detok keeps nothing, so each job brings what the last one returned.
        self._has_tool_calls = False
        self._silent_tokens = 0
        # Tokens also have no text while it is held back as the possible start of a stop string.
        self._max_silent_tokens = MAX_SILENT_TOKENS + max(map(len, self._options.stop), default=0)

    async def events(self) -> AsyncGenerator[list[Event]]:
        """Each `await` here retries on other workers, so a death shows only as a pause."""
        sequence = self.sequence
        batch_size = 1 if self._request.stream or self._options.stop else DETOK_BATCH_TOKENS
        try:
            await sequence.wait_for_tokens(batch_size)
            resume = self._request.resume
            events: list[Event] = [] if resume else [await self._start_event()]
            num_known = len(resume.token_ids) if resume else 0  # They go through detok only to rebuild its state.
            while True:
                job, logprobs = self._next_job()
                stop = None
                if job.token_ids:
                    result = await self._detok.run(job)
                    self._detok_state, stop = result.state, result.stop
                    tokens = to_tokens(self.index, job.token_ids, result.deltas, logprobs)
                    first_new = max(0, num_known - self.num_tokens)
                    events += self._count_and_trim(tokens, result.deltas)[first_new:]
                if self._silent_tokens >= self._max_silent_tokens:
                    sequence.cancel()
                    yield events
                    raise _no_text_error()
                if stop is not None or job.final:
                    sequence.cancel()
                    self.end = self._end_event(job, stop)
                    if self.num_tokens and not job.token_ids:  # No token is left to release what detok holds back.
                        self.end.text = "".join(delta.text for delta in (await self._detok.run(job)).deltas)
                    yield [*events, self.end]
                    return
                yield events
                events = []
                await sequence.wait_for_tokens(self.num_tokens + batch_size)
        finally:
            sequence.cancel()

    async def _start_event(self) -> Start:
        processed, started = self.sequence.processed, self.sequence.started
        assert started is not None
        echo = None
        if self._request.echo or started.prompt_logprobs is not None:
            logprobs = None if started.prompt_logprobs is None else [None, *started.prompt_logprobs]
            started.prompt_logprobs = None  # They can be large, and are read only here.
            tokens = await detokenize(self._detok, processed.prompt.token_ids, logprobs, choice=self.index)
            echo = Echo("".join(token.text for token in tokens) if processed.text is None else processed.text, tokens)
        return Start(self.index, processed.prompt.token_ids, started.cached_tokens, self.sequence.sampling.seed, echo)

    def _next_job(self) -> tuple[Job, list[Logprobs] | None]:
        sequence, first = self.sequence, self.num_tokens
        job = Job(self._options, sequence.token_ids[first : first + MAX_JOB_TOKENS], self._detok_state)
        last = first + len(job.token_ids)
        if not first:
            job.context_ids = sequence.processed.context_ids
        if sequence.finish_reason and last == len(sequence.token_ids):
            job.final = True
            if sequence.finish_reason == "stop" and job.token_ids:
                job.ends_on_stop_token = job.token_ids[-1] in sequence.sampling.stop_token_ids
        if self._request.logprobs is None:
            return job, None
        logprobs = [sequence.logprobs.pop(position) for position in range(first, last)]
        job.top_ids = [each.top_ids for each in logprobs]
        return job, logprobs

    def _count_and_trim(self, tokens: list[Token], deltas: list[TextDelta]) -> list[Token]:
        """Count the tokens and return them, less any that follow too long a run of tokens with no text."""
        if not self._request.sampling.ignore_eos:
            for count, delta in enumerate(deltas, 1):
                self._silent_tokens = 0 if delta.text or delta.had_text else self._silent_tokens + 1
                if self._silent_tokens >= self._max_silent_tokens:
                    tokens = tokens[:count]
                    break
        self.num_tokens += len(tokens)
        if self._options.markup and not self._has_tool_calls:
            self._has_tool_calls = any(token.calls for token in tokens)
        return tokens

    def _end_event(self, job: Job, stop: str | None) -> End:
        if stop is not None:
            return End(self.index, "stop", stop)
        if job.ends_on_stop_token and job.token_ids[-1] in self._request.sampling.stop_token_ids:
            return End(self.index, "stop", job.token_ids[-1])
        reason = self.sequence.finish_reason or "length"
        return End(self.index, reason, awaits_tool_results=self._has_tool_calls and reason == "stop")


def _no_text_error() -> RequestError:
    return RequestError(
        f"The model generated {MAX_SILENT_TOKENS} tokens in a row with no text, so it was stopped. Its weights,"
        " tokenizer and chat template may not belong together; skip_special_tokens=false shows what it generates.",
        status=500,
        code="no_text",
    )
