"""Measures how soon a second start is ready, the engine's peak memory, and the processor time of an idle stack.

python -m bench.footprint [MODEL]
"""

import json
import random
import re
import sys
import time
from pathlib import Path

import psutil

from baton_shared.model.folder import open_model
from baton_shared.prefix import BLOCK_SIZE
from baton_shared.settings.model import ModelSettings
from tests.support.checkpoints import SMOL
from tests.support.stack import Stack

IDLE_SECONDS = 20
PROMPT_TOKENS = 2048


def peak_mb(pid):
    """Linux keeps the peak, so loading counts too. Elsewhere this is the present figure."""
    if psutil.LINUX:
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6
    return psutil.Process(pid).memory_info().rss / 1e6


def main(model=SMOL):
    with Stack(model, "--log-level", "error"):
        pass  # A first start downloads and compiles.
    folder, start = open_model(ModelSettings(model)), time.perf_counter()
    with Stack(model, "--log-level", "error") as stack:
        ready = time.perf_counter() - start
        (engine,) = stack.replicas("engine")
        loaded = peak_mb(engine["pid"])
        prompt = random.choices(range(engine["vocab_size"]), k=PROMPT_TOKENS - BLOCK_SIZE)
        stack.request("/v1/completions", {"prompt": prompt, "max_tokens": BLOCK_SIZE, "ignore_eos": True})
        used = peak_mb(engine["pid"])
        processes = [psutil.Process(stack.process.pid), *stack.children()]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(IDLE_SECONDS)
        idle = (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / IDLE_SECONDS
    figures = {
        "ready_s": ready,
        "weights_mb": sum((folder.path / file).stat().st_size for file in folder.weight_files) / 1e6,
        "engine_peak_mb_when_ready": loaded,
        f"engine_peak_mb_after_{PROMPT_TOKENS}_tokens": used,
        "idle_percent_of_a_core": 100 * idle,
    }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
