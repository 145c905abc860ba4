"""Puts one workload on one server, and times every chunk of every answer."""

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

from baton_cli.bench.workloads import Workload
from baton_cli.client import http_error, read_events
from baton_shared.errors import StartupError

SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0, "ignore_eos": True}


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
    prefix, turns = random.choices(ids, k=load.prefix_tokens), asyncio.Semaphore(load.clients)
    body = SAMPLING | body | {"max_tokens": load.output_tokens, "stream": True}
    body["stream_options"] = {"include_usage": True}

    async def one(delay: float) -> Stream:
        await asyncio.sleep(delay)
        async with turns:
            stream = await _complete(http, url, body | {"prompt": prefix + random.choices(ids, k=load.input_tokens)})
        done()
        return stream

    delays = [0.0]
    for _ in range(load.requests - 1):
        delays.append(delays[-1] + random.expovariate(load.request_rate) if load.request_rate else 0.0)
    start = time.perf_counter()
    streams = await asyncio.gather(*map(one, delays))
    seconds = time.perf_counter() - start
    problems = [stream.problem for stream in streams if stream.problem]
    if not any(stream.tokens for stream in streams):
        raise StartupError(f"No request to {url} succeeded: {problems[0]}")
    firsts = sorted(1000 * stream.arrivals[0] for stream in streams if stream.arrivals) or [0.0]
    gaps = sorted(1000 * (b - a) for stream in streams for a, b in pairwise(stream.arrivals)) or [0.0]
    figures = Figures(
        sum(stream.tokens for stream in streams) / seconds,
        statistics.median(firsts),
        firsts[len(firsts) * 99 // 100],
        statistics.median(gaps),
        gaps[len(gaps) * 99 // 100],
        gaps[-1],
        len(problems),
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
