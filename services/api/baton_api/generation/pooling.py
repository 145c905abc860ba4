"""The life of a request to embed, classify or rerank: tokenize every input, and then run them in several calls.

A call has one answer, so an engine's death only repeats the calls that it held.
"""

import asyncio
import time
from array import array
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import mul
from typing import Literal, TypeVar

from baton_api.admission import ID_BYTES, Ticket
from baton_api.generation.deployment import ServedModel
from baton_api.replicas.retries import RetryState
from baton_shared.errors import RequestError
from baton_shared.messages.engine import Embed, EngineInfo
from baton_shared.messages.pooling import EncodedInput, OutputActivation, PoolingInput, PoolingInputs
from baton_shared.model.pooling import PoolingConfig

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_INPUTS = 2048  # in one request, as at OpenAI
MAX_CALL_INPUTS = 256
MAX_CALL_CHARACTERS = 50_000  # for preprocess, which keeps one thread for larger work
MIN_CALL_TOKENS, MAX_CALL_TOKENS = 512, 8192  # for an engine
CALLS_PER_WORKER = 3  # of one request at a time, which keeps a worker busy while an answer travels
OUTPUT_BYTES = 32  # what one number of an answer takes, as a float and then as text
ROWS_PER_TURN = 16  # outputs that are worked on before the event loop serves others


@dataclass(frozen=True, kw_only=True)
class PoolingOptions:
    """What every dialect may ask for. The fields that `PoolingInputs` has too mean the same."""

    truncate: Literal["left", "right"] | None = None
    max_tokens: int | None = None  # if below the model's
    max_query_tokens: int | None = None
    max_text_tokens: int | None = None
    prompt: str | None = None  # None is the checkpoint's default
    add_special_tokens: bool = True
    activation: OutputActivation | None = None  # None is the checkpoint's
    dimensions: int | None = None
    cache_salt: str = ""


def wrong_task(model: ServedModel) -> RequestError:
    """The refusal of a request that this model cannot serve."""
    pooling = model.deployment.folder.pooling
    if pooling is None:
        purpose = "generates text. It would embed on a server that is started with --convert embed"
    elif pooling.task == "embed":
        purpose = "is an embedding model. Send text to /v1/embeddings"
    elif pooling.is_reranker:
        purpose = "is a reranker. Send a query and documents to /v1/rerank or /score"
    else:
        purpose = "is a classifier. Send text to /classify"
    problem = f"This route is not for `{model.name}`. Name a `model` that serves it, if GET /v1/models lists one."
    return RequestError(f"{problem} This one {purpose}.", param="model", code="wrong_model_task")


def pooling_of(model: ServedModel, task: Literal["embed", "classify", "score"]) -> PoolingConfig:
    """Raises unless the model serves the task. Both a reranker and an embedding model can score."""
    pooling = model.deployment.folder.pooling
    if pooling and (pooling.task == task or (task == "score" and (pooling.task == "embed" or pooling.is_reranker))):
        return pooling
    raise wrong_task(model)


def floats(output: bytes) -> list[float]:
    return array("f", output).tolist()


