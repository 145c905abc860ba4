"""Measures what one client's heavy request costs another client's request for 8 tokens.

python -m bench.neighbours [--model MODEL] [--only prompt choices keys grammars compiles bodies] [--patience 120]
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

from tests.support.stack import Stack

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEYS = "keys: [{name: one, key: one}, {name: light, key: light, weight: 0.25}]"
GRAMMARS = {
    "ambiguous": {"guided_grammar": "start: e\ne: e e | /[a-z ]/", "n": 128},
    "words": {
        "guided_grammar": 'start: sentence\nsentence: word+ "."?\nword: " "? letter+\nletter: /[a-z]/',
        "bad_words": ["."],
    },
    "a{100000}": {"guided_regex": "a{100000}"},
}


def prompt(length):
    return random.choices(range(10, 250), k=length)


def report(case, **figures):
    rounded = {name: round(value, 3) if isinstance(value, float) else value for name, value in figures.items()}
    print(json.dumps({"case": case} | rounded), flush=True)


def ratios(waits, alone):
    return {"median_ratio": statistics.median(waits) / alone, "worst_ratio": max(waits) / alone}


async def post(http, body, path="/v1/completions", key="one"):
    """(seconds, the answer's bytes)"""
    data, start = body if isinstance(body, bytes) else json.dumps(body), time.perf_counter()
    async with http.post(path, data=data, headers={"x-api-key": key}) as response:
        content = await response.read()
    return time.perf_counter() - start, content


async def bystander(http):
    seconds, content = await post(http, {"prompt": "The capital of France is", "max_tokens": 8, "ignore_eos": True})
    assert json.loads(content)["usage"]["completion_tokens"] == 8
    return seconds


async def behind(http, case, body, pause):
    """One bystander after another, each after a pause, for as long as the heavy request lasts."""
    heavy, waits = asyncio.create_task(post(http, body | {"ignore_eos": True})), []
    while not (await asyncio.wait([heavy], timeout=pause))[0]:
        waits.append(await bystander(http))
    seconds = heavy.result()[0]
    report(case, heavy_seconds=seconds, bystanders_share=[round(wait / seconds, 3) for wait in waits])


async def long_prompt(http):
    await behind(http, "prompt", {"prompt": prompt(4000), "max_tokens": 1}, 0.8)


async def choices(http):
    await behind(http, "choices", {"prompt": prompt(5), "n": 64, "max_tokens": 64}, 0.8)


async def keys(http):
    """Each request of the light key is followed by another. The shares should be 0.8 and 0.2."""

    async def client(key):
        while True:
            await post(http, {"prompt": prompt(5), "max_tokens": 32, "ignore_eos": True}, key=key)

    async def generated():
        async with http.get("/metrics", headers={"x-api-key": "one"}) as response:
            lines = [line for line in (await response.text()).splitlines() if line.startswith("baton:key_generation")]
        return {key: sum(float(line.split()[-1]) for line in lines if f'"{key}"' in line) for key in ("one", "light")}

    clients = [asyncio.create_task(client("one")) for _ in range(200)]
    await asyncio.sleep(1)
    before = await generated()
    clients += [asyncio.create_task(client("light")) for _ in range(4)]
    await asyncio.sleep(4)
    tokens = {key: count - before[key] for key, count in (await generated()).items()}
    for each in clients:
        each.cancel()
    report("keys", tokens=tokens, light_share=tokens["light"] / sum(tokens.values()))


async def grammars(http, patience):
    await post(http, {"prompt": prompt(5), "max_tokens": 1, "guided_regex": "a"})
    for name, fields in GRAMMARS.items():
        await asyncio.sleep(0.5)
        alone, waits = statistics.median([await bystander(http) for _ in range(3)]), []
        slow = asyncio.create_task(post(http, {"prompt": prompt(5), "max_tokens": 100, "min_tokens": 100} | fields))
        start = time.perf_counter()
        while not slow.done() and time.perf_counter() - start < patience:
            waits.append(await bystander(http))
        ending = json.loads(slow.result()[1]).get("error", "finished") if slow.done() else "still running"
        slow.cancel()
        report(name, **ratios(waits, alone), seconds=time.perf_counter() - start, ending=ending)


async def compiles(http):
    """Another key sends 300 different grammars at once."""
    alone, waits = statistics.median([await bystander(http) for _ in range(3)]), []
    bodies = [{"prompt": prompt(5), "max_tokens": 2, "guided_regex": f"{number}[a-z]+"} for number in range(300)]
    burst = asyncio.gather(*(post(http, body, key="light") for body in bodies))
    while not burst.done():
        waits.append(await bystander(http))
    report("compiles", **ratios(waits, alone))


async def bodies(http):
    """The longest that /live took meanwhile is an upper bound on the longest stall of the API's loop."""
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    parrots = [{"role": "assistant", "content": "\N{PARROT}" * 1_000_000}, *chat["messages"]]
    cases = {
        "1.9M fields": ("/v1/chat/completions", chat | {"metadata": dict.fromkeys(range(1_900_000), 1)}),
        "299k fields": ("/v1/chat/completions", chat | {"chat_template_kwargs": dict.fromkeys(range(299_000), 1)}),
        "299k biases": ("/v1/chat/completions", chat | {"logit_bias": dict.fromkeys(range(299_000), 1)}),
        "1.9M ids": ("/v1/completions", {"prompt": [100] * 1_900_000}),
        "4096 choices": ("/v1/completions", {"prompt": [[100]] * 32, "n": 128, "max_tokens": 0, "echo": True}),
        "emoji": ("/v1/chat/completions", {"messages": parrots}),
        "a1a1": ("/tokenize", {"prompt": "a1" * 2_000_000, "return_token_strs": True}),
    }
    for name, (path, body) in cases.items():
        heavy, longest = asyncio.create_task(post(http, json.dumps(body).encode(), path)), 0.0
        deadline = time.perf_counter() + 3
        while not heavy.done() and (start := time.perf_counter()) < deadline:
            async with http.get("/live"):
                longest = max(longest, time.perf_counter() - start)
            await asyncio.sleep(0.005)
        report(name, longest_stall=longest, answer=heavy.result()[1][:90].decode() if heavy.done() else "running")
        heavy.cancel()


CASES = {"prompt": long_prompt} | {case.__name__: case for case in (choices, keys, grammars, compiles, bodies)}


async def measure(stack, names, patience):
    async with aiohttp.ClientSession(stack.url, connector=aiohttp.TCPConnector(limit=0)) as http:
        await bystander(http)
        cases = CASES | {"grammars": partial(grammars, patience=patience)}
        for name in names:
            await cases[name](http)
    report("engines", lost=stack.log.count("Lost engine"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--patience", type=float, default=120, help="seconds to wait for a slow grammar's request")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (keys_file := Path(folder, "keys.yaml")).write_text(KEYS)
        flags = ["--max-num-seqs", 16, "--keys-file", keys_file, "--log-level", "warning"]
        with Stack(options.model, *flags) as stack:
            asyncio.run(measure(stack, options.only, options.patience))


if __name__ == "__main__":
    main()
