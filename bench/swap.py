"""Measures a swap: how long a request takes when its model must first replace another in memory.

python -m bench.swap [MODEL MODEL] [--swaps N]
"""

import argparse
import time
from statistics import median

from tests.support.stack import Stack

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]


def first_token_seconds(stack: Stack, model: str) -> float:
    since = time.perf_counter()
    stack.client().completions.create(model=model, prompt="Hello", max_tokens=1)
    return time.perf_counter() - since


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--swaps", type=int, default=3, help="to each model, after one that warms the caches")
    given = parser.parse_args()
    order = [*given.models[1:], given.models[0]]  # The first is loaded at the start.
    with Stack(given.models, "--max-loaded-models", 1) as stack:
        _, *rounds = ([first_token_seconds(stack, model) for model in order] for _ in range(given.swaps + 1))
    for model, seconds in zip(order, zip(*rounds, strict=True), strict=True):
        print(f"to {model}: median {median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}")


if __name__ == "__main__":
    main()
