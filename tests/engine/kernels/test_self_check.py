"""What fails on the device is replaced before the engine is ready, loudly, and the answers stay right."""

import pytest
import torch
from msgspec.structs import replace

from baton_engine import startup
from baton_engine.cache_groups import MAX_CROSS_KEYS
from baton_engine.kernels.interface import Target
from baton_engine.kernels.reference import ReferenceKernels
from baton_engine.kernels.self_check import SelfCheck
from baton_engine.kernels.weight import Weight
from baton_engine.kernels.wrapper import WRITES
from baton_engine.loading.formats.fp8 import quantize_fp8
from baton_shared.errors import StartupError
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.device import DeviceSettings
from tests.support.checkpoints import tiny_checkpoint
from tests.support.encoded_weights import encoded_weight
from tests.support.engines import Engine, ask
from tests.support.family_checkpoints import family_checkpoint
from tests.support.groups import random_adapter
from tests.support.media_checkpoints import tiny_media_checkpoint

pytest.importorskip("triton")

REQUESTS = [ask(range(5, 25), logprobs=2, temperature=0), ask([9], seed=3, top_p=0.9), ask([7, 8], seed=4)]
GEMMA_OPERATIONS = ("add", "soft_cap", "rotate")
EXPERT_OPERATIONS = ("route", "sort_by_expert", "grouped_linear", "combine")
STATE_OPERATIONS = ("causal_conv", "recurrent_scan")
OTHER_OPERATIONS = (*GEMMA_OPERATIONS, *EXPERT_OPERATIONS, *STATE_OPERATIONS, "pool")


