"""What a GPU asks of a step, shown without one: it never reads the device, and its launches can be replayed."""

import gc
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

pytest.importorskip("triton")

from baton_engine.kernels.interface import Target
from baton_engine.kernels.triton import TritonKernels
from baton_engine.kernels.triton.chip import Chip
from baton_engine.kernels.triton.graphs import DECODE_BUCKETS, GraphRecorder, buckets
from baton_engine.loading import LoadOptions, load_model
from baton_engine.running.grammars import GrammarWorkers
from baton_engine.running.runner import Capacity, ModelRunner
from baton_engine.scheduling.plan import LAST_SAMPLED, NewSequence, PromptScoring, StepPlan
from baton_shared.messages.engine import Sampling
from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings
from tests.support.models import random_ids

SAMPLING = Sampling(seed=1, max_tokens=9, top_p=0.9, logit_bias={5: 1.0}, allowed_token_ids=[5, 6, 7], logprobs=2)
LENGTHS = [70, 2, 1]


def make_runner(path, kernels):
    # With 8-bit weights every product is a Triton launch.
    model = load_model(open_model(ModelSettings(str(path))), kernels, LoadOptions(quantization="int8"))
    model.allocate_cache(16)
    capacity = Capacity(max_rows=80, max_sample_rows=4, num_slots=4, max_model_len=256)
    return ModelRunner(model, kernels, capacity, GrammarWorkers(lambda: None, model.vocab_size))


def prompts(lengths):
    slots, ids = list(range(len(lengths))), [random_ids(length) for length in lengths]
    plan = StepPlan(slots, [0] * len(slots), lengths, [1] * len(slots), [token for own in ids for token in own])
    plan.new_sequences = [NewSequence(slot, own, len(own), SAMPLING, 0) for slot, own in enumerate(ids)]
    plan.new_blocks = [(0, slot, 0, list(range(5 * slot, 5 * slot + 5))) for slot in slots]
    return plan


def decodes(lengths):
    ones = [1] * len(lengths)
    return StepPlan(list(range(len(lengths))), lengths, ones, ones, [LAST_SAMPLED] * len(lengths))


def test_a_step_reads_nothing_back_and_hands_kernels_only_device_memory(tiny_model):
    """A tensor on the meta device has no values, so any look at one raises."""
    seen = []
    chip = Chip(132, 227 << 10, True, lambda kernel, grid, *arguments, **_: seen.extend(arguments))
    runner = make_runner(tiny_model, TritonKernels(Target(torch.device("meta"), torch.bfloat16), chip))
    first = prompts(LENGTHS)
    first.scorings = [PromptScoring(0, 0, first.token_ids[1:70], 2)]
    runner.submit(first)
    runner.submit(decodes(LENGTHS))
    assert {argument.device.type for argument in seen if isinstance(argument, torch.Tensor)} == {"meta"}


@pytest.fixture
def recording():
    """Like a CUDA graph, its capture keeps the launches with their grids and scalars, and replays only those."""
    kernels = TritonKernels(Target(torch.device("cpu"), torch.float32))
    kernels.chip = chip = replace(kernels.chip, processors=8)

    def capture(step):
        launches = []
        kernels.chip = replace(chip, launch=lambda *arguments, **constants: launches.append((arguments, constants)))
        step()
        kernels.chip = chip
        return lambda: [chip.launch(*arguments, **constants) for arguments, constants in launches]

    kernels.capture = capture
    return kernels


def test_launches_recorded_on_short_contexts_serve_long_ones_and_padding_writes_no_keys(tiny_model, recording):
    pools, new_cache = [], recording.new_cache
    recording.new_cache = lambda *shape: pools.append(new_cache(*shape)) or pools[-1]
    runner = make_runner(tiny_model, recording)
    for pool in pools:
        pool.keys.zero_()
    runner.submit(prompts([1, 1, 1]))
    runner.submit(prompts(LENGTHS))
    before, plan = pools[-1].keys.clone(), decodes(LENGTHS)
    plan.token_ids = [5, 6, 7]
    runner.submit(plan)
    replayed, written = runner.logits[:3].clone(), (pools[-1].keys != before).flatten(2).any(2).nonzero()
    runner.buckets = []
    runner.submit(plan)
    torch.testing.assert_close(replayed, runner.logits[:3], atol=1e-4, rtol=1e-4)
    assert written.tolist() == [[4, 6], [5, 2], [10, 1]]


def test_launches_recorded_on_one_prompt_serve_any_mix_of_prompts_and_decodes(tiny_model, recording):
    runner, captures, capture = make_runner(tiny_model, recording), [], recording.capture
    recording.capture = lambda step: captures.append(step) or capture(step)
    runner.submit(prompts([16]))
    runner.submit(prompts(LENGTHS))
    plan = StepPlan([0, 1, 2], LENGTHS, [1, 11, 2], [1, 0, 2], random_ids(14))
    runner.forward(plan)
    replayed, runner.buckets = runner.logits[:3].clone(), []
    runner.forward(plan)
    torch.testing.assert_close(replayed, runner.logits[:3], atol=1e-4, rtol=1e-4)
    assert len(captures) == 1


@pytest.mark.parametrize("max_rows", [1, 3, 100, 256, 8192])
def test_buckets_rise_to_the_largest_decode_step(max_rows):
    sizes = buckets(DECODE_BUCKETS, max_rows)
    assert sizes == sorted(set(sizes)) and (sizes[0], sizes[-1]) == (1, min(max_rows, 512))


@pytest.fixture
def cuda(monkeypatch):
    """Stand-ins that take only the arguments that torch's own do."""
    cuda = SimpleNamespace()
    for name in ("Stream", "CUDAGraph", "graph", "graph_pool_handle", "current_stream", "stream"):
        setattr(cuda, name, create_autospec(getattr(torch.cuda, name)))
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    cuda.stream.side_effect = lambda stream: torch.no_grad()
    return cuda


def test_no_garbage_is_collected_during_a_capture(cuda):
    collecting = []
    GraphRecorder(torch.device("cuda", 0)).capture(lambda: collecting.append(gc.isenabled()))
    assert collecting == [True, False] and gc.isenabled()


def test_a_capture_follows_a_plain_run_and_shares_one_pool_and_stream(cuda):
    recorder, capturing = GraphRecorder(torch.device("cuda", 0)), []
    for _ in range(2):
        replay = recorder.capture(lambda: capturing.append(cuda.graph.return_value.__enter__.call_count))
    assert capturing == [0, 1, 1, 2] and replay == cuda.CUDAGraph.return_value.replay
    assert cuda.graph_pool_handle.call_count == cuda.Stream.call_count == 1
