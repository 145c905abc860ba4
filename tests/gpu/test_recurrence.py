"""The recurrent layers' kernels at real shapes on the device, and a hybrid model's engine around them."""

from functools import partial

import pytest
import torch

from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import Target
from baton_shared.settings.device import DeviceSettings
from tests.support.engines import Engine, ask
from tests.support.family_checkpoints import family_checkpoint
from tests.support.kernel_cases import Rig, check
from tests.support.models import random_ids
from tests.support.recurrence_cases import (
    LARGE_RECURRENCE_CASES,
    QWEN3_5_9B,
    Convolution,
    Scan,
    assert_any_chunking_agrees,
)

pytestmark = [pytest.mark.full, pytest.mark.gpu]

SMALL = {"backend": "triton", "max_num_seqs": 8, "max_num_batched_tokens": 512}


def kernels_on(device, deterministic):
    return create_kernels("triton", Target(torch.device(device), torch.bfloat16, deterministic=deterministic))


@pytest.mark.parametrize("deterministic", [False, True], ids=["chunked", "stepwise"])
@pytest.mark.parametrize("name", LARGE_RECURRENCE_CASES)
def test_real_shapes_match_the_reference(device, name, deterministic):
    check(LARGE_RECURRENCE_CASES[name], kernels_on(device, deterministic))


@pytest.mark.parametrize("layer", [partial(Convolution, channels=8192), partial(Scan, **QWEN3_5_9B)])
def test_deterministic_gives_the_same_bits_in_any_chunking(device, layer):
    assert_any_chunking_agrees(Rig(kernels_on(device, deterministic=True)), layer, rows=100)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_an_engine_keeps_its_kernels_and_graphs_and_with_deterministic_its_bits(device, tmp_path, family):
    model, settings = family_checkpoint(tmp_path, family), SMALL | {"dtype": "bfloat16"}
    assert Engine(model, DeviceSettings(device), **settings).info.fallbacks == []
    engine = Engine(model, DeviceSettings(device, deterministic=True), **settings)
    requests = [ask(random_ids(100 + at, seed=at), 40, seed=at, logprobs=2) for at in range(3)]
    alone = [engine.restart().run(request)[0] for request in requests]
    assert engine.restart(in_flight=2, async_scheduling=True, max_step_tokens=37).run(*requests) == alone
    assert engine.run(*requests) == alone and engine.info.fallbacks == []
