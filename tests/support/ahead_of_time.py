"""Compiles the Triton kernels for a GPU that is not there, exactly as its first launch of each would."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from baton_engine.kernels.interface import (
    AttentionMetadata,
    AttentionOptions,
    LogprobsTensors,
    LoraWeights,
    Rotary,
    SamplingMetadata,
    Target,
)
from baton_engine.kernels.recurrence import ConvWeights, ScanWeights, StateMetadata
from baton_engine.kernels.routing import RouterOptions, Routing
from baton_engine.kernels.triton import TritonKernels
from baton_engine.kernels.triton.chip import Chip, launch
from baton_engine.kernels.weight import Weight
from tests.support.encoded_weights import encoded_weight

# Bytes that one block may use, from the table of compute capabilities in the CUDA programming guide.
SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
AMD, AMD_SHARED_MEMORY = "gfx942", 64 << 10
FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Shape:
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    soft_cap: float = 0
    mpt: bool = False  # LayerNorm, ALiBi, clipped QKV and a plain GELU
    sinks: bool = False

    @property
    def head_size(self):
        return self.hidden // self.heads


SHAPES = {
    "llama-2-7b": Shape(4096, 11008, 32, 32, 32000),
    "mistral-7b": Shape(4096, 14336, 32, 8, 32000),
    "mpt-30b": Shape(7168, 28672, 64, 64, 50432, mpt=True),
}


@contextmanager
def compiling(capability, dtype, **settings):
    """Yields a back end on tensors that have no memory, and the list of the kernels that its calls compiled."""
    compiled, is_amd = [], capability == AMD

    def only_compile(*arguments, **constants):
        compiled.append(launch(*arguments, warmup=True, overlap=not is_amd and capability >= 90, **constants))

    absent = SimpleNamespace(
        get_current_target=lambda: GPUTarget("hip", AMD, 64) if is_amd else GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
    )
    chip = Chip(100, SHARED_MEMORY.get(capability, AMD_SHARED_MEMORY), not is_amd and capability >= 89, only_compile)
    with patch.object(driver, "_active", absent):
        yield TritonKernels(Target(torch.device("meta"), dtype, **settings), chip), compiled


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def spilled_bytes(kernel):
    """The stack that each thread needs for what its registers cannot hold."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def mixed_step(rows, sequences):
    indices = (empty(sequences + 1), empty(sequences), empty(256, 512), empty(rows), empty(rows))
    return AttentionMetadata(*indices, rows - sequences + 1, 8192)


