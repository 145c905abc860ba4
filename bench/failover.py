"""Measures the pause that four short streams see when their engine is killed, with one engine and with two.

python -m bench.failover
"""

import asyncio
import json
import os
import signal
import statistics
import time
from itertools import pairwise

from tests.support.checkpoints import SMOL
from tests.support.stack import Stack, wait_for
from tests.support.streams import chat

RUNS = 3


async def longest_gap(stack):
    arrivals = [[] for _ in range(4)]

    async def read(client, seed):
        request = chat(f"Tell me about the number {seed}.", 48, seed)
        async for _ in await client.chat.completions.create(model=SMOL, stream=True, **request):
            arrivals[seed].append(time.perf_counter())

    async with stack.async_client() as client:
        streams = asyncio.gather(*(read(client, seed) for seed in range(4)))
        while min(map(len, arrivals)) < 16 and not streams.done():
            await asyncio.sleep(0.01)
        os.kill(max(stack.replicas("engine"), key=lambda engine: engine["running"])["pid"], signal.SIGKILL)
        await streams
    return max(after - before for times in arrivals for before, after in pairwise(times))


def measure(engines):
    with Stack(SMOL, "--engines", engines, "--log-level", "error") as stack:
        for _ in range(RUNS):
            wait_for(lambda: len(stack.replicas("engine")) == engines, "every engine")
            yield round(asyncio.run(longest_gap(stack)), 2)


if __name__ == "__main__":
    for count in (1, 2):
        pauses = list(measure(count))
        print(json.dumps({"engines": count, "median_pause_s": statistics.median(pauses), "runs": pauses}))
