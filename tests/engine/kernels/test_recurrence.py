"""A recurrent layer gives a row the same bits however its sequence is cut into steps, and whatever else they hold."""

from functools import partial

import pytest
import torch

from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import Target
from tests.support.kernel_cases import Rig, check
from tests.support.recurrence_cases import (
    LARGE_RECURRENCE_CASES,
    Convolution,
    Scan,
    assert_any_chunking_agrees,
)

LAYERS = {
    "convolution": partial(Convolution, channels=45),
    "gated-convolution": partial(Convolution, channels=20, size=3, gated=True),
    "delta-net": partial(Scan, heads=2, key_heads=1, key_size=20, value_size=40),
    "mamba": partial(Scan, heads=2, key_heads=2, key_size=12, value_size=9, delta=False),
}


def kernels_of(backend, **settings):
    if backend == "triton":
        pytest.importorskip("triton")
    return create_kernels(backend, Target(torch.device("cpu"), torch.float32, threads=2, **settings))


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.full)])
@pytest.mark.parametrize("layer", LAYERS)
def test_any_chunking_gives_the_same_bits(layer, backend):
    assert_any_chunking_agrees(Rig(kernels_of(backend, deterministic=True)), LAYERS[layer], rows=20)


@pytest.mark.full
@pytest.mark.parametrize("name", LARGE_RECURRENCE_CASES)
def test_real_shapes_match_the_reference_on_the_cpu(name):
    check(LARGE_RECURRENCE_CASES[name], kernels_of("cpu"))
