"""Measures what the pipeline around the model can carry, and what each token costs each process.

    python -m bench.pipeline [--streams 256] [--tokens 200] [--step-ms 0] [--queued 0] [--storing ROUNDS]

The API, preprocess, detok and the engine's server and scheduler are the real ones. Only the executor is a stand-in,
which takes no time unless `--step-ms` gives it some. Every token must arrive as an event of its own.
With `--storing`, streams of /v1/responses take turns: not stored, stored, and in the background.
"""

import argparse
import asyncio
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future

import aiohttp
import psutil
import uvloop

from baton_engine.core import EngineCore
from baton_engine.scheduling.plan import SchedulerConfig, StepResult
from baton_engine.scheduling.scheduler import Scheduler
from baton_engine.server import EngineServer
from baton_shared.messages.engine import EngineInfo, ToEngine
from baton_shared.model.folder import open_model
from baton_shared.settings.declare import read
from baton_shared.settings.model import ModelSettings
from baton_shared.worker import Worker
from tests.support.ports import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer; no weights are read
VOCAB_SIZE = 49_152
WORDS = range(1000, 30_000)
STORING = {"not stored": {"store": False}, "stored": {"store": True}, "background": {"background": True}}


class InstantExecutor:
    def __init__(self, step_seconds):
        self._step_seconds = step_seconds
        self._due = 0.0

    def submit(self, plan):
        if self._step_seconds:
            time.sleep(max(0.0, self._due - time.monotonic()))
            self._due = max(self._due + self._step_seconds, time.monotonic())
        done = Future()
        done.set_result(StepResult(random.choices(WORDS, k=sum(plan.sample_counts))))
        return done


def run_engine(options):
    limits = SchedulerConfig(1 << 17, options.streams, max_step_tokens=8192, interleaved_prefill_tokens=8192)
    worker = Worker("engine", ToEngine, open_model(read(ModelSettings)))
    server = EngineServer(worker)
    with worker.serving(server):
        info = EngineInfo("instant", [], 8192, VOCAB_SIZE, limits.num_blocks, limits.max_num_seqs)
        server.run(EngineCore(Scheduler(limits), InstantExecutor(options.step_ms / 1000)), info)


class Stream(asyncio.Protocol):
    """A client that only counts events, so as to leave the processors to the server."""

    def __init__(self, tokens, storing):
        self._path = "/v1/responses" if storing else "/v1/completions"
        prompt = {"input": "Tell me a story. " * 4} | storing if storing else {"prompt": random.choices(WORDS, k=32)}
        fields = prompt | {"max_tokens": tokens, "ignore_eos": True, "stream": True}
        self._body, self._received = json.dumps(fields), []
        self.events = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        head = f"POST {self._path} HTTP/1.1\r\nHost: bench\r\nConnection: close\r\nContent-Length: {len(self._body)}"
        transport.write(f"{head}\r\n\r\n{self._body}".encode())

    def data_received(self, data):
        self._received.append(data)

    def connection_lost(self, error):
        received = b"".join(self._received)
        if self._path == "/v1/completions":
            self.events.set_result(received.count(b'"finish_reason":'))
        elif usage := re.search(rb'"output_tokens":(\d+)', received[-1000:]):  # Not every token has an event there.
            self.events.set_result(int(usage[1]))
        else:
            self.events.set_exception(RuntimeError(f"A stream ended with {received[-3000:]!r}"))


async def load(port, clients, tokens, storing=None):
    async def one():
        _, stream = await asyncio.get_running_loop().create_connection(
            lambda: Stream(tokens, storing), "127.0.0.1", port
        )
        if (events := await stream.events) != tokens:
            raise SystemExit(f"A stream had {events} events for {tokens} tokens.")

    await asyncio.gather(*(one() for _ in range(clients)))


async def measure(port, processes, options):
    async with aiohttp.ClientSession() as http:
        while True:
            if any(process.poll() is not None for process in processes.values()):
                raise SystemExit("A service did not start.")
            await asyncio.sleep(0.2)
            try:
                if (await http.get(f"http://127.0.0.1:{port}/health")).ok:
                    break
            except aiohttp.ClientConnectionError:
                continue
    await load(port, 16, 16)

    def busy_seconds():
        return {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}

    async def run(storing=None):
        clients = options.streams + options.queued
        before, start = busy_seconds(), time.perf_counter()
        await load(port, clients, options.tokens, storing)
        seconds, tokens = time.perf_counter() - start, clients * options.tokens
        costs = {name: round(1e6 * (busy - before[name]) / tokens, 1) for name, busy in busy_seconds().items()}
        return {"tokens_per_s": round(tokens / seconds), "cpu_microseconds_per_token": costs}

    if not options.storing:
        print(json.dumps(await run()))
        return
    rounds = []
    for _ in range(options.storing):
        rounds.append({name: await run(STORING[name]) for name in random.sample(list(STORING), len(STORING))})
        print(json.dumps(rounds[-1]), file=sys.stderr)
    for name in STORING:
        rates = [each[name]["tokens_per_s"] for each in rounds]
        ratios = [each[name]["tokens_per_s"] / each["not stored"]["tokens_per_s"] for each in rounds]
        api = statistics.median(each[name]["cpu_microseconds_per_token"]["api"] for each in rounds)
        quartiles = [round(each, 3) for each in statistics.quantiles(ratios)]
        figures = {"tokens_per_s": statistics.median(rates), "ratio_quartiles": quartiles, "api_microseconds": api}
        print(json.dumps({name: figures}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=256, help="sequences that run at once")
    parser.add_argument("--queued", type=int, default=0, help="more clients, which wait in the engine's queue")
    parser.add_argument("--tokens", type=int, default=200, help="for each stream")
    parser.add_argument("--step-ms", type=float, default=0, help="pace the steps, as a model would")
    parser.add_argument("--storing", type=int, metavar="ROUNDS", help="in BATON_RESPONSE_STORE, or else in SQLite")
    parser.add_argument("--engine", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.engine:
        run_engine(options)
        return
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        shared = os.environ | {"BATON_MODEL": MODEL, "BATON_LOG_LEVEL": "warning", "BATON_PORT": str(port)}
        shared.setdefault("BATON_RESPONSE_STORE", f"{folder}/responses.sqlite")
        shared["BATON_MAX_CONCURRENT_REQUESTS"] = shared["BATON_MAX_CONCURRENT_SEQUENCES"] = "100000"
        shared |= {
            f"BATON_{name.upper()}_ADDRESSES": f"ipc://{folder}/{name}" for name in ("preprocess", "engine", "detok")
        }
        commands = {name: ["-m", "baton_cli", name] for name in ("api", "preprocess", "detok")}
        commands["engine"] = ["-m", "bench.pipeline", *sys.argv[1:], "--engine"]
        processes = {
            name: psutil.Popen(
                [sys.executable, *command],
                env=shared | {"BATON_LISTEN": f"ipc://{folder}/{name}"},
                stdout=subprocess.DEVNULL,
            )
            for name, command in commands.items()
        }
        try:
            uvloop.run(measure(port, processes, options))
        finally:
            for process in processes.values():
                process.kill()
                process.wait()


if __name__ == "__main__":
    main()
