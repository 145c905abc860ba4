"""Measure this machine's limits, and the share of them that the cpu kernels reach in steps shaped like a model's.

python -m bench.kernels [--model 360M] [--weights int8] [--threads 2] [--parts] [STEP ...]
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from baton_engine.kernels.cpu import CpuKernels
from baton_engine.kernels.cpu.compiler import address_of
from baton_engine.kernels.cpu.language.extension import Floats, subroutine
from baton_engine.kernels.cpu.language.processor import LANES, PROCESSOR
from baton_engine.kernels.cpu.language.values import Pointer, Value, Variable, loop
from baton_engine.kernels.cpu.language.vectors import load, prefetch, splat, store
from baton_engine.kernels.cpu.memory import reserve
from baton_engine.kernels.cpu.thread_pool import ThreadPool, encode_operation
from baton_engine.kernels.interface import (
    AttentionMetadata,
    AttentionOptions,
    LoraWeights,
    Rotary,
    SamplingMetadata,
    Target,
)
from baton_engine.kernels.quantize import QUANTIZERS
from baton_engine.kernels.weight import Weight
from baton_shared.machine import usable_cores
from baton_shared.prefix import BLOCK_SIZE
from bench.processor import processor_name
from tests.support.encoded_weights import FORMS, encoded_weight


class Shape(NamedTuple):
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    layers: int
    head_size: int = 64
    vocabulary: int = 49152


class Step(NamedTuple):
    sequences: int
    rows: int  # of each sequence
    cached: int  # keys before those rows


MODELS = {
    "135M": Shape(576, 1536, 9, 3, 30),
    "360M": Shape(960, 2560, 15, 5, 32),
    "1.7B": Shape(2048, 8192, 32, 32, 24),
    "8B": Shape(4096, 14336, 32, 8, 32, head_size=128, vocabulary=128256),
}
STEPS = {
    "solo": Step(1, 1, 192),
    "chat": Step(16, 1, 192),
    "long-decode": Step(4, 1, 2000),
    "prefill": Step(1, 128, 0),
    "long-prefill": Step(1, 256, 1744),
}
POOL_BLOCKS = 512


class Probe(NamedTuple):
    data: Floats
    count: int


def read_memory(args: Probe, item: int, scratch: Floats) -> None:
    """Several streams at once keep more reads in flight than one does."""
    data, total, part = args.data + item * args.count, splat(0.0), args.count // 4
    for at in range(0, part, 2 * LANES):
        for stream in range(4):
            here = data + stream * part + at
            prefetch(here + 1024, 2 * LANES)
            total += load(here) + load(here + LANES)
    store(scratch, total)


@subroutine
def _multiply_adds(data: Pointer, count: Value) -> None:
    factor = data.read(LANES)
    sums = [Variable((data + index).read(LANES)) for index in range(PROCESSOR.tile_vectors)]
    with loop(count.integer(0), count):
        for cell in sums:
            cell.value = factor.multiply_add(factor, cell.value)
    for index, cell in enumerate(sums):
        (data + index * LANES).write(cell.value * 0.0)


def multiply(args: Probe, item: int, scratch: Floats) -> None:
    _multiply_adds(scratch + 1024, args.count)


def best_time(run: Callable[[], None], budget: float = 0.4) -> float:
    """The best of at least three runs, since other work on the machine only ever adds time."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def machine_limits(threads: int) -> tuple[float, float]:
    """Bytes read from memory, and floating-point operations, in a second."""
    pool, items, count = ThreadPool(threads), 1024, 1 << 16
    data = reserve(4 * items * count, huge_pages=True).view(torch.float32).fill_(1)
    reading, multiplying = (
        encode_operation(address_of(each), items, Probe(data, count)) for each in (read_memory, multiply)
    )
    operations = 2 * LANES * PROCESSOR.tile_vectors * items * count
    return data.nbytes / best_time(lambda: pool.run(reading)), operations / best_time(lambda: pool.run(multiplying))


