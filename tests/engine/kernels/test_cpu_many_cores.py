"""A decode step of an 8B model has work for 64 threads, and sharing it out changes no bit."""

import pytest
import torch

from baton_engine.kernels import create_kernels
from baton_engine.kernels.cpu import CpuKernels
from baton_engine.kernels.cpu.operations.attention import CHUNK_KEYS
from baton_engine.kernels.interface import AttentionOptions, Target
from bench.kernels import MODELS, Model, Step
from tests.support.kernel_cases import Pool, Rig

THREADS = 64
# Each of these handles a row in microseconds, about as long as it takes to hand work to other threads.
BY_ROW = {"embed", "embed_integers", "norm", "round_to_int8", "rotate_and_store", "copy", "sample"}


@pytest.mark.parametrize("weights", ["bfloat16", "q4_k"])
def test_each_kernel_that_reads_weights_or_keys_has_an_item_for_every_thread(weights, monkeypatch):
    items = {}

    def record(kernels, kernel, count, arguments, stored=""):
        items.setdefault(kernel.__name__, []).append(count)

    monkeypatch.setattr(CpuKernels, "_run", record)
    model = Model(MODELS["8B"]._replace(layers=1, vocabulary=4096), weights, THREADS, lora_rank=0)
    items.clear()
    for name, arguments in model.calls(Step(sequences=1, rows=1, cached=8 * CHUNK_KEYS)):
        getattr(model.kernels, name)(*arguments)
    fewest = {name: min(counts) for name, counts in items.items() if name not in BY_ROW}
    assert {"attention", "merge_splits", "activate"} < fewest.keys()
    assert min(fewest.values()) >= THREADS, fewest


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "latent_size", "window", "sinks"),
    [(8, 2, 128, 0, 0, False), (3, 3, 40, 0, 700, True), (4, 1, 88, 80, 0, False)],
)
def test_attention_that_is_split_by_its_keys_has_the_same_bits(heads, kv_heads, head_size, latent_size, window, sinks):
    def run(threads, backend="cpu"):
        rig = Rig(create_kernels(backend, Target(torch.device("cpu"), torch.float32, threads, torch.float16)))
        lengths = [1300, 515]
        pool = Pool(rig, lengths, kv_heads, head_size, latent_size)
        for sequence, length in enumerate(lengths):
            k, v = rig.random(2, length, kv_heads * head_size)
            indices = rig.ints(pool.indices(sequence, range(length)))
            rig.kernels.rotate_and_store(None, k, None if latent_size else v, pool.cache, indices)
        view = pool.view({0: [(0, 1300)], 1: [(0, end) for end in range(510, 516)] + [(0, 0)]}, window)
        q, out = rig.random(8, heads * head_size), torch.empty(8, heads * (latent_size or head_size))
        rig.kernels.attention(
            out, q, pool.cache, view, AttentionOptions(0.2, sinks=rig.random(heads) if sinks else None)
        )
        return out

    whole = run(1)
    torch.testing.assert_close(whole, run(1, "reference"), atol=1e-5, rtol=1e-4)
    assert torch.equal(run(4), whole)
    assert torch.equal(run(THREADS), whole)
