"""Measure the engine on a random model of Llama-3.1-8B's shape, and its attention against torch's own.

python -m bench.gpu_check

BATON_DETERMINISTIC, BATON_ENFORCE_EAGER and BATON_KV_CACHE_DTYPE apply. With no GPU it runs a tiny model under
Triton's interpreter, which shows only that this program works. It fails if the self-check replaced anything.
"""

import json
import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from baton_engine import startup
from baton_engine.cache_groups import blocks_for
from baton_engine.core import EngineCore
from baton_engine.device import choose_device
from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import AttentionMetadata, AttentionOptions, Kernels, Target
from baton_engine.kernels.weight import Weight
from baton_engine.loading.adapters import AdapterReader
from baton_engine.loading.architecture import read_architecture
from baton_engine.models.decoder import Decoder
from baton_engine.models.spec import WeightSpec
from baton_engine.scheduling.sequence import Sequence
from baton_shared.errors import RequestError
from baton_shared.messages.engine import EngineInfo, Generate, Sampling
from baton_shared.messages.prompt import Prompt
from baton_shared.model.folder import ModelFolder, open_model
from baton_shared.prefix import BLOCK_SIZE
from baton_shared.settings.declare import read
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.model import ModelSettings
from tests.support.checkpoints import tiny_checkpoint

LAYER_BYTES, OTHER_BYTES = 480e6, 5e9  # what the full size needs of a GPU, with its pool and its largest step


@dataclass(frozen=True)
class Size:
    hidden: int = 4096
    mlp: int = 14336
    heads: int = 32
    kv_heads: int = 8
    layers: int = 32
    vocabulary: int = 128256
    batch: int = 64
    short: int = 128  # tokens in a prompt before decoding
    long: int = 4096  # and in one that is only read
    repeats: int = 64


TINY = Size(hidden=32, mlp=48, heads=2, kv_heads=1, layers=1, vocabulary=320, batch=3, short=8, long=32, repeats=2)


class RandomWeights:
    """Makes each weight on the device, so that the check needs neither a download nor 16 GB of disk."""

    def __init__(self, kernels: Kernels) -> None:
        self._like = torch.empty(0, dtype=kernels.activation_dtype, device=kernels.device)

    def matrix(self, weight_spec: WeightSpec) -> Weight:
        std = 1 if weight_spec.role == "embed" else 0.5 * weight_spec.shape[1] ** -0.5
        return Weight(self._like.new_empty(weight_spec.shape).normal_(std=std))

    def vector(self, weight_spec: WeightSpec) -> tuple[Tensor, None]:
        return torch.ones(weight_spec.shape), None


def start(size: Size, devices: DeviceSettings, path: Path) -> tuple[EngineCore, EngineInfo, int]:
    """A real engine, and the number of weights that a step reads."""
    config = json.loads((tiny_checkpoint(path) / "config.json").read_text())
    config |= {"hidden_size": size.hidden, "intermediate_size": size.mlp, "vocab_size": size.vocabulary}
    config |= {"num_attention_heads": size.heads, "num_key_value_heads": size.kv_heads}
    config |= {"num_hidden_layers": size.layers, "max_position_embeddings": 2 * size.long}
    (path / "config.json").write_text(json.dumps(config))
    folder = open_model(ModelSettings(str(path)))
    architecture = read_architecture(folder)
    spec = architecture.spec

    def load_model(folder: ModelFolder, kernels: Kernels, *_: object) -> Decoder:
        adapters = AdapterReader(spec.weight_specs(), architecture.family.layouts, 1, 1)
        return Decoder(spec, kernels, RandomWeights(kernels), adapters, spec.max_positions)

    settings = EngineSettings(backend="triton", dtype="bfloat16", max_num_seqs=size.batch, enable_prefix_caching=False)
    with (
        patch.object(startup, "load_model", load_model),
        patch("baton_engine.inspection.read_tensor_headers", return_value=None),
    ):
        core, info = startup.start_engine(folder, settings, devices=devices)
    return core, info, sum(prod(each.shape) for each in spec.weight_specs() if each.role != "embed")


def generate(core: EngineCore, info: EngineInfo, sequences: int, prompt: int, tokens: int) -> float:
    """The seconds that it takes, scheduler and sampling included."""
    random = Random(0)
    for number in range(sequences):
        ids, sampling = random.choices(range(info.vocab_size), k=prompt), Sampling(seed=number, max_tokens=tokens)
        core.scheduler.add(Sequence(Generate(number, Prompt(ids), sampling), info.max_model_len))
    began = time.perf_counter()
    while core.has_work:
        for _, outcome in core.step():
            if isinstance(outcome, RequestError):
                raise outcome
    return time.perf_counter() - began


