"""Mixed traffic with disconnects, while a random worker is killed again and again.

    python -m bench.chaos [--minutes 10] [--kill-every 20]

Every answer is compared with the one that the same request got before the first kill. The run fails if a request is
lost or altered, a KV block is still held at the end, or a process has grown.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress

import aiohttp
import psutil

from baton_cli.client import read_events
from tests.support.checkpoints import SMOL
from tests.support.stack import Stack, wait_for

MAX_GROWTH = 1.1  # of a service's peak memory, from the second quarter of the run to the last
SYSTEM = "You are the night porter of a small hotel by the sea, and you answer every guest patiently. " * 6
SCHEMA = {"type": "object", "properties": {"room": {"type": "integer"}, "awake": {"type": "boolean"}}}
KINDS = [
    {},
    {"temperature": 0},
    {"n": 2},
    {"logprobs": True, "top_logprobs": 2},
    {"stop": [".", "the sea"]},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "guest", "schema": SCHEMA}}},
]


def make_requests(rng, count):
    for seed in range(count):
        topic = rng.choice(["tides", "breakfast", "🦊 foxes"])
        question = f"Guest {seed} asks about {topic}. " * rng.choice([1, 1, 12])
        system = [{"role": "system", "content": SYSTEM}] if seed % 2 else []
        messages = [*system, {"role": "user", "content": question}]
        yield {"messages": messages, "seed": seed, "max_tokens": rng.choice([8, 40, 120])} | KINDS[seed % len(KINDS)]


async def answer(http, request, stream):
    """Each choice's text, logprobs and finish reason, and the token counts: the same whether streamed or not."""
    body = request | ({"stream": True, "stream_options": {"include_usage": True}} if stream else {})
    async with http.post("/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        chunks = [chunk async for chunk in read_events(response)] if stream else [await response.json()]
    choices = defaultdict(lambda: {"text": "", "logprobs": [], "finish_reason": None})
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        merged = choices[choice["index"]]
        merged["text"] += choice["delta" if stream else "message"].get("content") or ""
        merged["logprobs"] += [entry["logprob"] for entry in (choice.get("logprobs") or {}).get("content", [])]
        merged["finish_reason"] = choice["finish_reason"] or merged["finish_reason"]
    return dict(choices), chunks[-1]["usage"]["prompt_tokens"], chunks[-1]["usage"]["completion_tokens"]


async def client(http, rng, expected, deadline, counts, pause):
    while time.monotonic() < deadline:
        request, calm_answer = rng.choice(expected)
        timeout = rng.uniform(0, 1) if rng.random() < 0.15 else None
        try:
            got = await asyncio.wait_for(answer(http, request, stream=rng.random() < 0.7), timeout)
            counts["finished" if got == calm_answer else "altered"] += 1
            counts["tokens"] += got[2]
        except (TimeoutError, aiohttp.ClientError, LookupError) as error:
            counts["disconnected" if timeout is not None and isinstance(error, TimeoutError) else "lost"] += 1
        await asyncio.sleep(rng.uniform(0, 2 * pause))


async def kill_workers(stack, rng, seconds, deadline, counts):
    while time.monotonic() + seconds < deadline:
        await asyncio.sleep(seconds)
        service, pid = rng.choice([(name, pid) for name, pid in processes(stack) if name not in ("api", "supervisor")])
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            counts[f"killed {service}"] += 1


def processes(stack):
    found = [("supervisor", stack.process.pid)]
    for child in stack.children():
        with suppress(psutil.Error, IndexError):
            found.append((child.cmdline()[-1], child.pid))
    return found


async def watch_memory(stack, deadline):
    """Each service's peak resident megabytes, in each quarter of the run."""
    start, peaks = time.monotonic(), defaultdict(lambda: [0] * 4)
    while (now := time.monotonic()) < deadline:
        quarter = int(4 * (now - start) / (deadline - start))
        for service, pid in processes(stack):
            with suppress(psutil.Error):
                peaks[service][quarter] = max(peaks[service][quarter], psutil.Process(pid).memory_info().rss >> 20)
        await asyncio.sleep(1)
    return peaks


async def run(stack, options):
    rng, counts = random.Random(options.seed), Counter(lost=0, altered=0)
    async with aiohttp.ClientSession(stack.url, timeout=aiohttp.ClientTimeout(total=600)) as http:
        requests = list(make_requests(rng, 28))
        answers = await asyncio.gather(*(answer(http, request, stream=False) for request in requests))
        expected, deadline = list(zip(requests, answers, strict=True)), time.monotonic() + 60 * options.minutes
        peaks, *_ = await asyncio.gather(
            watch_memory(stack, deadline),
            kill_workers(stack, rng, options.kill_every, deadline, counts),
            *(client(http, rng, expected, deadline, counts, options.pause) for _ in range(options.clients)),
        )
    return counts, peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--kill-every", type=float, default=20, help="seconds")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--pause", type=float, default=0.5, help="mean seconds between a client's requests")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # The pool is small, so that the prefix cache fills early, evicts, and is no cause of growth.
    with Stack(options.model, "--kv-cache-tokens", 2048, "--log-level", "error") as stack:
        counts, peaks = asyncio.run(run(stack, options))
        stack.wait_until_healthy()
        wait_for(lambda: not stack.replicas("api")[0]["pending"], "the API to be idle", 10)
        time.sleep(1)
        (api,), (engine,) = stack.replicas("api"), stack.replicas("engine")
    held = {"blocks": engine["used_blocks"], "sequences": api["sequences"], "bytes": api["held_bytes"]}
    grown = [service for service, quarters in peaks.items() if quarters[3] > MAX_GROWTH * quarters[1]]
    print(json.dumps({**counts, "resumes": api["resumes"], "still_held": held, "peak_mb": peaks, "grown": grown}))
    raise SystemExit(bool(counts["lost"] or counts["altered"] or any(held.values()) or grown))


if __name__ == "__main__":
    main()
