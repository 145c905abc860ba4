"""Measures how much quantization and `--dtype bfloat16` raise a model's perplexity, and move its logprobs.

    python -m bench.perplexity [TEXT_FILE] [--model MODEL] [--kinds int8 int4 bfloat16]

With no file, the text is the prose of Python's language reference, which every Python has.
"""

import argparse
import json
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from tests.support.checkpoints import SMOL
from tests.support.stack import Stack

TOKENS, WINDOW = 4096, 1024
FLAGS = {"int8": "--quantization", "int4": "--quantization", "bfloat16": "--dtype"}


def logprobs(model, text, *flags):
    with Stack(model, "--log-level", "error", *flags) as stack:
        ids = stack.request("/tokenize", {"prompt": text})[1]["tokens"][:TOKENS]
        windows = [ids[start : start + WINDOW] for start in range(0, len(ids), WINDOW)]
        _, answer = stack.request("/v1/completions", {"prompt": windows, "echo": True, "logprobs": 0, "max_tokens": 0})
    return [each for choice in answer["choices"] for each in choice["logprobs"]["token_logprobs"][1:]]


def perplexity(values):
    return math.exp(-statistics.fmean(values))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--kinds", nargs="+", choices=FLAGS, default=list(FLAGS))
    options = parser.parse_args()
    raw = options.file.read_text() if options.file else topics["objects"] + topics["execmodel"] + topics["import"]
    prose = " ".join(raw.split())
    plain = logprobs(options.model, prose)
    figures = {"tokens": len(plain), "16-bit": perplexity(plain)}
    for kind in options.kinds:
        rounded = logprobs(options.model, prose, FLAGS[kind], kind)
        errors = [abs(a - b) for a, b in zip(plain, rounded, strict=True)]
        figures |= {
            kind: perplexity(rounded),
            f"{kind}_rise_percent": 100 * (perplexity(rounded) / perplexity(plain) - 1),
            f"{kind}_mean_error": statistics.fmean(errors),
            f"{kind}_largest_error": max(errors),
        }
    print(json.dumps({name: round(value, 4) for name, value in figures.items()}))
