"""Compares the time of a token that one client is served with that of the bare step, which is the kernels alone.

    python -m bench.served_token [--rounds 7] [flags for Baton]

The two take turns, since the speed of a shared machine drifts.
"""

import argparse
import asyncio
import statistics
import time
from dataclasses import replace

import aiohttp

from baton_cli.bench.load import WORKLOADS, measure
from baton_shared.machine import usable_cores
from bench.kernels import MODELS, STEPS, Model
from bench.processor import processor_name
from tests.support.checkpoints import SMOL
from tests.support.stack import Stack

REQUEST = replace(WORKLOADS["solo"], requests=1)
BARE_STEPS = 48


async def served_ms(url):
    """The mean time from one token to the next."""
    async with aiohttp.ClientSession() as http:
        figures, _ = await measure(http, url, {"model": SMOL}, REQUEST, 30000, lambda: None)
    total_ms = 1000 * REQUEST.output_tokens / figures.tokens_per_s
    return (total_ms - figures.first_token_p50_ms) / (REQUEST.output_tokens - 1)


def bare_ms(replay):
    start = time.perf_counter()
    for _ in range(BARE_STEPS):
        replay()
    return 1000 * (time.perf_counter() - start) / BARE_STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    options, flags = parser.parse_known_args()
    with Stack(SMOL, "--log-level", "error", *flags) as stack:
        model = Model(MODELS["135M"], "bfloat16", usable_cores(), lora_rank=0)
        replay = model.capture(model.calls(STEPS["solo"]))
        pairs = [(asyncio.run(served_ms(stack.url)), bare_ms(replay)) for _ in range(options.rounds)]
    served, bare = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(served / bare for served, bare in pairs)
    print(f"{processor_name()}: a served token takes {served:.2f} ms and the bare step {bare:.2f}; ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
