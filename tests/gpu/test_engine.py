"""An engine on the device, with its graphs and two steps in flight, keeps the promises that it keeps on a CPU."""

from functools import partial

import numpy as np
import pytest
import torch

from baton_shared.messages.pooling import EncodedInput
from baton_shared.settings.device import DeviceSettings
from tests.support.encoder_checkpoints import tiny_encoder
from tests.support.engines import Engine, ask
from tests.support.families import write_checkpoint
from tests.support.models import random_ids

pytestmark = pytest.mark.full

SAMPLINGS = [{"temperature": 0}, {"seed": 7, "top_p": 0.9, "top_k": 50}, {"seed": 8, "repetition_penalty": 1.3}]
SMALL = {"backend": "triton", "max_num_seqs": 8, "max_num_batched_tokens": 512}


@pytest.fixture(autouse=True)
def invariant_interpreter(monkeypatch):
    """The interpreter multiplies tiles with BLAS, whose rounding depends on a row's place. A tensor core's does not."""
    monkeypatch.setattr(np, "matmul", partial(np.einsum, "ik,kj->ij"))


@pytest.fixture(scope="module")
def requests(device):
    length, tokens = (300, 40) if device == "cuda" else (20, 3)
    return [ask(random_ids(length + at, seed=at), tokens, logprobs=2, **how) for at, how in enumerate(SAMPLINGS)]


def test_overlapped_replayed_steps_give_the_references_tokens(device, tiny_model, requests):
    engine = Engine(tiny_model, DeviceSettings(device), kv_cache_tokens=None, **SMALL)
    answers = engine.restart(in_flight=2, async_scheduling=True).run(*requests)
    assert engine.info.fallbacks == [] and engine.core.executor.buckets
    expected = Engine(tiny_model, backend="reference").run(*requests)
    assert [answer.token_ids for answer in answers] == [each.token_ids for each in expected]


@pytest.mark.parametrize(
    ("family", "kv_cache_dtype", "quantization"),
    [
        ("llama", "auto", None),
        pytest.param("llama", "fp8", "fp8", marks=pytest.mark.gpu),
        pytest.param("qwen3_moe", "auto", "int4", marks=pytest.mark.gpu),
        pytest.param("qwen3_next", "auto", None, marks=pytest.mark.gpu),
    ],
)
def test_deterministic_gives_the_same_bits_alone_batched_and_chunked(
    device, tmp_path, requests, family, kv_cache_dtype, quantization
):
    model = write_checkpoint(tmp_path, family, {"hidden_size": 512, "intermediate_size": 1024})
    devices = DeviceSettings(device, deterministic=True, kv_cache_dtype=kv_cache_dtype)
    engine = Engine(model, devices, dtype="bfloat16", quantization=quantization, **SMALL)
    alone = [engine.restart().run(request)[0] for request in requests]
    assert engine.info.fallbacks == []
    assert engine.restart(in_flight=2, async_scheduling=True).run(*requests) == alone
    assert engine.restart(max_step_tokens=37).run(*requests) == alone


@pytest.mark.gpu
def test_a_step_waits_for_the_device_only_to_read_its_tokens(device, tiny_model, requests):
    engine = Engine(tiny_model, DeviceSettings(device), **SMALL).restart(in_flight=2, async_scheduling=True)
    torch.cuda.set_sync_debug_mode("error")  # It allows waiting for an event, which is how tokens are read.
    try:
        assert all(answer.finish_reason == "length" for answer in engine.run(*requests))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("model_type", "head", "dtype"),
    [
        ("mpnet", "", "float32"),
        pytest.param("modernbert", "", "bfloat16", marks=pytest.mark.gpu),
        pytest.param("bert", "ForSequenceClassification", "float16", marks=pytest.mark.gpu),
    ],
)
def test_an_encoder_gives_the_references_numbers_with_the_same_bits_in_any_batch(
    device, tmp_path, model_type, head, dtype
):
    tiny_encoder(tmp_path, model_type, head)
    inputs = [EncodedInput(random_ids(length), length // 2) for length in (3, 9, 150)]
    engine = Engine(tmp_path, DeviceSettings(device, deterministic=True), dtype=dtype, **SMALL)
    alone, expected = (
        torch.cat([engine.embed([each]) for each in inputs]),
        Engine(tmp_path, backend="reference").embed(inputs),
    )
    assert engine.info.fallbacks == []
    assert (alone - expected).norm() < (1e-4 if dtype == "float32" else 0.05) * expected.norm()
    assert torch.equal(engine.restart(in_flight=2, async_scheduling=True).embed(inputs), alone)