class Model:
    """A Llama with random weights, as calls to the kernels."""

    def __init__(self, shape: Shape, weights: str, threads: int, lora_rank: int, rounds: bool = False) -> None:
        target = Target(torch.device("cpu"), torch.bfloat16, threads, bfloat16_products=rounds)
        self.shape, self.kernels = shape, CpuKernels(target)
        self.widths = [heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        sizes = [(sum(self.widths), shape.hidden), (shape.hidden, self.widths[0])]
        sizes += [(2 * shape.mlp, shape.hidden), (shape.hidden, shape.mlp)]
        layer = [random_weight(*size, weights) for size in sizes]
        self.layers = [[self.kernels.pack(weight) for weight in layer] for _ in range(shape.layers)]
        self.head = self.kernels.pack(random_weight(shape.vocabulary, shape.hidden, weights))
        self.adapters = [[random_adapters(*size, lora_rank) for size in sizes] for _ in self.layers if lora_rank]
        self.caches = [self.kernels.new_cache(POOL_BLOCKS, shape.kv_heads, shape.head_size) for _ in self.layers]
        for cache in self.caches:
            cache.data.fill_(0x2C)  # 0.065 in float16

    def cost(self, step: Step) -> tuple[int, int]:
        """The bytes that a step must read, and its floating-point operations."""
        packed, rows = [weight for layer in self.layers for weight in layer], step.sequences * step.rows
        size = sum(weight.values.nbytes for weight in [*packed, self.head])
        size += step.sequences * (step.cached + step.rows) * 4 * self.widths[1] * self.shape.layers
        products = rows * sum(weight.outputs * weight.inputs for weight in packed)
        products += step.sequences * self.head.outputs * self.head.inputs
        products += rows * (2 * step.cached + step.rows + 1) * self.widths[0] * self.shape.layers
        return size, 2 * products

    def calls(self, step: Step) -> list[tuple[str, tuple[object, ...]]]:
        """A step as (operation, arguments)."""
        shape, rows, count = self.shape, step.sequences * step.rows, step.sequences
        blocks = -(-(step.cached + step.rows) // BLOCK_SIZE)
        table, owners = ints(count * blocks).view(count, blocks), ints(rows) // step.rows
        at, starts, zeros = step.cached + ints(rows) % step.rows, ints(count + 1) * step.rows, ints(rows) * 0
        view = AttentionMetadata(starts, ints(count), table, zeros, at + 1, step.rows, step.cached + step.rows)
        rotary = Rotary(torch.rand(step.cached + step.rows, shape.head_size), ints(shape.head_size // 2) * 0)
        x, residual, normed = torch.randn(3, rows, shape.hidden)
        qkv, mixed = torch.randn(rows, sum(self.widths)), torch.randn(rows, self.widths[0])
        gate_up, active = torch.randn(rows, 2 * shape.mlp), torch.randn(rows, shape.mlp)
        gate, up = gate_up.chunk(2, 1)
        (q, k, v), logits = qkv.split(self.widths, 1), torch.randn(count, shape.vocabulary)
        norm = ("norm", (normed, x, torch.ones(shape.hidden), None, 1e-5, False, residual))
        indices, positions = owners * blocks * BLOCK_SIZE + at, at.repeat(3, 1)

        def project(layer: int, index: int, out: torch.Tensor, source: torch.Tensor) -> None:
            calls.append(("linear", (out, source, self.layers[layer][index])))
            if self.adapters:
                calls.append(("add_lora", (out, source, self.adapters[layer][index], owners % 4)))

        calls: list[tuple[str, tuple[object, ...]]] = [("embed", (residual, self.head, ints(rows)))]
        for layer, cache in enumerate(self.caches):
            calls.append(norm)
            project(layer, 0, qkv, normed)
            calls.append(("rotate_and_store", (q, k, v, cache, indices, rotary, positions)))
            calls.append(("attention", (mixed, q, cache, view, AttentionOptions(shape.head_size**-0.5))))
            project(layer, 1, x, mixed)
            calls.append(norm)
            project(layer, 2, gate_up, normed)
            calls.append(("activate", (active, gate, "silu", up)))
            project(layer, 3, x, active)
        calls += [norm, ("gather_rows", (x[:count], normed, starts[1:] - 1))]
        return [*calls, ("linear", (logits, x[:count], self.head)), ("sample", (ints(count), logits, sampling(count)))]

    def capture(self, calls: list[tuple[str, tuple[object, ...]]]) -> Callable[[], None]:
        def step() -> None:
            for name, arguments in calls:
                getattr(self.kernels, name)(*arguments)

        return self.kernels.capture(step)

    def seconds(self, calls: list[tuple[str, tuple[object, ...]]], budget: float) -> float:
        return best_time(self.capture(calls), budget)


def ints(count: int) -> torch.Tensor:
    return torch.arange(count, dtype=torch.int32)


def random_weight(outputs: int, inputs: int, form: str) -> Weight:
    values = torch.randn(64, inputs) * inputs**-0.5
    if form in FORMS:
        weight, _ = encoded_weight(form, 64, inputs, torch.Generator())
    elif form in QUANTIZERS:
        weight = QUANTIZERS[form](Weight(values))
    elif form == "float8_e4m3fn":
        weight = Weight(values.to(torch.float8_e4m3fn), None, torch.ones(64, 1), inputs)
    else:
        weight = Weight(values.to(getattr(torch, form)))
    return weight.take_rows(torch.arange(outputs) % 64)


def random_adapters(outputs: int, inputs: int, rank: int) -> LoraWeights:
    a, b = torch.full((4, rank, inputs), 0.01), torch.full((4, rank, outputs), 0.01)
    return LoraWeights(a, b, ints(4) * 0 + rank)


def sampling(count: int) -> SamplingMetadata:
    """Temperature 0.7, top_k 40 and top_p 0.9."""
    ones, zeros, keys = torch.ones(count), ints(count + 1) * 0, ints(2 * count).view(count, 2)
    return SamplingMetadata(
        ones * 0.7, zeros + 40, ones * 0.9, ones * 0, ones, keys, zeros, zeros, ones, ones, zeros - 1, keys
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"{', '.join(STEPS)}, or SEQUENCES,ROWS,CACHED")
    parser.add_argument("--model", choices=MODELS, default="135M")
    floats = ["bfloat16", "float16", "float32", "float8_e4m3fn"]
    parser.add_argument("--weights", choices=[*floats, *QUANTIZERS, *FORMS], default="bfloat16")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--lora-rank", type=int, default=0, help="mix four adapters of this rank on every projection")
    parser.add_argument("--bfloat16-products", action="store_true", help="as with `baton serve --dtype bfloat16`")
    parser.add_argument("--parts", action="store_true", help="also time each operation by itself")
    options = parser.parse_args()
    torch.set_num_threads(1)

    bandwidth, rate = machine_limits(options.threads)
    print(f"{processor_name()}, {options.threads} threads: {bandwidth / 1e9:.1f} GB/s, {rate / 1e9:.0f} GFLOP/s")
    model = Model(MODELS[options.model], options.weights, options.threads, options.lora_rank, options.bfloat16_products)
    for name in options.steps or STEPS:
        step = STEPS.get(name) or Step(*map(int, name.split(",")))
        calls, (size, operations) = model.calls(step), model.cost(step)
        seconds = model.seconds(calls, 0.4)
        print(
            f"{name:14}{seconds * 1e3:8.2f} ms {size / seconds / bandwidth:5.0%} of bandwidth"
            f" {operations / seconds / rate:5.0%} of the FMA rate"
        )
        if options.parts:
            parts = {part: [call for call in calls if call[0] == part] for part, _ in calls}
            print("   ", "  ".join(f"{part} {model.seconds(own, 0.1) * 1e3:.2f}" for part, own in parts.items()))


if __name__ == "__main__":
    main()
