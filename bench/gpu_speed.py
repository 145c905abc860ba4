"""Measure the engine on random weights of a real shape, as shares of the device's bandwidth and arithmetic.

python -m bench.gpu_speed SHAPE [--only-compile]

BATON_DETERMINISTIC, BATON_ENFORCE_EAGER and BATON_KV_CACHE_DTYPE apply. With no GPU it runs a tiny model under
Triton's interpreter, which shows only that this program works. It fails if the self-check replaced anything.
"""

import argparse
import logging
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from random import Random
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from baton_engine.cache_groups import blocks_for
from baton_engine.device import choose_device
from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import AttentionMetadata, AttentionOptions, Kernels, Target
from baton_engine.scheduling import sequence
from baton_shared.errors import RequestError
from baton_shared.messages.engine import Generate, Sampling
from baton_shared.messages.prompt import Prompt
from baton_shared.prefix import BLOCK_SIZE
from baton_shared.settings.declare import read
from baton_shared.settings.device import DeviceSettings
from bench.gpu_shapes import SHAPES, RandomEngine, start

OTHER_BYTES = 11e9  # what an engine needs beside its layers: the tables, the pool and the largest step
COMPILED_LAYERS = 4  # enough to hold every kind of layer


@dataclass(frozen=True)
class Workload:
    batch: int = 64
    short: int = 128  # tokens in a prompt before decoding
    long: int = 4096  # and in one that is only read
    longest: int = 32768
    steps: int = 48  # that are timed
    matrix: int = 8192  # the side of the product that measures the arithmetic rate


TINY = Workload(batch=2, short=4, long=20, longest=40, steps=1, matrix=32)


@dataclass(frozen=True)
class Limits:
    bandwidth: float  # bytes a second: the maker's figure where torch knows it, and otherwise that of a large copy
    arithmetic: float  # operations a second, in cuBLAS's product of two large bfloat16 matrices


def time_call(kernels: Kernels, call: Callable[[], object], repeats: int) -> float:
    """As a graph, so that the host's time to launch it does not count."""
    replay, device = kernels.capture(call), torch.get_device_module(kernels.device)
    replay()
    device.synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        replay()
    device.synchronize()
    return (time.perf_counter() - began) / repeats


