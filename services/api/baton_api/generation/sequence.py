"""One choice's tokens, gathered from one engine after another until it is finished."""

import asyncio
import time

import msgspec

from baton_api.admission import Ticket
from baton_api.generation.prompts import ProcessedPrompt
from baton_api.replicas.replica import Replica
from baton_api.replicas.retries import RetryState, WorkerLost
from baton_shared.errors import RequestError
from baton_shared.messages.engine import FinishReason, Generate, Logprobs, Output, Sampling, Started
from baton_shared.messages.session import Profile

UNCOUNTED_LOGPROBS = 64  # A reader may lag by this many tokens before their logprobs count against --max-held-bytes.


class Sequence:
    """Takes outputs whether or not anyone reads them, so a slow client holds up no engine."""

    def __init__(self, ticket: Ticket, processed: ProcessedPrompt, sampling: Sampling, choice: int) -> None:
        self.processed = processed
        self.sampling = sampling
        self.token_ids: list[int] = []
        self.logprobs: dict[int, Logprobs] = {}  # by position; the reader takes them out
        self.started: Started | None = None  # from the first engine that answered
        self.finish_reason: FinishReason | None = None
        self.weights = ""  # the fingerprint of those that made its tokens
        self.resumes = 0
        self.no_engine_seconds = 0.0  # spent waiting for any engine to be ready
        self.created_at = self.first_token_at = self.last_token_at = time.monotonic()
        self.submitted_at = self.created_at  # to the engine that began the answer
        self._engines = processed.model.deployment.fleet.engines
        self._observe_token_latency = processed.model.deployment.metrics.inter_token_latency.observe
        self._ticket = ticket
        self._admitted_logprobs = UNCOUNTED_LOGPROBS
        self._choice = choice  # 0 to n - 1 for each prompt, while `Choice.index` counts through all prompts
        self._retries = RetryState()
        self._assignment: tuple[Replica, int] | None = None  # its engine, and the id of its `Generate` there
        self._profile: Profile | None = None  # of the engine that began the answer
        self._error: WorkerLost | RequestError | None = None
        self._wake_at_count = 0
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        if resume := processed.request.resume:
            self.token_ids, self.weights, self.started = list(resume.token_ids), resume.origin.weights, Started(0, 0.0)
            if sampling.logprobs is not None:  # Detok is given these tokens again, but nobody reads the result.
                self.logprobs = dict.fromkeys(range(len(self.token_ids)), Logprobs(0.0, 0, [], []))

    async def wait_for_tokens(self, count: int) -> None:
        """Wait until there are `count` tokens, or no more will come."""
        while len(self.token_ids) < count and not self.finish_reason:
            if error := self._error:
                if isinstance(error, RequestError):
                    raise error
                self._error = None
                self._engines.note_loss(self._retries, error)
                self.resumes += 1
            if self._assignment is None:
                await self._until_engine_is_ready()
                candidates = self._candidates()
                if not candidates:  # Only engines with a shorter context are left, and it is full.
                    self.finish_reason = "length"
                    return
                self._submit(candidates)
            self._wake_at_count, self._waiter = count, self._loop.create_future()
            await self._waiter

    def cancel(self) -> None:
        self._engines.gate.end(self)
        if self._assignment:
            replica, generate_id = self._assignment
            replica.cancel(generate_id)
            self._assignment = None

    def deliver(self, output: Output, frames: list[bytes]) -> None:
        if output.index != len(self.token_ids):
            self.cancel()
            self.fail(RequestError(f"An engine sent token {output.index} after {len(self.token_ids)}.", status=500))
            return
        now = time.monotonic()
        if self.started is None:
            self.started, self.first_token_at = output.started, now
            if self._choice == 0:
                self._engines.prompt_tokens += len(self.processed.prompt.token_ids)
        else:
            self._observe_token_latency(now - self.last_token_at)
        self.last_token_at = now
        if output.token_ids:
            self._retries.note_progress()
            self._ticket.count_generated_tokens(len(output.token_ids))
            self.token_ids += output.token_ids
        if output.logprobs:
            self.logprobs.update(enumerate(output.logprobs, output.index))
            if len(self.logprobs) > self._admitted_logprobs:
                self._admit_logprobs()
        self.finish_reason = output.finish_reason
        if output.finish_reason:
            self._engines.gate.end(self)
        if output.finish_reason or len(self.token_ids) >= self._wake_at_count:
            self._wake()

    def fail(self, error: WorkerLost | RequestError) -> None:
        self._assignment, self._error = None, error
        self._wake()

    async def _until_engine_is_ready(self) -> None:
        engines = self._engines
        while not ((is_let_through := engines.gate.lets_through(self)) and engines.ready):
            since = time.monotonic()
            try:
                await (engines.until_ready(self._retries) if is_let_through else engines.gate.next_change())
            finally:
                self.no_engine_seconds += time.monotonic() - since

    def _admit_logprobs(self) -> None:
        """If there is no room for them, the reader gets the tokens so far and then the refusal."""
        try:
            self._ticket.hold_tokens(len(self.logprobs) - self._admitted_logprobs, self.processed.request.logprobs)
        except RequestError as error:
            self.cancel()
            self.fail(error)
        self._admitted_logprobs = len(self.logprobs)

    def _candidates(self) -> list[Replica]:
        if not self.token_ids:
            return self._engines.ready
        return self._engines.able_to_resume(len(self.processed.prompt.token_ids) + len(self.token_ids), self._profile)

    def _submit(self, candidates: list[Replica]) -> None:
        processed, served = self.processed, self._engines.model
        if not self.token_ids:
            self.weights = served.fingerprint
        elif self.weights != served.fingerprint and self.weights not in served.fingerprint_aliases:
            raise cannot_resume("the model's weights have changed")
        message = Generate(
            id=-1,  # `submit` gives it one.
            prompt=processed.prompt,
            sampling=msgspec.structs.replace(self.sampling, prompt_logprobs=None) if self.started else self.sampling,
            choice=self._choice,
            output_ids=self.token_ids,
            adapter=processed.model.adapter,
            cache_salt=processed.cache_salt,
            tenant=processed.model.tenant,
            isolate=self._retries.isolate,
        )
        replica = self._engines.submit(candidates, self, message, processed.frames, lambda: processed.digests)
        self._assignment = (replica, message.id)
        self._engines.gate.begun.add(self)
        self._ticket.record.engines.add(replica.name)
        if not self.token_ids:
            self._profile, self.submitted_at = replica.profile, time.monotonic()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def cannot_resume(cause: str) -> RequestError:
    return RequestError(f"This answer cannot be finished: {cause} since it began. Ask again.", status=503)