def measure_engine(size: Size, devices: DeviceSettings, bandwidth: float) -> list[str]:
    """Returns the fallbacks."""
    with TemporaryDirectory() as path:
        core, info, weights = start(size, devices, Path(path))
    for sequences in (1, size.batch):
        # The difference of two runs leaves out the prompts.
        _, shorter, longer = (generate(core, info, sequences, size.short, 1 + n * size.repeats) for n in (0, 1, 2))
        step = (longer - shorter) / size.repeats
        share = f", {2 * weights / step / bandwidth:.0%} of bandwidth (aim: 75%)" if sequences == 1 else ""
        print(f"decode, batch {sequences}: {step * 1e3:.2f} ms a step, {sequences / step:.0f} tokens/s{share}")
    seconds = min(generate(core, info, 1, size.long, 1) for _ in range(2))
    print(f"prefill, {size.long} tokens: {seconds * 1e3:.1f} ms, {size.long / seconds:.0f} tokens/s")
    return info.fallbacks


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


def memory_bandwidth(kernels: Kernels, size: Size) -> float:
    """In bytes a second: the maker's figure where torch knows it, and otherwise that of a large copy."""
    source, target = torch.zeros(2, size.mlp * size.hidden * 8, dtype=torch.uint8, device=kernels.device)
    copied = 2 * len(source) / time_call(kernels, lambda: target.copy_(source), size.repeats)
    gpu = torch.cuda.get_device_properties(kernels.device) if source.is_cuda else None
    rated = 2 * getattr(gpu, "memory_clock_rate", 0) * 1e3 * getattr(gpu, "memory_bus_width", 0) / 8
    print(f"bandwidth: {copied / 1e9:.0f} GB/s in a copy" + f", {rated / 1e9:.0f} GB/s rated" * bool(rated))
    return max(rated, copied)


def measure_attention(kernels: Kernels, size: Size, sequences: int, rows: int, keys: int) -> None:
    """torch gets contiguous keys, and Baton the same ones in shuffled blocks."""
    device, head_size = kernels.device, size.hidden // size.heads
    q, k, v = (
        torch.randn(sequences, length, heads, head_size, dtype=kernels.activation_dtype, device=device)
        for length, heads in ((rows, size.heads), (keys, size.kv_heads), (keys, size.kv_heads))
    )
    table = torch.randperm(sequences * blocks_for(keys), device=device).int().view(sequences, -1)
    cache, at = kernels.new_cache(table.numel(), size.kv_heads, head_size), torch.arange(keys, device=device)
    places = (table[:, at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE).int().flatten()
    kernels.rotate_and_store(None, k.view(len(places), -1), v.view(len(places), -1), cache, places)
    starts, ends = torch.arange(sequences + 1, device=device).int(), (at[-rows:] + 1).int().repeat(sequences)
    view = AttentionMetadata(starts * rows, starts[:-1], table, torch.zeros_like(ends), ends, rows, keys)
    queries = q.view(len(ends), -1)
    out, by_head = torch.empty_like(queries), [x.transpose(1, 2) for x in (q, k, v)]

    def torch_attention() -> Tensor:
        return scaled_dot_product_attention(*by_head, is_causal=rows > 1, enable_gqa=True)

    ours = time_call(
        kernels, lambda: kernels.attention(out, queries, cache, view, AttentionOptions(head_size**-0.5)), size.repeats
    )
    theirs = time_call(kernels, torch_attention, size.repeats)
    torch.testing.assert_close(out.view_as(q), torch_attention().transpose(1, 2), atol=0.03, rtol=0.03)
    print(f"attention, {sequences} x {rows} rows on {keys} keys: {ours * 1e6:.0f} us, torch {theirs * 1e6:.0f} us")


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    devices = read(DeviceSettings)
    device, size = choose_device(devices.device), TINY
    if device.type == "cuda":
        fitting = int((devices.gpu_memory_utilization * torch.cuda.mem_get_info()[0] - OTHER_BYTES) // LAYER_BYTES)
        size = replace(Size(), layers=max(1, min(fitting, Size.layers)))
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {size.layers} of {Size.layers} layers")
    else:
        print("There is no GPU, so this is a tiny model under Triton's interpreter. Its figures mean nothing.")
    kernels = create_kernels("triton", Target(device, torch.bfloat16, deterministic=devices.deterministic))
    bandwidth = memory_bandwidth(kernels, size)
    for shape in ((1, 1, 8 * size.long), (size.batch, 1, size.long // 2), (1, size.long, size.long)):
        measure_attention(kernels, size, *shape)
    torch.cuda.empty_cache()
    if fallbacks := measure_engine(size, devices, bandwidth):
        sys.exit(f"The self-check gave up {'; '.join(fallbacks)}")


if __name__ == "__main__":
    main()
