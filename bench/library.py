"""Measures the `baton` package: its speed beside the HTTP server and transformers, its memory, and scoring.

    python -m bench.library [speed] [scoring] [memory] [import]

The contenders get the same prompts, and greedy answers of the same length. No prompt finds another in a prefix cache.
"""

import argparse
import asyncio
import gc
import random
import statistics
import subprocess
import sys
import time
import tracemalloc
from functools import partial
from pydoc_data.topics import topics

import aiohttp
import psutil

from baton import LLM, SamplingParams
from tests.support.checkpoints import SMOL
from tests.support.stack import Stack

WORDS = [word for word in " ".join(topics.values()).split() if word.isalpha()]
CONTEXT_TOKENS, CHOICE_TOKENS = 800, 5


def make_prompts(count, seed):
    """Runs of 8 to 24 words from the prose of Python's manual, each behind a number of its own."""
    rng = random.Random(seed)
    starts = rng.sample(range(len(WORDS) - 24), count)
    return [f"{start}. " + " ".join(WORDS[start : start + rng.randint(8, 24)]) for start in starts]


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


async def over_http(stack, prompts, tokens):
    async def complete(prompt):
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        async with http.post("/v1/completions", json=body) as response:
            return (await response.json())["usage"]["completion_tokens"]

    async with aiohttp.ClientSession(stack.url, connector=aiohttp.TCPConnector(limit=0)) as http:
        return sum(await asyncio.gather(*map(complete, prompts)))


def in_transformers(model, dtype, prompts, tokens):
    """The seconds for one padded batch."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    generate = partial(network.generate, do_sample=False)
    generate(**tokenizer(prompts[:2], padding=True, return_tensors="pt"), max_new_tokens=2)
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    return timed(generate, **batch, min_new_tokens=tokens, max_new_tokens=tokens)[0]


def speed(arguments):
    model, dtype, tokens = arguments.model, arguments.dtype, arguments.tokens
    params, total = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True), arguments.prompts * tokens

    def report(name, seconds):
        print(f"{name:14} {total / seconds:7.1f} tokens/s; LLM.generate is {seconds / own:.2f} times as fast")

    with LLM(model, dtype=dtype) as llm, Stack(model, "--dtype", dtype, "--log-level", "warning") as stack:
        contenders = {
            "LLM.generate": lambda prompts: sum(
                len(each.outputs[0].token_ids) for each in llm.generate(prompts, params)
            ),
            "HTTP server": lambda prompts: asyncio.run(over_http(stack, prompts, tokens)),
        }
        rounds = {name: [] for name in contenders}
        for generate in contenders.values():
            generate(make_prompts(4, seed=arguments.rounds))
        for seed in range(arguments.rounds):
            for name, generate in contenders.items():
                took, generated = timed(generate, make_prompts(arguments.prompts, seed))
                assert generated == total
                rounds[name].append(took)
    own = min(rounds["LLM.generate"])
    for name, seconds in rounds.items():
        report(name, min(seconds))
    peer_dtype = "float32" if dtype == "auto" else dtype
    report("transformers", in_transformers(model, peer_dtype, make_prompts(arguments.prompts, seed=0), tokens))


def scoring(arguments):
    """As lm-eval scores a multiple-choice question: each choice is a prompt, and all are sent at once."""
    rng, ratios = random.Random(0), []
    params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=1)
    with LLM(arguments.model) as llm:
        score = partial(llm.generate, sampling_params=params, use_tqdm=False)
        score([[9] * 100])
        for _ in range(5):
            context = rng.choices(range(100, 10_000), k=CONTEXT_TOKENS)
            prompts = [context + rng.choices(range(100, 10_000), k=CHOICE_TOKENS) for _ in range(4)]
            four, together = timed(score, prompts)
            llm.reset_prefix_cache()
            one, [alone] = timed(score, prompts[-1:])
            assert alone.prompt_logprobs == together[-1].prompt_logprobs
            ratios.append(four / one)
    print(f"One choice took {one:.2f} s, and four {statistics.median(ratios):.2f} times as long, with the same bits.")


def memory(arguments):
    """Python's allocations in this process, and the resident memory of the server's."""
    params = SamplingParams(max_tokens=1)
    with LLM(arguments.model) as llm:
        for count in (2000, 10_000):
            prompts = [[5 + number % 100] for number in range(count)]
            tracemalloc.start()
            outputs = llm.generate(prompts, params, use_tqdm=False)
            gc.collect()
            kept, peak = (size / 1e6 for size in tracemalloc.get_traced_memory())
            tracemalloc.stop()
            server = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True)) / 1e6
            print(f"{len(outputs):6} prompts: outputs {kept:.1f} MB, peak {peak:.1f} MB, server {server:.0f} MB")


def import_time(arguments):
    code = "import sys, time; t = time.time(); import baton; print(time.time() - t, 'torch' in sys.modules)"
    runs = [subprocess.check_output([sys.executable, "-c", code], text=True).split() for _ in range(5)]
    print(f"`import baton` takes {statistics.median(float(run[0]) for run in runs):.3f} s. Has torch: {runs[0][1]}.")


PARTS = {"speed": speed, "scoring": scoring, "memory": memory, "import": import_time}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--dtype", default="auto", help="of both; with auto, both multiply in float32")
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments)


if __name__ == "__main__":
    main()