def attend(kernels, shape, rows, sequences, distance_bias=None):
    width = shape.head_size * shape.kv_heads
    qkv = empty(rows, shape.hidden + 2 * width, dtype=kernels.activation_dtype)
    q, k, v = qkv.split([shape.hidden, width, width], 1)
    cache = kernels.new_cache(1000, shape.kv_heads, shape.head_size)
    rotary = None if shape.mpt else Rotary(floats(8192, shape.head_size), empty(shape.head_size // 2))
    kernels.rotate_and_store(q, k, v, cache, empty(rows), rotary, empty(3, rows))
    slopes, sinks = (floats(shape.heads) if wanted else None for wanted in (shape.mpt, shape.sinks))
    options = AttentionOptions(0.1, slopes, shape.soft_cap, sinks, distance_bias)
    kernels.attention(q.new_empty(q.shape), q, cache, mixed_step(rows, sequences), options)


def attend_to_latents(kernels, heads, latent_size, rows, sequences):
    dtype, head_size = kernels.activation_dtype, 64 + latent_size
    q, k = empty(rows, heads * head_size, dtype=dtype), empty(rows, head_size, dtype=dtype)
    cache, out = kernels.new_cache(1000, 1, head_size, latent_size), empty(rows, heads * latent_size, dtype=dtype)
    kernels.rotate_and_store(q, k, None, cache, empty(rows), Rotary(floats(8192, 64), empty(32)), empty(3, rows))
    kernels.attention(out, q, cache, mixed_step(rows, sequences), AttentionOptions(0.1))


def multiply(kernels, shape, rows, stored=None, group_size=0):
    """The product that ends the MLP, with weights of the activations' type or of an 8-bit one."""
    dtype = kernels.activation_dtype
    scales = floats(shape.hidden, -(-shape.inner // group_size)) if stored else None
    weight = Weight(empty(shape.hidden, shape.inner, dtype=stored or dtype), None, scales, group_size)
    kernels.linear(empty(rows, shape.hidden, dtype=dtype), empty(rows, shape.inner, dtype=dtype), weight)


def multiply_encoded(kernels, form, rows):
    """The weight is made on the host with one row, since packing reads values."""
    one_row, dtype = encoded_weight(form, 1, 4096, torch.Generator())[0], kernels.activation_dtype
    weight = one_row.map(lambda tensor: tensor.to("meta")).take_rows(empty(4096))
    kernels.linear(empty(rows, 4096, dtype=dtype), empty(rows, 4096, dtype=dtype), weight)


def run_experts(kernels, rows):
    """At the shape of Qwen3-30B-A3B's down projection."""
    dtype, routing = kernels.activation_dtype, Routing.empty(rows, 8, 128, kernels.device)
    stack = kernels.group_experts([Weight(empty(2048, 768, dtype=dtype))] * 128, 8)
    kernels.route(routing, floats(rows, 128), RouterOptions())
    kernels.sort_by_expert(routing, 0, None)
    results = empty(8 * rows, 2048, dtype=dtype)
    kernels.grouped_linear(results, empty(rows, 768, dtype=dtype), stack, routing, gather=True)
    kernels.combine(empty(rows, 2048, dtype=dtype), results, routing, add=False)


def run_small_operations(kernels, shape, rows):
    dtype = kernels.activation_dtype
    x, inner = empty(rows, shape.hidden, dtype=dtype), empty(rows, shape.inner, dtype=dtype)
    kernels.embed(x, Weight(empty(shape.vocabulary, shape.hidden, dtype=dtype)), empty(rows))
    kernels.norm(x, x, floats(shape.hidden), None, 1e-5, shape.mpt, x)
    kernels.activate(inner, inner, "gelu" if shape.mpt else "silu", None if shape.mpt else inner)
    kernels.add(x, x, x)
    kernels.soft_cap(floats(rows, shape.vocabulary), 30)
    kernels.rotate(
        x, shape.head_size, Rotary(floats(8192, shape.head_size), empty(shape.head_size // 2)), empty(3, rows)
    )
    kernels.clamp(x, 8)
    kernels.pool(floats(2, shape.hidden), x, empty(2, 3), "mean")
    kernels.scale(x, 2, floats(rows))
    kernels.gather_rows(x, x, empty(rows))
    adapters = empty(8, 128, shape.hidden, dtype=dtype)
    kernels.add_lora(x, x, LoraWeights(adapters, adapters, empty(8)), empty(rows))


def choose_tokens(kernels, shape, rows):
    dtype, logits = kernels.activation_dtype, floats(rows, shape.vocabulary)
    head = Weight(empty(shape.vocabulary, shape.hidden, dtype=dtype))
    kernels.linear(logits, empty(rows, shape.hidden, dtype=dtype), head)
    filters = (floats(rows), empty(rows), floats(rows), floats(rows), floats(rows))
    edits = (empty(rows + 1), empty(9), floats(9), floats(9))
    masks = (empty(rows), empty(rows, shape.vocabulary // 32))
    kernels.sample(empty(rows), logits, SamplingMetadata(*filters, empty(rows, 2), *edits, *masks))
    kernels.gather_logprobs(
        LogprobsTensors(floats(rows), empty(rows), empty(rows, 5), floats(rows, 5)), logits, empty(rows)
    )


def recur(kernels, rows, sequences, heads, key_heads, key_size, value_size, delta=True):
    """The convolution and the scan of a delta net, or of Mamba2."""
    widths, dtype = [key_heads * key_size] * 2 + [heads * value_size], kernels.activation_dtype
    channels = sum(widths)
    x, steps, betas = empty(rows, channels + 2 * heads, dtype=dtype).split([channels, heads, heads], 1)
    qkv, out = empty(rows, channels + widths[2], dtype=dtype).split([channels, widths[2]], 1)
    metadata = StateMetadata(empty(sequences + 1), empty(sequences), empty(rows), rows - sequences + 1)
    kernels.causal_conv(
        qkv, x, ConvWeights(floats(4, channels), floats(channels), True), floats(8, 3 * channels), metadata
    )
    weights, pages = ScanWeights(key_size, *floats(3, heads)), floats(8, key_size * widths[2])
    kernels.recurrent_scan(out, qkv.split(widths, 1), steps, betas if delta else None, weights, pages, metadata)
