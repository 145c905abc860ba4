"""An engine of a real shape starts on tensors that have no memory, and leaves nothing to compile or capture later."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from triton import knobs

from baton_engine import startup
from baton_engine.running.memory import host_budget
from baton_engine.running.staging import Download
from baton_engine.running.warm_up import WarmUp
from baton_shared.settings.device import DeviceSettings
from bench import gpu_shapes
from bench.gpu_speed import Driver
from tests.support.ahead_of_time import compiling

LAYERS = 4
LAUNCHES_PER_LAYER = 20  # at most, in a captured step


@pytest.fixture
def gpu(monkeypatch):
    """Triton's own cache decides what is a new kernel, but nothing is compiled. Values read back are zeros."""
    with compiling(90, torch.bfloat16) as (kernels, launches):
        gpu = SimpleNamespace(launches=launches, variants=set(), graphs=[], replays=[])

        def capture(step):
            before = len(launches)
            step()
            gpu.graphs.append(len(launches) - before)
            return partial(gpu.replays.append, gpu.graphs[-1])

        def note_variant(key, fn, **_):
            gpu.variants.add((fn.name, key))
            return True

        def left_for_pool(reach_peak):
            reach_peak()
            return host_budget(1 << 36, 1)

        kernels.capture = capture
        monkeypatch.setattr(knobs.runtime, "jit_cache_hook", note_variant)
        monkeypatch.setattr(startup, "create_kernels", lambda *_: kernels)
        monkeypatch.setattr(startup, "device_memory", lambda *_: SimpleNamespace(left_for_pool=left_for_pool))
        monkeypatch.setattr(
            Download, "wait", lambda self: [torch.zeros_like(x, device="cpu").tolist() for x in self._tensors]
        )
        for needs_values in ("check_kernels", "_compare_a_replay"):
            monkeypatch.setattr(WarmUp, needs_values, lambda *_: None)
        yield gpu


@pytest.mark.parametrize(
    "name", ["8b-int4", *(pytest.param(name, marks=pytest.mark.full) for name in ("8b-fp8", "30b-a3b", "qwen3.5-9b"))]
)
def test_serving_compiles_nothing_and_replays_each_step_of_up_to_512_tokens(gpu, name):
    shape, settings = (
        gpu_shapes.SHAPES[name],
        {"max_num_seqs": 16, "max_num_batched_tokens": 8192, "interleaved_prefill_tokens": 8192},
    )
    config, meta = shape.with_layers(LAYERS), torch.device("meta")
    engine = gpu_shapes.start(config, shape.form, meta, DeviceSettings("cpu"), kv_cache_tokens=65536, **settings)
    variants, graphs, driver = set(gpu.variants), len(gpu.graphs), Driver(engine)
    assert engine.info.fallbacks == [] and max(gpu.graphs) <= LAUNCHES_PER_LAYER * LAYERS

    for _ in range(7):
        driver.add(3, 1000)
    driver.step()
    for prompt in (2, 17, 100, 333, 505):
        driver.add(prompt, 1)
        replays, launches = len(gpu.replays), len(gpu.launches)
        assert len(driver.step()) == 8
        assert len(gpu.replays) == replays + 1
        assert len(gpu.launches) - launches <= 5  # which gather the sampled rows, run the head, and sample
    for prompt in (506, 700, 1500, 3000, 20000):
        driver.add(prompt, 2)
        for _ in range(4):
            driver.step()
    assert (gpu.variants - variants, len(gpu.graphs)) == (set(), graphs)
