"""Measures what a feature costs or gains: tokens a second with it, as a ratio to the same load without it.

    python -m bench.features [adapters] [schema] [lookup] [draft --model MODEL [--loads ...]]

Each ratio is the median over pairs of runs, which alternate. `draft` has SmolLM2-135M draft for a larger SmolLM2.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import aiohttp

from baton_cli.bench.load import SAMPLING, SHORT_WORKLOADS, WORKLOADS
from baton_cli.client import read_events
from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings
from tests.support.checkpoints import SMOL
from tests.support.stack import Stack

QUIET = ("--log-level", "error")
RECORD = {"name": {"type": "string"}, "age": {"type": "integer"}, "member": {"type": "boolean"}}
SCHEMA = {"type": "array", "minItems": 50, "items": {"type": "object", "properties": RECORD, "required": list(RECORD)}}
PASSAGE = (
    "The lighthouse stands on a shelf of granite two miles from the shore. Its keeper rows out every Monday with oil,"
    " bread and the week's letters, and stays until the weather lets him leave. In winter that can take a month. He"
    " keeps a log of every ship that passes, and in thirty years he has missed only one, on the night that his"
    " daughter was born. The log fills eleven volumes, which the town library has asked for more than once. He always"
    " answers that he is still using them."
)
PROSE = "Explain why the sky is blue.", "Write a short story about a lighthouse keeper.", "How do I make good coffee?"
CODE = "Write a Python function that merges two sorted lists.", "Write a JavaScript class for a queue."


def workload(name, seed, vary=lambda number: {}, table=WORKLOADS):
    """(clients, bodies)."""
    load, rng = table[name], random.Random(seed)
    common = SAMPLING | {"max_tokens": load.output_tokens}
    prompts = [rng.choices(range(1000, 30_000), k=load.input_tokens) for _ in range(load.requests)]
    bodies = [common | {"prompt": prompt, "seed": seed + n} | vary(n) for n, prompt in enumerate(prompts)]
    return load.clients, bodies


def copying(seed):
    prompt = f"Text:\n{PASSAGE}\n\nThe same text, with the word Monday changed to Friday:\nThe lighthouse stands"
    return 1, [{"prompt": prompt, "temperature": 0, "max_tokens": 100, "ignore_eos": True}]


def inventing(seed):
    openings = ("The history of the bicycle begins", "Dear Anna,", "Most volcanoes form where")
    return 1, [SAMPLING | {"prompt": text, "temperature": 1, "seed": seed, "max_tokens": 128} for text in openings]


def answering(questions, seed):
    """One greedy client, in SmolLM2's chat format."""
    prompts = (f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n" for question in questions)
    return 1, [{"prompt": prompt, "temperature": 0, "max_tokens": 96} for prompt in prompts]


async def tokens_per_second(url, clients, bodies):
    semaphore = asyncio.Semaphore(clients)
    fixed = {"stream": True, "stream_options": {"include_usage": True}}

    async def one(http, body):
        salt = {"cache_salt": str(random.random())}  # the same prompts come again, and must not hit the cache
        async with semaphore, http.post("/v1/completions", json=body | fixed | salt, raise_for_status=True) as response:
            last = [chunk async for chunk in read_events(response)][-1]
        return last["usage"]["completion_tokens"]

    async with aiohttp.ClientSession(url) as http:
        start = time.perf_counter()
        return sum(await asyncio.gather(*(one(http, body) for body in bodies))) / (time.perf_counter() - start)


def compare(name, runs, plain, featured):
    """Each side is (a stack, a function from a seed to its load)."""
    ratios = []
    for run in range(runs):
        sides = [plain, featured] if run % 2 else [featured, plain]
        rates = {side: asyncio.run(tokens_per_second(side[0].url, *side[1](1000 * run))) for side in sides}
        ratios.append(round(rates[featured] / rates[plain], 3))
    print(json.dumps({"load": name, "ratio": statistics.median(ratios), "runs": ratios}), flush=True)


def adapters(runs):
    from tests.support.adapters import peft_adapter

    with tempfile.TemporaryDirectory() as folder:
        for seed in range(4):
            peft_adapter(open_model(ModelSettings(SMOL)).path, Path(folder, str(seed)), seed, strength=0.01, r=16)
        with Stack(SMOL, *QUIET, "--lora-modules", *(f"a{seed}={folder}/{seed}" for seed in range(4))) as stack:
            mixed = partial(workload, "chat", vary=lambda number: {"model": f"a{number % 4}"})
            compare("chat, four rank-16 adapters", runs, (stack, partial(workload, "chat")), (stack, mixed))


def schema(runs):
    with Stack(SMOL, *QUIET) as stack:
        constrained = partial(workload, "chat", vary=lambda _: {"guided_json": SCHEMA})
        compare("chat, a JSON schema", runs, (stack, partial(workload, "chat")), (stack, constrained))


def lookup(runs):
    with Stack(SMOL, *QUIET) as plain, Stack(SMOL, *QUIET, "--speculative-ngram") as speculating:
        loads = {"editing a passage": copying, "writing new text": inventing}
        loads |= {name: partial(workload, name) for name in ("solo", "chat")}
        for name, load in loads.items():
            compare(f"{name}, prompt lookup", runs, (plain, load), (speculating, load))


DRAFT_LOADS = {
    "prose": partial(answering, PROSE),
    "code": partial(answering, CODE),
    "chat": partial(workload, "chat", table=SHORT_WORKLOADS),
}


def draft(runs, model, loads):
    with Stack(model, *QUIET) as plain, Stack(model, *QUIET, "--speculative-model", SMOL) as speculating:
        for stack in (plain, speculating):  # The first steps of each shape are captured.
            asyncio.run(tokens_per_second(stack.url, *answering(["Who are you?"], 0)))
        for name in loads:
            compare(f"{name}, a draft model", runs, (plain, DRAFT_LOADS[name]), (speculating, DRAFT_LOADS[name]))


FEATURES = {"adapters": adapters, "schema": schema, "lookup": lookup}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", nargs="*", default=list(FEATURES))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--model", help="the one that is drafted for, such as a Q4_K_M file of SmolLM2-1.7B-Instruct")
    parser.add_argument("--loads", nargs="+", choices=list(DRAFT_LOADS), default=list(DRAFT_LOADS))
    options = parser.parse_args()
    if options.model:
        FEATURES["draft"] = partial(draft, model=options.model, loads=options.loads)
    if unknown := set(options.features) - FEATURES.keys():
        parser.error(f"there is no feature {unknown.pop()}, or it needs --model")
    for feature in options.features:
        FEATURES[feature](options.runs)
