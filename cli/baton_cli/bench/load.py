"""Defines the workloads, puts one on a server, and times every chunk of every answer."""

import asyncio
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace
from itertools import pairwise
from typing import Any

import aiohttp
import msgspec

from baton_cli.client import http_error, read_events
from baton_shared.errors import StartupError
from baton_shared.settings.client import BenchSettings

SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0, "ignore_eos": True}


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    input_tokens: int
    output_tokens: int
    prefix_tokens: int = 0
    request_rate: float | None = None


WARM_UP = Workload(clients=2, requests=2, input_tokens=32, output_tokens=8)
WORKLOADS = {
    "solo": Workload(clients=1, requests=3, input_tokens=128, output_tokens=128),
    "chat": Workload(clients=16, requests=32, input_tokens=128, output_tokens=128),
    "long": Workload(clients=4, requests=4, input_tokens=2000, output_tokens=128),
    "prefix": Workload(clients=8, requests=24, input_tokens=32, output_tokens=32, prefix_tokens=1024),
}
SHORT_WORKLOADS = {
    "solo": Workload(clients=1, requests=2, input_tokens=32, output_tokens=128),
    "chat": Workload(clients=16, requests=16, input_tokens=48, output_tokens=48),
    "long": Workload(clients=1, requests=1, input_tokens=2000, output_tokens=32),
    "prefix": Workload(clients=4, requests=8, input_tokens=32, output_tokens=16, prefix_tokens=512),
}


def chosen_workloads(settings: BenchSettings) -> dict[str, Workload]:
    """Flags for lengths or counts change the named workloads or, if none is named, a copy of `chat`."""
    if unknown := [name for name in settings.workloads if name not in WORKLOADS]:
        raise StartupError(f"There is no workload {unknown[0]!r}: choose from {', '.join(WORKLOADS)}.")
    changes = {name: value for name in vars(WARM_UP) if (value := getattr(settings, name)) is not None}
    table = SHORT_WORKLOADS if settings.short else WORKLOADS
    named = {name: table[name] for name in settings.workloads}
    if not changes:
        return named or table
    workloads = {}
    for name, base in (named or {"custom": table["chat"]}).items():
        requests = settings.requests or max(base.requests, 2 * (settings.clients or 0))
        # Arrivals at a rate do not wait for each other, unless a client count says so.
        clients = requests if settings.request_rate else base.clients
        workloads[name] = replace(replace(base, clients=clients, requests=requests), **changes)
    return workloads


@dataclass(frozen=True)
class Figures:
    tokens_per_s: float  # of output
    first_token_p50_ms: float
    first_token_p99_ms: float
    gap_p50_ms: float
    gap_p99_ms: float
    gap_max_ms: float
    failed: int  # requests that were refused, broke off, or came back short


def over_runs(runs: list[Figures]) -> Figures:
    """The medians, but the sum of the failures, which a median would hide."""
    medians = Figures(*map(statistics.median, zip(*map(astuple, runs), strict=True)))
    return replace(medians, failed=sum(run.failed for run in runs))


@dataclass
class Stream:
    arrivals: list[float] = field(default_factory=list)  # seconds from sending to each chunk of text
    tokens: int = 0
    problem: str | None = None


async def measure(
    http: aiohttp.ClientSession, url: str, body: dict[str, Any], load: Workload, max_id: int, done: Callable[[], None]
) -> tuple[Figures, str | None]:
    """The figures, and the first thing that went wrong. Prompts are fresh random ids, so only a prefix is cached."""
    ids = range(max_id // 30, max_id)  # the lowest are often special tokens
    prefix, semaphore = random.choices(ids, k=load.prefix_tokens), asyncio.Semaphore(load.clients)
    body = SAMPLING | body | {"max_tokens": load.output_tokens, "stream": True}
    body["stream_options"] = {"include_usage": True}

    async def send(delay: float) -> Stream:
        await asyncio.sleep(delay)
        async with semaphore:
            stream = await _complete(http, url, body | {"prompt": prefix + random.choices(ids, k=load.input_tokens)})
        done()
        return stream

    delays = [0.0]
    for _ in range(load.requests - 1):
        delays.append(delays[-1] + random.expovariate(load.request_rate) if load.request_rate else 0.0)
    start = time.perf_counter()
    streams = await asyncio.gather(*map(send, delays))
    seconds = time.perf_counter() - start
    problems = [stream.problem for stream in streams if stream.problem]
    if not any(stream.tokens for stream in streams):
        raise StartupError(f"No request to {url} succeeded: {problems[0]}")
    first_tokens = sorted(1000 * stream.arrivals[0] for stream in streams if stream.arrivals) or [0.0]
    gaps = sorted(1000 * (b - a) for stream in streams for a, b in pairwise(stream.arrivals)) or [0.0]
    figures = Figures(
        tokens_per_s=sum(stream.tokens for stream in streams) / seconds,
        first_token_p50_ms=statistics.median(first_tokens),
        first_token_p99_ms=first_tokens[len(first_tokens) * 99 // 100],
        gap_p50_ms=statistics.median(gaps),
        gap_p99_ms=gaps[len(gaps) * 99 // 100],
        gap_max_ms=gaps[-1],
        failed=len(problems),
    )
    return figures, next(iter(problems), None)


async def _complete(http: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Stream:
    stream, start = Stream(), time.perf_counter()
    try:
        async with http.post(f"{url}/v1/completions", json=body) as response:
            if response.status != 200:
                return Stream(problem=await http_error(response))
            async for chunk in read_events(response):
                if chunk.get("choices") and chunk["choices"][0].get("text"):
                    stream.arrivals.append(time.perf_counter() - start)
                if chunk.get("usage"):
                    stream.tokens = chunk["usage"]["completion_tokens"]
                if chunk.get("error"):
                    stream.problem = str(chunk["error"])
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        stream.problem = f"{type(error).__name__}: {error}"
    if stream.tokens != body["max_tokens"] and not stream.problem:
        stream.problem = f"asked for {body['max_tokens']} tokens and got {stream.tokens}"
    return stream