def measure_limits(kernels: Kernels, load: Workload) -> Limits:
    source, target = torch.zeros(2, 8 * load.matrix**2, dtype=torch.uint8, device=kernels.device)
    copied = 2 * len(source) / time_call(kernels, lambda: target.copy_(source), load.steps)
    gpu = torch.cuda.get_device_properties(kernels.device) if source.is_cuda else None
    rated = 2 * getattr(gpu, "memory_clock_rate", 0) * 1e3 * getattr(gpu, "memory_bus_width", 0) / 8
    a, b, out = torch.randn(3, load.matrix, load.matrix, dtype=torch.bfloat16, device=kernels.device)
    arithmetic = 2 * load.matrix**3 / time_call(kernels, lambda: torch.mm(a, b.T, out=out), 1 + load.steps // 4)
    print(f"limits: {copied / 1e9:.0f} GB/s in a copy, {rated / 1e9:.0f} rated; {arithmetic / 1e12:.0f} TFLOP/s")
    return Limits(max(rated, copied), arithmetic)


def measure_attention(kernels: Kernels, config: dict[str, Any], load: Workload, shape: tuple[int, int, int]) -> None:
    """torch gets contiguous keys, and Baton the same ones in shuffled blocks."""
    (sequences, rows, keys), device = shape, kernels.device
    heads, kv_heads, head_size = config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
    q, k, v = (
        torch.randn(sequences, length, each, head_size, dtype=kernels.activation_dtype, device=device)
        for length, each in ((rows, heads), (keys, kv_heads), (keys, kv_heads))
    )
    table = torch.randperm(sequences * blocks_for(keys), device=device).int().view(sequences, -1)
    cache, at = kernels.new_cache(table.numel(), kv_heads, head_size), torch.arange(keys, device=device)
    places = (table[:, at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE).int().flatten()
    kernels.rotate_and_store(None, k.view(len(places), -1), v.view(len(places), -1), cache, places)
    starts, ends = torch.arange(sequences + 1, device=device).int(), (at[-rows:] + 1).int().repeat(sequences)
    view = AttentionMetadata(starts * rows, starts[:-1], table, torch.zeros_like(ends), ends, rows, keys)
    queries, options = q.view(len(ends), -1), AttentionOptions(head_size**-0.5)
    out, by_head = torch.empty_like(queries), [x.transpose(1, 2) for x in (q, k, v)]

    def torch_attention() -> Tensor:
        return scaled_dot_product_attention(*by_head, is_causal=rows > 1, enable_gqa=True)

    ours = time_call(kernels, lambda: kernels.attention(out, queries, cache, view, options), load.steps)
    theirs = time_call(kernels, torch_attention, load.steps)
    if kernels.kv_dtype == q.dtype:
        torch.testing.assert_close(out.view_as(q), torch_attention().transpose(1, 2), atol=0.03, rtol=0.03)
    print(f"attention, {sequences} x {rows} rows on {keys} keys: {ours * 1e6:.0f} us, torch {theirs * 1e6:.0f} us")


class Driver:
    """Times whole steps of an engine, with its scheduler and sampling."""

    def __init__(self, engine: RandomEngine) -> None:
        self._engine, self._random, self._numbers = engine, Random(0), count()

    def add(self, prompt: int, tokens: int) -> sequence.Sequence:
        ids, number = self._random.choices(range(self._engine.info.vocab_size), k=prompt), next(self._numbers)
        sampling = Sampling(seed=number, max_tokens=tokens, temperature=0.7, top_k=40, top_p=0.9)
        added = sequence.Sequence(Generate(number, Prompt(ids), sampling), self._engine.info.max_model_len)
        self._engine.core.scheduler.add(added)
        return added

    def step(self) -> list[sequence.Sequence]:
        """Returns the sequences that got a token."""
        outcomes = self._engine.core.step()
        for _, outcome in outcomes:
            if isinstance(outcome, RequestError):
                raise outcome
        return [each for each, _ in outcomes]

    def prefill_seconds(self, prompt: int) -> float:
        self.add(prompt, 1)
        began = time.perf_counter()
        while self._engine.core.has_work:
            self.step()
        return time.perf_counter() - began

    def step_seconds(self, prompts: Sequence[int], steps: int, new_prompt: int = 0) -> float:
        """The median step while all of `prompts` decode. With `new_prompt`, each step also reads one of that length."""
        running = [self.add(prompt, 16 * steps + 64) for prompt in prompts]
        waiting, seconds = set(running), []
        while waiting:
            waiting -= set(self.step())
        for _ in range(steps + 1):
            if new_prompt:
                running.append(self.add(new_prompt, 1))
            began = time.perf_counter()
            self.step()
            seconds.append(time.perf_counter() - began)
        for each in running:
            self._engine.core.scheduler.remove(each)
        while self._engine.core.has_work:
            self.step()
        return median(seconds[1:])


def measure_engine(engine: RandomEngine, config: dict[str, Any], load: Workload, limits: Limits) -> None:
    driver, batch = Driver(engine), [load.short] * (load.batch - 1)
    seconds = driver.step_seconds([load.short], load.steps)
    print(f"decode, batch 1: {seconds * 1e3:.2f} ms, {engine.cost.bytes / seconds / limits.bandwidth:.0%} of bandwidth")
    for name, prompts, new_prompt in [
        (f"decode, batch {load.batch}", [*batch, load.short], 0),
        (f"decode, batch {load.batch} with one context of {load.longest}", [*batch, load.longest], 0),
        (f"mixed, {load.batch // 2} decodes and a prompt of {load.short // 2}", batch[::2], load.short // 2),
    ]:
        print(f"{name}: {driver.step_seconds(prompts, load.steps, new_prompt) * 1e3:.2f} ms")
    attention_layers = config["num_hidden_layers"] // config.get("full_attention_interval", 1)
    for length in (load.long, load.longest):
        seconds = min(driver.prefill_seconds(length) for _ in range(2))
        attention = length * attention_layers * config["num_attention_heads"] * config["head_dim"]
        rate = 2 * length * (engine.cost.weights + attention) / seconds
        share = f"{rate / 1e12:.0f} TFLOP/s, {rate / limits.arithmetic:.0%} of arithmetic"
        print(f"prefill, {length} tokens: {seconds * 1e3:.1f} ms, {share}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--only-compile", action="store_true", help="start with few layers, to fill Triton's cache")
    options, devices = parser.parse_args(arguments), read(DeviceSettings)
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    shape, device = SHAPES[options.shape], choose_device(devices.device)
    if device.type == "cuda":
        fitting = (devices.gpu_memory_utilization * torch.cuda.mem_get_info()[1] - OTHER_BYTES) // shape.layer_bytes
        most = COMPILED_LAYERS if options.only_compile else shape.config["num_hidden_layers"]
        config, load = shape.with_layers(max(COMPILED_LAYERS, min(int(fitting), most))), Workload()
        print(f"{config['num_hidden_layers']} of {shape.config['num_hidden_layers']} layers")
    elif options.only_compile:
        return
    else:
        config, load = shape.tiny(), TINY
        print("There is no GPU, so this is a tiny model under Triton's interpreter. Its figures mean nothing.")
    kernels = create_kernels("triton", Target(device, torch.bfloat16, deterministic=devices.deterministic))
    limits = measure_limits(kernels, load)
    if options.shape == "8b":
        for sizes in ((1, 1, load.longest), (load.batch, 1, load.long // 2), (1, load.long, load.long)):
            measure_attention(kernels, config, load, sizes)
    torch.cuda.empty_cache()
    began, pool = time.perf_counter(), max(config["max_position_embeddings"], 3 * load.longest // 2)
    engine = start(config, shape.form, device, devices, max_num_seqs=load.batch, kv_cache_tokens=pool)
    print(f"start: {time.perf_counter() - began:.1f} s")
    if not options.only_compile:
        measure_engine(engine, config, load, limits)
    if engine.info.fallbacks:
        sys.exit(f"The self-check gave up {'; '.join(engine.info.fallbacks)}")


if __name__ == "__main__":
    main()
