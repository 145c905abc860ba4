"""Measures the processor time that one api, preprocess and detok replica spends: `python -m bench.service_costs`.

The four services run on loopback with encrypted links. The model is tiny and random, with a real tokenizer and chat
template. Processor time, unlike speed, hardly depends on the engine or on what else the machine does.
"""

import asyncio
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import psutil

from baton_cli.client import read_events
from tests.support.checkpoints import SMOL, tiny_checkpoint
from tests.support.ports import free_port
from tests.support.stack import BATON, clean_environment

MEASURED = ("api", "preprocess", "detok")
PROSE = (Path(__file__).parents[1] / "docs/reference/api.md").read_text()


@dataclass(frozen=True)
class Load:
    name: str
    clients: int
    requests: int  # for each client
    prompt_characters: int
    max_tokens: int
    unit: str  # what is counted: a field of `usage`, or requests


LOADS = [
    Load("Generated tokens, 1 stream", 1, 2, 40, 1000, "completion_tokens"),
    Load("Generated tokens, 64 streams", 64, 1, 40, 400, "completion_tokens"),
    Load("Prompt tokens, long prompts", 4, 50, 5000, 1, "prompt_tokens"),
    Load("Requests, one short turn and one token", 8, 100, 40, 1, "requests"),
]


@contextmanager
def services(model: Path, port: int) -> Iterator[dict[str, psutil.Process]]:
    variables = clean_environment(BATON_MODEL=str(model), BATON_TOKENIZER=SMOL, BATON_CLUSTER_KEY=secrets.token_hex())
    variables |= {"BATON_PORT": str(port), "BATON_THREADS": "1", "BATON_LOG_LEVEL": "warning"}
    with ExitStack() as cleanup:
        processes = {}
        for service in ("engine", "preprocess", "detok", "api"):
            address = f"tcp://127.0.0.1:{free_port()}"
            own = variables | {"BATON_LISTEN": address, "BATON_PROBE_PORT": str(free_port())}
            process = cleanup.enter_context(subprocess.Popen([*BATON, service], env=own, stdout=subprocess.DEVNULL))
            cleanup.callback(process.kill)
            processes[service] = psutil.Process(process.pid)
            variables[f"BATON_{service.upper()}_ADDRESSES"] = address
        yield processes


async def apply(http: aiohttp.ClientSession, load: Load) -> int:
    """How many of its units the load came to."""
    body = {
        "messages": [{"role": "user", "content": PROSE[: load.prompt_characters]}],
        "max_tokens": load.max_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }

    async def client() -> int:
        units = 0
        for _ in range(load.requests):
            async with http.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
                last = [chunk async for chunk in read_events(response)][-1]
            units += (last["usage"] | {"requests": 1})[load.unit]
        return units

    return sum(await asyncio.gather(*(client() for _ in range(load.clients))))


async def until_healthy(http: aiohttp.ClientSession, processes: dict[str, psutil.Process]) -> None:
    while all(process.status() != psutil.STATUS_ZOMBIE for process in processes.values()):
        with suppress(aiohttp.ClientError):
            async with http.get("/health", raise_for_status=True):
                return
        await asyncio.sleep(0.5)
    raise SystemExit("A service ended; its error is above.")


async def measure(port: int, processes: dict[str, psutil.Process]) -> None:
    def seconds_used() -> list[float]:
        return [sum(processes[service].cpu_times()[:2]) for service in MEASURED]

    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
        await until_healthy(http, processes)
        await apply(http, Load("warm-up", 4, 2, 5000, 16, "requests"))
        print(f"| Processor time for each | {' | '.join(MEASURED)} |\n|---|---|---|---|")
        for load in LOADS:
            before, units = seconds_used(), await apply(http, load)
            costs = [f"{1e6 * (end - start) / units:.2f} µs" for start, end in zip(before, seconds_used(), strict=True)]
            print(f"| {load.name} | {' | '.join(costs)} |")


def main() -> None:
    with TemporaryDirectory() as folder:
        model = tiny_checkpoint(folder, vocab_size=49152, max_position_embeddings=4096, num_hidden_layers=1)
        with services(model, port := free_port()) as processes:
            asyncio.run(measure(port, processes))


if __name__ == "__main__":
    main()