class Accelerated(ReferenceKernels):
    """Stands in for the triton back end, whose interpreter is slow. A test spoils one of its methods."""

    def buckets(self, max_rows):
        return sorted({1, min(4, max_rows)})

    def token_buckets(self, max_rows):
        return [min(32, max_rows)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It uses every operation but OTHER_OPERATIONS."""
    options = {"logit_scale": 0.7, "attn_config": {"alibi": True, "clip_qkv": 1}}
    return tiny_checkpoint(tmp_path_factory.mktemp("checked"), "mpt", **options)


@pytest.fixture(scope="module")
def right_tokens(model):
    return tokens_of(Engine(model, backend="reference", threads=1))


@pytest.fixture
def start(model, monkeypatch):
    def start(devices=None, settings=None, model=model, adapters=False, **methods):
        monkeypatch.setattr(startup, "AdapterSettings", lambda: AdapterSettings(allow_runtime_lora=adapters))
        spoiled = type("Spoiled", (Accelerated,), methods)
        monkeypatch.setattr(startup, "create_kernels", lambda backend, target: spoiled(target))
        return Engine(model, devices, backend="triton", threads=1, **settings or {})

    return start


def tokens_of(engine):
    return [answer.token_ids for answer in engine.run(*REQUESTS)]


def names_of(engine):
    return [entry.partition(":")[0] for entry in engine.info.fallbacks]


def one_value_off(name):
    def operation(self, **named):
        getattr(ReferenceKernels, name)(self, **named)
        if name == "rotate_and_store":
            target = named["cache"].values
        elif "routing" in WRITES[name]:
            target = named["routing"].weights if name == "route" else named["routing"].places
        else:
            target = named["out"].logprobs if name == "gather_logprobs" else named[WRITES[name][0]]
        target[(0,) * target.dim()] += 1

    return operation


def test_right_kernels_are_kept_and_every_bucket_is_captured_before_ready(start, right_tokens):
    captures = []
    engine = start(capture=lambda self, step: captures.append(step) or step)
    assert (engine.info.fallbacks, len(captures)) == ([], 3)
    assert tokens_of(engine) == right_tokens and len(captures) == 3


def test_steps_with_adapters_have_their_graphs_before_ready_too(start, model, tmp_path):
    captures, adapter = [], random_adapter(model, tmp_path / "adapter")
    requests = [REQUESTS[0], replace(REQUESTS[1], adapter=adapter)]
    expected = Engine(model, backend="reference", threads=1).run(*requests)
    engine = start(adapters=True, capture=lambda self, step: captures.append(step) or step)
    assert (engine.info.fallbacks, len(captures)) == ([], 6)
    assert [answer.token_ids for answer in engine.run(*requests)] == [answer.token_ids for answer in expected]
    assert len(captures) == 6


@pytest.mark.parametrize("name", [name for name in WRITES if name not in OTHER_OPERATIONS])
def test_a_wrong_kernel_is_replaced(start, right_tokens, name, caplog):
    engine = start(adapters=name == "add_lora", **{name: one_value_off(name)})
    keeps_graphs = name not in ("attention", "rotate_and_store", "add_lora")
    assert names_of(engine) == ([name] if keeps_graphs else [name, "graphs"])
    assert f"SELF-CHECK FAILED for {name}" in caplog.text
    assert bool(engine.core.executor.buckets) == keeps_graphs
    assert tokens_of(engine) == right_tokens


def test_the_wrong_kernels_of_a_model_that_shares_keys_and_caps_logits_are_replaced(start, tmp_path):
    gemma = family_checkpoint(tmp_path, "gemma4")
    right_tokens = tokens_of(Engine(gemma, backend="reference", threads=1))
    engine = start(model=gemma, **{name: one_value_off(name) for name in GEMMA_OPERATIONS})
    assert sorted(names_of(engine)) == sorted(GEMMA_OPERATIONS)
    assert tokens_of(engine) == right_tokens


def test_the_wrong_kernels_of_a_mixture_of_experts_are_replaced(start, tmp_path):
    mixture = family_checkpoint(tmp_path, "qwen2_moe")
    right_tokens = tokens_of(Engine(mixture, backend="reference", threads=1))
    engine = start(model=mixture, **{name: one_value_off(name) for name in EXPERT_OPERATIONS})
    assert names_of(engine) == [*EXPERT_OPERATIONS, "graphs"]
    assert tokens_of(engine) == right_tokens


@pytest.mark.parametrize("wrong", [STATE_OPERATIONS, ()], ids=["wrong kernels", "captures that run the step"])
def test_neither_the_check_nor_a_capture_advances_a_recurrent_state_twice(start, tmp_path, wrong):
    hybrid = family_checkpoint(tmp_path, "qwen3_5_text")
    right_tokens = tokens_of(Engine(hybrid, backend="reference", threads=1))
    spoiled = {name: one_value_off(name) for name in wrong}
    engine = start(model=hybrid, capture=lambda self, step: step() or step, **spoiled)
    assert names_of(engine) == ([*wrong, "graphs"] if wrong else [])
    engine.core.executor.forget_captures()
    assert tokens_of(engine) == right_tokens


def test_only_a_product_with_fp8_weights_may_be_a_tenth_off():
    class Inexact(ReferenceKernels):
        def linear(self, out, x, weight):
            super().linear(out, x, weight)
            out *= 1.1

    nvfp4, real = encoded_weight("nvfp4", 8, 64, torch.Generator().manual_seed(0))
    for weight, replaced in [(quantize_fp8(Weight(real)), set()), (nvfp4, {"linear"})]:
        check = SelfCheck(Inexact(Target(torch.device("cpu"), torch.float32)))
        with check.watching():
            check.kernels.linear(torch.empty(2, 8), torch.ones(2, 64), weight)
        assert check.replaced == replaced


def test_a_kernel_that_does_not_compile_is_replaced_and_the_cause_is_listed(start, right_tokens):
    def norm(self, **_):
        raise RuntimeError("at 3:4") from FileNotFoundError("no C compiler")

    engine = start(norm=norm)
    assert engine.info.fallbacks == ["norm: FileNotFoundError: no C compiler"]
    assert tokens_of(engine) == right_tokens


def test_a_kernel_that_crashes_the_device_stops_start_up_with_the_way_round(start, monkeypatch):
    def crash(*_, **__):
        monkeypatch.setattr(torch, "ones", crash)
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(StartupError, match=r"attention crashed the device.*illegal memory.*--backend reference"):
        start(attention=crash)


def refuse_to_capture(self, step):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("capture", [refuse_to_capture, lambda self, step: lambda: None], ids=["fails", "stale"])
def test_a_bad_graph_leaves_the_engine_eager(start, right_tokens, capture):
    engine = start(capture=capture)
    assert names_of(engine) == ["graphs"]
    assert tokens_of(engine) == right_tokens


@pytest.fixture(scope="module", params=["mllama", "whisper"])
def cross_model(request, tmp_path_factory):
    return tiny_media_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("settings", [{}, {"kv_cache_tokens": 16}, {"max_num_seqs": 1}], ids=str)
def test_steps_with_media_have_their_graphs_before_ready_too(start, cross_model, settings):
    captures = []
    engine = start(settings=settings, model=cross_model, capture=lambda self, step: captures.append(step) or step)
    assert (engine.info.fallbacks, len(captures)) == ([], 2 * (len(engine.core.executor.buckets) + 1))


@pytest.mark.parametrize(
    ("name", "is_cross"),
    [
        ("attention", lambda named: named["metadata"].max_keys == MAX_CROSS_KEYS),
        ("rotate_and_store", lambda named: named["q"] is None),
    ],
)
def test_a_kernel_that_is_wrong_only_in_cross_attention_is_replaced(start, cross_model, name, is_cross):
    def operation(self, **named):
        if is_cross(named):
            raise RuntimeError("out of shared memory")
        getattr(ReferenceKernels, name)(self, **named)

    assert names_of(start(model=cross_model, **{name: operation})) == [name, "graphs"]


def test_enforce_eager_captures_nothing(start, right_tokens):
    engine = start(DeviceSettings("cpu", enforce_eager=True), capture=refuse_to_capture)
    assert engine.info.fallbacks == [] and tokens_of(engine) == right_tokens


@pytest.mark.parametrize(
    "settings",
    [{"max_num_seqs": 1}, {"max_num_batched_tokens": 1}, {"max_model_len": 2}, {"kv_cache_tokens": 16}],
    ids=str,
)
def test_the_check_fits_the_smallest_limits(start, settings):
    assert start(settings=settings).info.fallbacks == []
