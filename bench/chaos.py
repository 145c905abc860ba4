"""Mixed traffic with disconnects, while workers and the API are killed, the server is reloaded and its store fails.

    python -m bench.chaos [--minutes 10] [--fault-every 20] [--tiny] [--valkey]

Every answer is compared with the one that the same request got before the first fault, and every response that was
stored is read again at the end. The run fails if one is lost or altered, a connection is refused, a KV block is still
held at the end, or a process has grown. Only the API's own death may cut a request that is not in the background.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import sqlite3
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing, suppress

import aiohttp
import psutil

from baton_cli.client import read_events
from tests.support.checkpoints import SMOL, tiny_checkpoint
from tests.support.faulty_stack import FaultyStack
from tests.support.stack import Stack, wait_for
from tests.support.valkey import Valkey

WORKERS = ("engine", "preprocess", "detok")
FAULTS = (*WORKERS, "api", "api", "reload", "store")
FAILURES = ("lost", "altered", "refused", "responses lost", "responses altered")
OUTAGE_SECONDS = 6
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


def text_of(response):
    return "".join(part["text"] for item in response["output"] for part in item["content"])


async def post_response(http, body):
    async with http.post("/v1/responses", json=body) as response:
        response.raise_for_status()
        return await response.json()


class Chaos:
    def __init__(self, stack, http, valkey, store_path, options):
        self.stack, self.http, self.valkey, self.store_path, self.options = stack, http, valkey, store_path, options
        self.rng = random.Random(options.seed)
        self.counts = Counter(dict.fromkeys(FAILURES, 0))
        self.stored = {}  # the text of each response that the server has said that it stores, by id
        self.api_killed_at = self.store_down_until = self.deadline = 0.0

    async def run(self):
        http, chats = self.http, list(make_requests(self.rng, 28))
        answers = await asyncio.gather(*(answer(http, request, stream=False) for request in chats))
        questions = [{"input": f"Guest {seed} asks.", "seed": seed, "max_tokens": 30 + 20 * seed} for seed in range(8)]
        firsts = await asyncio.gather(*(post_response(http, each) for each in questions))
        questions += [
            each | {"previous_response_id": first["id"]} for each, first in zip(questions, firsts, strict=True)
        ]
        texts = map(text_of, await asyncio.gather(*(post_response(http, each) for each in questions)))
        chats, questions = list(zip(chats, answers, strict=True)), list(zip(questions, texts, strict=True))
        self.deadline, half = time.monotonic() + 60 * self.options.minutes, self.options.clients // 2
        peaks, *_ = await asyncio.gather(
            watch_memory(self.stack, self.deadline),
            self.cause_faults(),
            *(self.client(self.chat, chats) for _ in range(half)),
            *(self.client(self.respond, questions) for _ in range(half)),
        )
        for response_id, text in self.stored.items():
            async with http.get(f"/v1/responses/{response_id}") as response:
                is_same = response.ok and text_of(await response.json()) == text
                self.counts[
                    "responses read again" if is_same else f"responses {'altered' if response.ok else 'lost'}"
                ] += 1
        return peaks

    async def client(self, ask, expected):
        while (since := time.monotonic()) < self.deadline:
            try:
                outcome = await ask(*self.rng.choice(expected))
            except aiohttp.ClientConnectorError:
                outcome = "refused"
            except aiohttp.ClientResponseError as error:
                needs_store = ask == self.respond and error.status == 503 and since < self.store_down_until
                outcome = "turned away while the store was down" if needs_store else "lost"
            except (TimeoutError, aiohttp.ClientError, LookupError):
                outcome = "cut by the API's death" if since < self.api_killed_at + 1 else "lost"
            self.counts[outcome] += 1
            await asyncio.sleep(self.rng.uniform(0, 2 * self.options.pause))

    async def chat(self, request, calm_answer):
        try:
            async with asyncio.timeout(self.rng.uniform(0, 1) if self.rng.random() < 0.15 else None) as patience:
                got = await answer(self.http, request, stream=self.rng.random() < 0.7)
        except TimeoutError:
            return "disconnected" if patience.expired() else "lost"
        return "finished" if got == calm_answer else "altered"

    async def respond(self, question, calm_text):
        if self.rng.random() < 0.3:
            response = await post_response(self.http, question | {"store": True})
            self.stored[response["id"]] = calm_text
            return "stored" if text_of(response) == calm_text else "responses altered"
        response = await post_response(self.http, question | {"background": True})
        self.stored[response["id"]], events = calm_text, []
        while not events or events[-1]["type"] not in ("response.completed", "response.incomplete", "response.failed"):
            query = {"stream": "true", "starting_after": len(events) - 1}
            try:
                async with self.http.get(f"/v1/responses/{response['id']}", params=query) as stream:
                    if stream.status != 503:
                        stream.raise_for_status()
                        async for event in read_events(stream):
                            events.append(event)
            except (aiohttp.ClientConnectorError, aiohttp.ClientResponseError):
                raise
            except aiohttp.ClientError:
                self.counts["background streams picked up"] += 1
            await asyncio.sleep(0.2)
        is_whole = [event["sequence_number"] for event in events] == list(range(len(events)))
        is_same = "".join(event.get("delta", "") for event in events) == calm_text
        return "finished in the background" if is_whole and is_same else "responses altered"

    async def cause_faults(self):
        faults = []
        while time.monotonic() + self.options.fault_every + OUTAGE_SECONDS < self.deadline:
            await asyncio.sleep(self.options.fault_every)
            faults = faults or self.rng.sample(FAULTS, len(FAULTS))
            if (fault := faults.pop()) == "reload":
                self.stack.process.send_signal(signal.SIGHUP)
            elif fault == "store":
                self.store_down_until = time.monotonic() + OUTAGE_SECONDS + 2
                await asyncio.to_thread(self.break_store)
            elif pids := [pid for service, pid in processes(self.stack) if service == fault]:
                if fault == "api":
                    self.api_killed_at = time.monotonic()
                with suppress(ProcessLookupError):
                    os.kill(self.rng.choice(pids), signal.SIGKILL)
            self.counts[f"faults: {fault}"] += 1

    def break_store(self):
        """Valkey is killed, and an SQLite file is locked."""
        if self.valkey:
            self.valkey.kill()
            time.sleep(OUTAGE_SECONDS)
            self.valkey.start()
        else:
            with closing(sqlite3.connect(self.store_path)) as database:
                database.execute("BEGIN EXCLUSIVE")
                time.sleep(OUTAGE_SECONDS)


def processes(stack):
    found = [("supervisor", stack.process.pid)]
    for child in stack.children():
        with suppress(psutil.Error, IndexError):
            if (service := child.cmdline()[-1]) in ("api", *WORKERS):
                found.append((service, child.pid))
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


async def run(stack, valkey, store_path, options):
    async with aiohttp.ClientSession(stack.url, timeout=aiohttp.ClientTimeout(total=600)) as http:
        chaos = Chaos(stack, http, valkey, store_path, options)
        return chaos.counts, await chaos.run()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--tiny", action="store_true", help="a tiny random model, slowed to 20 steps a second")
    parser.add_argument("--valkey", action="store_true", help="store in a Valkey server, and not in SQLite")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--fault-every", type=float, default=20, help="seconds")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--pause", type=float, default=0.5, help="mean seconds between a client's requests")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with ExitStack() as running:
        folder = running.enter_context(tempfile.TemporaryDirectory())
        valkey, store_path = running.enter_context(Valkey()) if options.valkey else None, f"{folder}/responses.sqlite"
        # The pool is small, so that the prefix cache fills early, evicts, and is no cause of growth.
        flags = ["--kv-cache-tokens", 2048, "--disable-log-requests", "--disable-log-stats"]
        flags += ["--response-store", valkey.url if valkey else store_path]
        if options.tiny:
            stack = running.enter_context(FaultyStack(tiny_checkpoint(f"{folder}/model"), *flags))
            running.enter_context(stack.slowed())
        else:
            stack = running.enter_context(Stack(options.model, *flags))
        counts, peaks = asyncio.run(run(stack, valkey, store_path, options))
        stack.wait_until_healthy()
        wait_for(lambda: not stack.replicas("api")[0]["pending"], "the API to be idle", 60)
        time.sleep(1)
        (api,), (engine,) = stack.replicas("api"), stack.replicas("engine")
        counts["reloads done"] = stack.log.count("The new processes take the requests")
        counts["takeovers"] = stack.log.count("Taking over")
    held = {"blocks": engine["used_blocks"], "sequences": api["sequences"], "bytes": api["held_bytes"]}
    grown = [service for service, quarters in peaks.items() if quarters[3] > MAX_GROWTH * quarters[1]]
    print(json.dumps({**counts, "still_held": held, "peak_mb": peaks, "grown": grown}))
    raise SystemExit(bool(any(counts[name] for name in FAILURES) or any(held.values()) or grown))


if __name__ == "__main__":
    main()
