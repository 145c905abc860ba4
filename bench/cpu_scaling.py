"""Measure how the cpu kernels scale from one thread to all, on some layers of an 8B model.

python -m bench.cpu_scaling
"""

import psutil
import torch

from baton_engine.kernels.cpu.language.processor import PROCESSOR
from bench.kernels import STEPS, Model, Shape, machine_limits

LAYERS = Shape(hidden=4096, mlp=12288, heads=32, kv_heads=8, layers=4, head_size=128, vocabulary=16384)
FORMS = ["bfloat16", "q4_k"]


def main() -> None:
    torch.set_num_threads(1)
    cpus = len(psutil.Process().cpu_affinity())
    print(f"{PROCESSOR.name}, {cpus} threads on {psutil.cpu_count(logical=False)} cores; {LAYERS.layers} layers")
    alone: dict[tuple[str, str], float] = {}
    for threads in sorted({*(1 << power for power in range(cpus.bit_length())), cpus}):
        bandwidth, rate = machine_limits(threads)
        print(f"{threads} threads: {bandwidth / 1e9:.0f} GB/s, {rate / 1e9:.0f} GFLOP/s")
        for form in FORMS:
            model, figures = Model(LAYERS, form, threads, lora_rank=0), []
            for name in ("solo", "chat", "prefill"):
                seconds = model.seconds(model.calls(STEPS[name]), 0.1)
                speed_up = alone.setdefault((form, name), seconds) / seconds
                figures.append(f"{name} {seconds * 1e3:.1f} ms ({speed_up:.1f}x)")
            print(f"    {form}: {', '.join(figures)}")


if __name__ == "__main__":
    main()