async def map_politely(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """For work on each output, of which a request may have millions of numbers."""
    results = []
    for count, item in enumerate(items, 1):
        results.append(function(item))
        if count % ROWS_PER_TURN == 0:
            await asyncio.sleep(0)
    return results


class PoolingJob:
    """One request's work. Each output is little-endian float32, and they come in the order of the inputs."""

    def __init__(self, model: ServedModel, ticket: Ticket) -> None:
        self.prompt_tokens = 0
        self._model, self._ticket = model, ticket
        self._fleet = model.deployment.fleet
        self._calls: list[RetryState] = []  # the history of each call to an engine
        self._begun_at: list[float] = []  # when an engine began each call that it has answered

    async def embed(self, inputs: Sequence[PoolingInput], options: PoolingOptions) -> list[bytes]:
        pooling = pooling_of(self._model, "embed")
        activation = options.activation or ("normalize" if options.dimensions else pooling.activation)
        return await self._run([(inputs, replace(options, activation=activation))], pooling)

    async def classify(self, inputs: Sequence[PoolingInput], options: PoolingOptions) -> list[list[float]]:
        """For each input, a number for each of the model's labels."""
        pooling = pooling_of(self._model, "classify")
        options = replace(options, activation=options.activation or pooling.activation)
        return await map_politely(floats, await self._run([(inputs, options)], pooling))

    async def score(self, pairs: Sequence[PoolingInput], options: PoolingOptions) -> list[float]:
        """A reranker's score for each text under its query, or else the cosine of their embeddings."""
        pooling = pooling_of(self._model, "score")
        if pooling.is_reranker:
            options = replace(options, activation=options.activation or pooling.score_activation)
            return [floats(output)[0] for output in await self._run([(pairs, options)], pooling)]
        queries = {pair.query: PoolingInput("query", pair.query or "") for pair in pairs}
        options = replace(options, activation="normalize")
        for_queries = replace(
            options, prompt=options.prompt or pooling.query_prompt, max_text_tokens=options.max_query_tokens
        )
        documents = [PoolingInput(pair.where, pair.text) for pair in pairs]
        parts = [(documents, replace(options, prompt=pooling.document_prompt)), ([*queries.values()], for_queries)]
        vectors = await self._run(parts, pooling)
        query_vectors = dict(zip(queries, vectors[len(pairs) :], strict=True))
        both = zip((query_vectors[pair.query] for pair in pairs), vectors, strict=False)
        return await map_politely(lambda two: sum(map(mul, floats(two[0]), floats(two[1]))), both)

    async def _run(
        self, parts: Sequence[tuple[Sequence[PoolingInput], PoolingOptions]], pooling: PoolingConfig
    ) -> list[bytes]:
        """Each part is tokenized with its own options. Every refusal comes before any engine works."""
        started, outcome, options = time.monotonic(), "abort", parts[0][1]
        num_inputs = sum(len(inputs) for inputs, _ in parts)
        record = self._ticket.record
        try:
            with record.timing("no_engine"):
                limits = await self._model.limits()
            if (options.dimensions or 0) > limits.pooled_size:
                raise RequestError(f"dimensions may be at most the model's {limits.pooled_size}.", param="dimensions")
            self._ticket.hold_sequences(min(num_inputs, MAX_CALL_INPUTS))
            self._ticket.hold_bytes(OUTPUT_BYTES * num_inputs * (options.dimensions or limits.pooled_size))
            with record.timing("preprocess"):
                encoded = [each for part in parts for each in await self._tokenize(*part, pooling, limits)]
            self.prompt_tokens = sum(len(each.token_ids) for each in encoded)
            self._ticket.count_prompt_tokens(self.prompt_tokens)
            self._model.deployment.metrics.preprocess_time.observe(record.seconds["preprocess"])
            outputs = await self._compute(encoded, options)
            outcome = "done"
            return outputs
        except Exception:
            outcome = "error"
            raise
        finally:
            self._account(outcome, time.monotonic() - started)

    async def _tokenize(
        self, inputs: Sequence[PoolingInput], options: PoolingOptions, pooling: PoolingConfig, limits: EngineInfo
    ) -> list[EncodedInput]:
        prompt = pooling.default_prompt if options.prompt is None else options.prompt
        limit = min(limits.max_model_len, self._model.deployment.settings.max_input_tokens or limits.max_model_len)

        def characters(given: PoolingInput) -> int:
            return len(prompt) + len(given.query or "") + len(given.text)

        async def tokenize(some: list[PoolingInput]) -> list[EncodedInput]:
            for given in some:
                _check_token_ids(given, limits.vocab_size, options.prompt)
            source = PoolingInputs(
                some,
                max_tokens=min(limit, options.max_tokens or limit),
                truncate=options.truncate,
                max_query_tokens=options.max_query_tokens,
                max_text_tokens=options.max_text_tokens,
                prompt=prompt,
                add_special_tokens=options.add_special_tokens,
            )
            prepared, _ = await self._model.preprocess(source)
            self._ticket.hold_bytes(ID_BYTES * sum(len(each.token_ids) for each in prepared.encoded_inputs))
            return prepared.encoded_inputs

        self._ticket.hold_bytes(sum(map(characters, inputs)))  # Every input is sent with its query and prompt.
        calls = _split(inputs, characters, MAX_CALL_CHARACTERS)
        return await _call_in_order(tokenize, calls, max(1, len(self._fleet.preprocess.ready)))

    async def _compute(self, encoded: list[EncodedInput], options: PoolingOptions) -> list[bytes]:
        engines, activation = self._fleet.engines, options.activation or "none"

        async def compute(some: list[EncodedInput]) -> list[bytes]:
            self._calls.append(history := RetryState())
            answer, outputs = await engines.call(
                lambda call_id, isolate: Embed(
                    call_id,
                    some,
                    activation=activation,
                    dimensions=options.dimensions,
                    adapter=self._model.adapter,
                    cache_salt=self._model.cache_salt(options.cache_salt),
                    tenant=self._model.tenant,
                    isolate=isolate,
                ),
                history,
            )
            self._begun_at.append(history.sent_at + answer.queue_seconds)
            engines.prompt_tokens += sum(len(each.token_ids) for each in some)
            return outputs

        num_engines = max(1, len(engines.ready))
        call_tokens = min(max(self.prompt_tokens // num_engines, MIN_CALL_TOKENS), MAX_CALL_TOKENS)
        calls, since = _split(encoded, lambda each: len(each.token_ids), call_tokens), time.monotonic()
        try:
            return await _call_in_order(compute, calls, CALLS_PER_WORKER * num_engines)
        finally:
            self._record_calls(since)

    def _record_calls(self, since: float) -> None:
        """As in a generation, the queue lasts until an engine first works on the request."""
        record, now = self._ticket.record, time.monotonic()
        begun_at = min(self._begun_at, default=now)
        record.add_seconds("queue", begun_at - since)
        record.add_seconds("prefill", now - begun_at)
        record.add_seconds("no_engine", max((call.waited for call in self._calls), default=0.0))
        record.engines.update(name for call in self._calls for name in call.tried)
        record.resumes += sum(len(call.tried[1:]) for call in self._calls)

    def _account(self, outcome: str, seconds: float) -> None:
        deployment = self._model.deployment
        deployment.metrics.count_finished("stop" if outcome == "done" else outcome)
        if outcome == "done":
            deployment.metrics.e2e_latency.observe(seconds)
            deployment.metrics.request_prompt_tokens.observe(self.prompt_tokens)


def _check_token_ids(given: PoolingInput, vocab_size: int, requested_prompt: str | None) -> None:
    if isinstance(given.text, str):
        return
    if requested_prompt:
        problem = f"{given.where} holds token ids, which no prompt is put before. Send text, or name no prompt."
        raise RequestError(problem, param=given.where)
    if max(given.text, default=0) >= vocab_size:
        raise RequestError(
            f"{given.where} holds a token id outside the model's vocabulary of {vocab_size}. If these are OpenAI's"
            " ids, send text; in LangChain, set check_embedding_ctx_length=False.",
            param=given.where,
        )


def _split(items: Sequence[Item], size_of: Callable[[Item], int], enough: int) -> Iterator[list[Item]]:
    """Into runs, each of which ends with the item that brings its size to `enough`."""
    run: list[Item] = []
    size = 0
    for item in items:
        run.append(item)
        size += size_of(item)
        if size >= enough or len(run) == MAX_CALL_INPUTS:
            yield run
            run, size = [], 0
    if run:
        yield run


async def _call_in_order(
    call: Callable[[list[Item]], Awaitable[list[Result]]], runs: Iterable[list[Item]], at_once: int
) -> list[Result]:
    """The results, end to end. If several calls fail, the error is that of the first."""
    results: list[Result] = []
    running: deque[asyncio.Future[list[Result]]] = deque()
    try:
        for run in runs:
            if len(running) == at_once:
                results += await running.popleft()
            running.append(asyncio.ensure_future(call(run)))
        while running:
            results += await running.popleft()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    return results
