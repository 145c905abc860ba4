"""A GPU's KV pool takes what the weights, the graphs and the largest step leave of the engine's share."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from baton_engine import startup
from baton_engine.models.linear import Linear
from baton_engine.models.towers.tower import Tower
from baton_engine.running.adapters import fit_to_given
from baton_engine.running.device_memory import MARGIN_BYTES, DeviceMemory, pool_budget
from baton_engine.running.memory import TOWER_OUTPUT_BYTES
from baton_engine.running.runner import ModelRunner
from baton_engine.running.warm_up import BLOCKS_PER_GROUP
from baton_shared.errors import StartupError
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.device import DeviceSettings
from tests.support.engines import Engine
from tests.support.groups import random_adapter
from tests.support.media_checkpoints import tiny_media_checkpoint

GB = 1 << 30
BLOCK_BYTES = 2 * 2 * 16 * 32 * 4  # of the tiny model: layers, keys and values, tokens, width, float32


def test_the_pool_gets_the_share_less_the_engines_own_peak():
    assert pool_budget(total=80 * GB, free_at_start=80 * GB, free_at_peak=60 * GB, utilization=0.9) == 52 * GB


def test_two_engines_can_each_take_nearly_half_of_a_gpu():
    assert pool_budget(80 * GB, 80 * GB, 60 * GB, 0.45) == pool_budget(80 * GB, 44 * GB, 24 * GB, 0.45) == 16 * GB


@given(st.lists(st.integers(0, 200 * GB), min_size=3, max_size=3), st.floats(0.01, 1))
def test_the_pool_exceeds_neither_the_share_nor_what_is_free(sizes, utilization):
    at_peak, at_start, total = sorted(sizes)
    if room := pool_budget(total, at_start, at_peak, utilization):
        assert 0 < room <= at_peak - MARGIN_BYTES
        assert room + at_start - at_peak <= utilization * total


@pytest.fixture
def gpu(monkeypatch):
    """Gives an engine on the CPU the memory figures of a 10 GB GPU, on which its largest step takes `step` bytes."""
    gpu = SimpleNamespace(step=0, taken=0, steps=[], synchronize=lambda: None, device_count=lambda: 1)
    gpu.mem_get_info = lambda device: (10 * GB - gpu.taken, 10 * GB)
    gpu.empty_cache = lambda: None
    gpu.memory_reserved = lambda device: gpu.taken
    submit = ModelRunner.submit

    def measured_submit(runner, plan):
        gpu.taken = gpu.step
        gpu.steps.append((len(plan.token_ids), len(plan.slots)))
        return submit(runner, plan)

    monkeypatch.setattr(ModelRunner, "submit", measured_submit)
    monkeypatch.setattr(torch, "get_device_module", lambda device: gpu)
    monkeypatch.setattr(startup, "device_memory", DeviceMemory)
    return gpu


def start(model, devices=None, **settings):
    settings = {"backend": "reference", "kv_cache_tokens": None, "max_num_seqs": 20, "threads": 1} | settings
    return Engine(model, devices or DeviceSettings("cpu"), **settings).info


def test_the_step_that_is_measured_fills_every_row_and_slot(gpu, tiny_model):
    start(tiny_model, max_num_batched_tokens=300)
    assert (300, 20) in gpu.steps


@pytest.mark.parametrize("sequences", [1, 20])
def test_the_pool_is_no_larger_than_full_contexts_in_every_slot(gpu, tiny_model, sequences):
    assert start(tiny_model, max_num_seqs=sequences).num_blocks == sequences * 2048 // 16


def test_an_unset_context_shrinks_and_a_set_one_is_refused_with_what_fits(gpu, tiny_model, caplog):
    gpu.step = 9 * GB - 40 * BLOCK_BYTES
    fits = start(tiny_model).max_model_len
    assert 40 * 16 <= fits < 2048 and f"holds {fits} tokens" in caplog.text
    gpu.taken = 0
    with pytest.raises(StartupError, match=f"Pass --max-model-len {fits} or less"):
        start(tiny_model, max_model_len=2000)


def test_engines_on_one_gpu_divide_the_share(gpu, tiny_model):
    gpu.step = 9 * GB // 2 - 40 * BLOCK_BYTES
    assert 40 <= start(tiny_model, local_engines=2).num_blocks < 128


def test_adapters_that_may_be_loaded_have_their_memory_before_the_pool_is_sized(gpu, tiny_model, monkeypatch):
    reserve = Linear.reserve_adapters

    def measured_reserve(linear, *limits):
        gpu.step += linear.adapter_bytes(*limits)
        reserve(linear, *limits)

    monkeypatch.setattr(Linear, "reserve_adapters", measured_reserve)
    gpu.step = 9 * GB - 100 * BLOCK_BYTES
    plain, gpu.taken = start(tiny_model).num_blocks, 0
    adapters = AdapterSettings(max_loras=2, max_lora_rank=8, allow_runtime_lora=True)
    monkeypatch.setattr(startup, "AdapterSettings", lambda: adapters)
    adapter_bytes = 2 * 2 * 8 * (2 * 128 + 2 * 96 + 3 * 160) * 4  # layers, slots, rank, inputs and outputs, float32
    assert plain - start(tiny_model).num_blocks == pytest.approx(adapter_bytes / BLOCK_BYTES, abs=1)


def test_adapters_are_sized_by_those_given_unless_others_may_come(tiny_model, tmp_path):
    path = random_adapter(tiny_model, tmp_path / "adapter").path
    rank = json.loads(Path(path, "adapter_config.json").read_text())["r"]
    given = AdapterSettings(lora_modules=(f"one={path}", json.dumps({"name": "two", "path": path})))
    assert fit_to_given(given, None) == replace(given, max_loras=2, max_lora_rank=rank)
    changeable, missing = replace(given, allow_runtime_lora=True), replace(given, lora_modules=(f"a={tmp_path}/no",))
    assert fit_to_given(changeable, None) == changeable
    assert fit_to_given(missing, None).max_lora_rank == given.max_lora_rank


def test_adapters_that_do_not_fit_are_named_as_the_cause(gpu, tiny_model, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Linear, "reserve_adapters", refuse)
    monkeypatch.setattr(startup, "AdapterSettings", lambda: AdapterSettings(allow_runtime_lora=True))
    with pytest.raises(StartupError, match=r"more for adapters does not\. Lower --max-loras"):
        start(tiny_model)


def test_room_is_kept_for_a_towers_largest_unit_and_its_outputs(gpu, tmp_path, monkeypatch):
    encode = Tower.encode

    def measured_encode(tower, *unit):
        gpu.taken += GB
        return encode(tower, *unit)

    monkeypatch.setattr(Tower, "encode", measured_encode)
    gpu.step = 8 * GB - TOWER_OUTPUT_BYTES - 100 * BLOCK_BYTES  # its decoder has the tiny model's KV
    assert start(tiny_media_checkpoint(tmp_path, "qwen2_vl")).num_blocks == 100 + BLOCKS_PER_GROUP


def test_a_pool_that_is_asked_for_must_fit_in_what_is_free(gpu, tiny_model):
    gpu.step = 10 * GB - MARGIN_BYTES - 40 * BLOCK_BYTES
    assert start(tiny_model, kv_cache_tokens=640).num_blocks == 40
    with pytest.raises(StartupError, match=r"At most \d+ tokens fit"):
        start(tiny_model, kv_cache_tokens=4096)


@pytest.mark.parametrize(
    "refusal", [torch.OutOfMemoryError("CUDA out of memory"), MemoryError(), RuntimeError("MPS backend out of memory")]
)
def test_weights_that_do_not_fit_stop_start_up_in_plain_words(tiny_model, monkeypatch, refusal):
    def load_model(*_):
        raise refusal

    monkeypatch.setattr(startup, "load_model", load_model)
    with pytest.raises(StartupError, match="do not fit in the memory"):
        start(tiny_model)
