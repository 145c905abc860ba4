"""Measures how much `--quantization int8` and `int4` raise a model's perplexity.

    python -m bench.perplexity [TEXT_FILE] [--model MODEL]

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


def perplexity(model, text, *flags):
    with Stack(model, "--log-level", "error", *flags) as stack:
        ids = stack.request("/tokenize", {"prompt": text})[1]["tokens"][:TOKENS]
        windows = [ids[start : start + WINDOW] for start in range(0, len(ids), WINDOW)]
        _, answer = stack.request("/v1/completions", {"prompt": windows, "echo": True, "logprobs": 0, "max_tokens": 0})
    logprobs = [each for choice in answer["choices"] for each in choice["logprobs"]["token_logprobs"][1:]]
    return math.exp(-statistics.fmean(logprobs)), len(logprobs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--model", default=SMOL)
    options = parser.parse_args()
    raw = options.file.read_text() if options.file else topics["objects"] + topics["execmodel"] + topics["import"]
    prose = " ".join(raw.split())
    plain, tokens = perplexity(options.model, prose)
    figures = {"tokens": tokens, "16-bit": plain}
    for kind in ("int8", "int4"):
        rounded, _ = perplexity(options.model, prose, "--quantization", kind)
        figures |= {kind: rounded, f"{kind}_rise_percent": 100 * (rounded / plain - 1)}
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}))
