"""Compares Baton, on checkpoints that other projects' quantizers wrote, with transformers on their weights in float32.

    python -m bench.packed [WRITER ...] [--model MODEL] [--backend BACKEND]

The first run installs the quantizers in .venv-quantizers. AutoGPTQ has wheels only up to Python 3.11.
"""

import argparse
import json
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from bench.quantizers import WRITERS
from tests.support.checkpoints import SMOL
from tests.support.models import load, logits_of, transformers_model
from tests.support.side_venv import ROOT, run_beside

WINDOWS, WINDOW = 3, 512


def logprobs(logits_of_window, windows):
    """Of each token after a window's first."""
    return torch.cat([logits_of_window(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]] for ids in windows])


def compare(model, writer, backend, windows):
    with tempfile.TemporaryDirectory() as folder:
        run_beside("quantizers", "-m", "bench.quantizers", model, folder, writer, cwd=ROOT)
        reference = transformers_model(model)
        reference.load_state_dict(load_file(Path(folder, "real.safetensors")), strict=False)
        expected = logprobs(lambda ids: logits_of(reference, ids), windows)
        found = logprobs(load(Path(folder, "packed"), backend).logits, windows)
    figures = {
        "mean_logprob_gap": (found - expected).abs().mean(),
        "perplexity": (-found.mean()).exp(),
        "perplexity_change_percent": 100 * (expected.mean() - found.mean()).expm1(),
    }
    return {"writer": writer, "tokens": len(found)} | {name: round(float(x), 4) for name, x in figures.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("writers", nargs="*", metavar="WRITER", default=list(WRITERS), help=", ".join(WRITERS))
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--backend", default="cpu")
    options = parser.parse_args()
    prose = " ".join((topics["objects"] + topics["execmodel"] + topics["import"]).split())
    tokens = AutoTokenizer.from_pretrained(options.model)(prose)["input_ids"]
    text_windows = [tokens[start : start + WINDOW] for start in range(0, WINDOWS * WINDOW, WINDOW)]
    for each in options.writers:
        print(json.dumps(compare(options.model, each, options.backend, text_windows)), flush=True)
