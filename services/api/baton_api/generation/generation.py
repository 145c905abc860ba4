"""The life of one request: admit it, prepare each prompt, run every choice, and account for it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Coroutine, Iterable
from contextlib import aclosing
from typing import Any, TypeVar

from baton_api.admission import ID_BYTES, Ticket
from baton_api.generation.choice import Choice
from baton_api.generation.deployment import ServedModel
from baton_api.generation.events import Answer, Event, add_to_answers
from baton_api.generation.pooling import wrong_task
from baton_api.generation.prompts import ProcessedPrompt, prepare
from baton_api.generation.request import Origin, PreparedInput, Request
from baton_api.generation.sampling import check_against_limits
from baton_api.generation.sequence import Sequence, cannot_resume
from baton_api.generation.stats import RequestStats
from baton_shared.messages.engine import EngineInfo

Result = TypeVar("Result")

STARTS_PER_TURN = 8  # of the event loop
SENT_ID_BYTES = 4  # a token id in a message
MAX_PREPARING = 32  # of one request's prompts at a time, since each is sent with its own copy of the request's schema


class Generation:
    """Read it once, through `events` or `answers`. Its work is freed as soon as the reader leaves."""

    def __init__(self, model: ServedModel, request: Request, ticket: Ticket) -> None:
        if model.deployment.folder.pooling:
            raise wrong_task(model)
        ticket.hold_sequences(len(request.inputs) * request.n)
        self.model = model.with_priority(request.priority)
        self.request = request
        self.stats = RequestStats(request)
        self._preparing = False
        self._deployment = model.deployment
        self._ticket = ticket

    @property
    def is_preprocessing(self) -> bool:
        """Whether preprocess may still refuse the inputs. A keep-alive would then commit the status to 200."""
        return self._preparing and bool(self._deployment.fleet.preprocess.ready)

    @property
    def origin(self) -> Origin:
        """Of its first choice, once that has begun."""
        sequence, adapter = self.stats.choices[0].sequence, self.model.adapter
        return Origin(
            sequence.processed.prompt, sequence.sampling, sequence.weights, adapter.digest if adapter else None
        )

    async def prepare(self) -> None:
        """Raises if the request is to be refused. Reading the events does this too."""
        if not self.stats.choices:
            self.stats.choices = await self._create_choices()

    async def events(self) -> AsyncGenerator[list[Event]]:
        """The events that are ready, in batches. A request that is to be refused raises before the first batch."""
        outcome = "abort"
        metrics = self._deployment.metrics
        if self.model.adapter:
            metrics.count_adapter_users(self.model.name, 1)
        try:
            await self.prepare()
            streams = [choice.events() for choice in self.stats.choices]
            async with aclosing(streams[0] if len(streams) == 1 else _merge(streams)) as stream:
                events = await anext(stream)
                if not self.request.resume:
                    self.stats.count_first_token(metrics)
                yield events
                async for events in stream:
                    yield events
            outcome = "done"
        except Exception:
            outcome = "error"
            raise
        finally:
            # The merged streams would cancel their sequences only later, after the ticket has been released.
            for choice in self.stats.choices:
                choice.sequence.cancel()
            if self.model.adapter:
                metrics.count_adapter_users(self.model.name, -1)
            self.stats.close(outcome, metrics, self._ticket.record)

    async def answers(self) -> list[Answer]:
        answers: dict[int, Answer] = {}
        async with aclosing(self.events()) as stream:
            async for events in stream:
                self._ticket.hold_tokens(len(events), self.request.logprobs)
                add_to_answers(answers, events)
        return [answers[index] for index in sorted(answers)]

    async def _create_choices(self) -> list[Choice]:
        deployment, request = self._deployment, self.request
        limits = deployment.fleet.engines.limits
        if limits is None or self.model.lease:
            limits = await self._wait_for_limits()
        check_against_limits(request, limits)
        since = time.monotonic()
        self._preparing = True
        try:
            prompts = await self._prepare_all(limits)
        finally:
            self._preparing = False
            self.stats.preprocess_seconds = time.monotonic() - since
        self._ticket.count_prompt_tokens(sum(len(processed.prompt.token_ids) for processed in prompts))
        choices: list[Choice] = []
        for processed in prompts:
            if choices:
                await asyncio.sleep(0)  # A request may have thousands of choices, and others go on meanwhile.
            sampling = deployment.sampling_defaults.apply(request, processed.prepared, limits)
            if request.resume:
                _restore_prompt(processed, request.resume.origin)
                sampling = request.resume.origin.sampling
            for number in range(request.n):
                sequence = Sequence(self._ticket, processed, sampling, number)
                choices.append(Choice(len(choices), sequence, deployment.fleet.detok))
        return choices

    async def _wait_for_limits(self) -> EngineInfo:
        since = time.monotonic()
        try:
            return await self.model.limits()
        finally:
            self.stats.first_engine_seconds = time.monotonic() - since

    async def _prepare_all(self, limits: EngineInfo) -> list[ProcessedPrompt]:
        if len(self.request.inputs) == 1:
            return [await self._prepare(0, limits)]
        tasks: list[asyncio.Task[ProcessedPrompt]] = []
        places = asyncio.Semaphore(MAX_PREPARING)

        async def prepare_in_turn(index: int) -> ProcessedPrompt:
            async with places:
                return await self._prepare(index, limits)

        try:
            await _start_gradually(map(prepare_in_turn, range(len(self.request.inputs))), tasks)
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # Otherwise asyncio would log an error that nobody awaited.

    async def _prepare(self, index: int, limits: EngineInfo) -> ProcessedPrompt:
        request = self.request
        processed = await prepare(self.model, request, index, limits)
        num_tokens = len(processed.prompt.token_ids)
        is_counted = isinstance(request.inputs[index], PreparedInput)  # Its dialect has counted its media.
        media_bytes = 0 if is_counted else sum(map(len, processed.frames))
        # Each choice sends an engine its own copy of the token ids, the media and the options.
        self._ticket.hold_bytes(SENT_ID_BYTES * num_tokens * (request.n - 1))
        self._ticket.hold_bytes(ID_BYTES * num_tokens + request.n * (media_bytes + _option_bytes(processed)))
        if request.echo or request.sampling.prompt_logprobs is not None:
            self._ticket.hold_tokens(request.n * num_tokens, request.sampling.prompt_logprobs)
        return processed


def _restore_prompt(processed: ProcessedPrompt, origin: Origin) -> None:
    """The tensors of media are not stored, so a prompt that has any must have come out the same again."""
    adapter = processed.model.adapter
    if (adapter.digest if adapter else None) != origin.adapter_digest:
        raise cannot_resume("the adapter has changed")
    if origin.prompt.media and processed.prompt != origin.prompt:
        raise cannot_resume("its media or its chat template has changed")
    processed.prepared.prompt = origin.prompt


def _option_bytes(processed: ProcessedPrompt) -> int:
    """The size of the sampling options that can be large: a bias may name the whole vocabulary."""
    sampling, prepared = processed.request.sampling, processed.prepared
    num_values = 2 * len(sampling.logit_bias)  # an id and a bias for each token
    num_values += len(sampling.allowed_token_ids or ()) + sum(map(len, prepared.bad_words_token_ids))
    return ID_BYTES * num_values + len(prepared.grammar or "")


async def _start_gradually(jobs: Iterable[Coroutine[Any, Any, Result]], tasks: list[asyncio.Task[Result]]) -> None:
    """Add a task for each to `tasks`. Each begins by encoding a message, so all at once would hold up the loop."""
    for job in jobs:
        tasks.append(asyncio.create_task(job))
        if len(tasks) % STARTS_PER_TURN == 0:
            await asyncio.sleep(0)


async def _merge(streams: list[AsyncGenerator[list[Event]]]) -> AsyncGenerator[list[Event]]:
    """Run the streams concurrently, with none far ahead of the reader. The first error ends them all."""
    queue: asyncio.Queue[list[Event] | Exception | None] = asyncio.Queue(len(streams))

    async def pump(stream: AsyncGenerator[list[Event]]) -> None:
        try:
            async with aclosing(stream):
                async for events in stream:
                    await queue.put(events)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks: list[asyncio.Task[None]] = []
    running = len(streams)
    try:
        await _start_gradually(map(pump, streams), tasks)
        while running:
            items = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
            running -= items.count(None)
            if events := [event for item in items if isinstance(item, list) for event in item]:
                yield events
            for item in items:
                if isinstance(item, Exception):
                    raise item
    finally:
        for task in tasks:
            task.cancel()
