"""A decoder that Baton has no family for is served rightly through transformers, or refused with the cause."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from baton_engine.inspection import EngineConfig, inspect
from baton_engine.kernels import create_kernels
from baton_engine.loading import LoadOptions, load_model
from baton_engine.models.fallback import trace
from baton_engine.models.fallback.model import FallbackModel
from baton_shared.errors import StartupError
from baton_shared.model.folder import open_model
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.settings.parallel import ParallelSettings
from tests.support.adapters import peft_adapter
from tests.support.any_model import any_checkpoint, save_tiny_config
from tests.support.checkpoints import SMOL
from tests.support.engines import Engine, ask
from tests.support.faulty_stack import FaultyStack
from tests.support.models import Driver, Sequence, distance, load, logits_of, random_ids, transformers_model
from tests.support.rewrites import copy_of, edit_json, edit_tensors, make_fp8, save_tensors, tensors_of
from tests.support.streams import Streams, chat

IDS = random_ids(40)
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


@pytest.fixture(scope="module")
def phimoe(tmp_path_factory):
    """It has experts, whose tensors transformers renames and stacks, and a window."""
    return any_checkpoint(tmp_path_factory.mktemp("phimoe"), "phimoe", sliding_window=20, num_hidden_layers=2)


@pytest.fixture(scope="module")
def expected(phimoe):
    return logits_of(transformers_model(phimoe), IDS)


def findings(path, config=None, **settings):
    found = {}
    inspect(open_model(ModelSettings(str(path), **settings)), config or EngineConfig(), found.__setitem__)
    return found


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_it_is_chosen_with_a_notice_and_gives_the_logits_of_transformers(phimoe, expected, backend, caplog):
    load(phimoe, backend).assert_matches(IDS, expected, lengths=(1, 17))
    assert "phimoe is served by the transformers fallback" in caplog.text


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("cohere2", {}),  # layers with and without a window, a tied head, and scaled logits
        ("vaultgemma", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
        ("deepseek_v3", {}),  # keys and values of different sizes
        ("gpt2", {}),  # transposed weights and learned positions
    ],
)
def test_the_trace_finds_what_a_model_asks_of_attention_and_of_its_head(kind, keys, tmp_path):
    driver = load(any_checkpoint(tmp_path, kind, **keys), model_impl="transformers")
    assert isinstance(driver.model, FallbackModel)
    driver.assert_close(driver.logits(IDS, chunk=13), logits_of(transformers_model(tmp_path), IDS))


@pytest.mark.full
def test_over_a_hundred_model_types_match_transformers_and_none_is_served_wrongly():
    result = subprocess.run([sys.executable, "-m", "bench.model_types"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert len([line for line in result.stdout.splitlines() if line.split()[1] in ("native", "fallback")]) >= 100


@pytest.mark.full
def test_a_published_checkpoint_gives_the_logits_of_transformers():
    driver, ids = load(SMOL, "cpu", LoadOptions(torch.bfloat16), model_impl="transformers"), list(range(1000, 1060))
    driver.assert_close(driver.logits(ids, chunk=13), logits_of(transformers_model(SMOL), ids))


def test_activations_may_have_16_bits_as_on_a_gpu(tmp_path):
    path = any_checkpoint(tmp_path, "dots1", num_hidden_layers=2, num_experts_per_tok=8, n_group=1)
    kernels = create_kernels("reference")
    kernels.activation_dtype = kernels.kv_dtype = torch.bfloat16
    model = load_model(open_model(ModelSettings(str(path))), kernels, LoadOptions(torch.bfloat16))
    assert distance(Driver(model, kernels).logits(IDS, chunk=13), logits_of(transformers_model(path), IDS)) < 0.3


def test_an_engine_batches_reuses_prefixes_preempts_and_resumes(phimoe):
    engine = Engine(phimoe, threads=1)
    requests = [ask(random_ids(37, seed=seed), max_tokens=12, temperature=0) for seed in range(3)]
    alone = [engine.run(request)[0].token_ids for request in requests]
    again = engine.run(*requests)
    assert [(answer.token_ids, answer.cached_tokens) for answer in again] == [(ids, 32) for ids in alone]
    assert [answer.token_ids for answer in engine.restart(num_blocks=6).run(*requests)] == alone
    resumed = ask(requests[0].prompt.token_ids, max_tokens=12, temperature=0, output_ids=alone[0][:5])
    assert engine.restart().run(resumed)[0].token_ids == alone[0]


@pytest.mark.full
async def test_the_streams_of_a_server_outlive_its_engine(phimoe):
    requests = [chat(f"Count to {n}.", 60, seed=n, temperature=0) for n in range(4)]
    with FaultyStack(phimoe) as stack:
        undisturbed = await Streams(stack, requests)
        with stack.slowed():
            streams = Streams(stack, requests)
            await streams.flow()
            os.kill(stack.replicas("engine")[0]["pid"], signal.SIGKILL)
        assert await streams == undisturbed
        assert stack.resumes > 0 and all(stream.usage[1] == 60 for stream in undisturbed)


@pytest.mark.full
def test_the_triton_back_end_gives_the_same_tokens_and_passes_its_self_check(phimoe):
    pytest.importorskip("triton")
    request = ask(IDS[:25], max_tokens=3, temperature=0)
    engine = Engine(phimoe, backend="triton", max_num_seqs=2, max_num_batched_tokens=32)
    assert engine.info.fallbacks == []
    assert engine.run(request) == Engine(phimoe, backend="reference").run(request)


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_weights_are_quantized_while_loading(tmp_path, quantization):
    path = any_checkpoint(tmp_path, "olmoe", num_hidden_layers=1, num_experts_per_tok=8)  # no router's choice to flip
    logits = load(path, "cpu", LoadOptions(quantization=quantization)).logits(IDS)
    limit = {"int8": 0.2, "fp8": 0.5}[quantization]
    assert 0.003 < distance(logits, logits_of(transformers_model(path), IDS)) < limit


def test_an_fp8_checkpoint_matches_its_dequantized_weights(phimoe, tmp_path):
    fp8, plain = copy_of(phimoe, tmp_path / "fp8"), copy_of(phimoe, tmp_path / "plain")
    save_tensors(plain, make_fp8(fp8))
    assert any(tensor.dtype == torch.float8_e4m3fn for name, tensor in tensors_of(fp8).items() if ".experts." in name)
    driver = load(fp8)
    driver.assert_close(driver.logits(IDS), logits_of(transformers_model(plain), IDS))


def test_an_adapter_changes_only_its_own_rows_as_in_peft(phimoe, expected, tmp_path):
    adapted = logits_of(peft_adapter(phimoe, tmp_path, target_modules=["q_proj", "v_proj", "o_proj"]), IDS)
    driver = load(phimoe)
    driver.model.load_adapter(1, driver.model.read_adapter(str(tmp_path)))
    with_adapter, without = driver.together([Sequence(IDS, 1), Sequence(IDS)], [13, 16])
    driver.assert_close(with_adapter, adapted)
    driver.assert_close(without, expected)
    assert distance(adapted, expected) > 0.1


def test_a_linear_layer_of_the_models_own_class_takes_an_adapter_too(tmp_path):
    base = any_checkpoint(tmp_path / "base", "falcon", num_hidden_layers=1)
    adapted = logits_of(peft_adapter(base, tmp_path / "adapter"), IDS)
    driver = load(base)
    driver.model.load_adapter(0, driver.model.read_adapter(str(tmp_path / "adapter")))
    driver.assert_close(driver.logits(IDS, adapter_index=0), adapted)


def test_what_training_left_in_the_config_changes_nothing(phimoe, expected, tmp_path):
    left = {"output_router_logits": True, "output_attentions": True, "return_dict": False, "input_jitter_noise": 0.5}
    edit_json(copy_of(phimoe, tmp_path / "copy") / "config.json", attention_dropout=0.5, **left)
    driver = load(tmp_path / "copy")
    driver.assert_close(driver.logits(IDS), expected)


def test_a_head_that_differs_from_the_embedding_it_is_tied_to_is_used(tmp_path):
    edit_tensors(any_checkpoint(tmp_path, "cohere", num_hidden_layers=1), {"lm_head.weight": torch.zeros(320, 64)})
    assert not load(tmp_path).logits(IDS).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "lacks model.norm.weight"),
        ({"model.layers.1.block_sparse_moe.experts.7.w2.weight": None}, r"experts.down_proj is \[7, 64, 48\]"),
        ({"model.layers.1.block_sparse_moe.experts.7.w1.weight": None}, "gate_up_proj do not fit together"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "no place for model.layers.0.self_attn.q_proj.bias"),
    ],
)
def test_every_tensor_is_accounted_for(phimoe, tmp_path, changes, message):
    edit_tensors(copy_of(phimoe, tmp_path / "copy"), changes)
    with pytest.raises(StartupError, match=message):
        findings(tmp_path / "copy")


def refusal_of(path, kind, **keys):
    save_tiny_config(path, kind, **keys)
    (path / "model.safetensors").touch()
    with pytest.raises(StartupError, match=f"'{kind}', which the transformers fallback cannot serve") as refusal:
        findings(path, model_impl="transformers")
    return str(refusal.value)


@pytest.mark.parametrize(
    ("kind", "keys", "cause"),
    [
        ("lfm2", {}, "recurrent state"),
        ("deepseek_v32", {}, "indexer"),
        ("llama4_text", {}, "within chunks"),
        ("dory", {}, "logits do not come from one linear layer"),
        ("granite_swa", {}, "takes s_aux"),
        ("xglm", {}, "applies the mask in code of its own"),
        ("data2vec-text", {}, "differs from the one under the model's own attention"),
        ("ernie", {"is_decoder": False}, "neither causal nor a sliding window"),
    ],
)
def test_what_it_cannot_serve_rightly_is_refused_with_the_cause(tmp_path, kind, keys, cause):
    assert cause in refusal_of(tmp_path, kind, **keys)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("lfm2", "conv.out_proj differs"), ("llama4_text", "neither causal nor"), ("deepseek_v32", "mask")],
)
def test_the_trace_refuses_such_layers_under_names_that_it_does_not_know(tmp_path, monkeypatch, kind, cause):
    monkeypatch.setattr(trace, "UNSERVED_LAYERS", {})
    monkeypatch.setattr(trace, "UNSERVED_KEYS", {})
    assert cause in refusal_of(tmp_path, kind)


def test_the_context_ends_before_positions_would_depend_on_the_rest_of_the_batch(tmp_path, monkeypatch):
    assert findings(any_checkpoint(tmp_path, "arcee", rope_parameters=LONGROPE))["Context"] == "64 tokens"
    monkeypatch.setattr(trace, "_max_positions", lambda config: 256)
    with pytest.raises(StartupError, match=r"o_proj differs"):
        findings(tmp_path)


@pytest.mark.parametrize("kind", ["phimoe", "its_own"])
def test_code_that_a_checkpoint_brings_or_names_is_never_run(phimoe, tmp_path, kind):
    path = copy_of(phimoe, tmp_path / "copy")
    (path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(path / "config.json", model_type=kind, auto_map=auto_map, attn_implementation="someone/kernel")
    if kind == "phimoe":
        load(path)
    else:
        with pytest.raises(StartupError, match=r"'its_own', which is neither.*never runs the code"):
            load(path)
    assert not (tmp_path / "ran").exists()


def test_inspection_says_whose_code_runs_the_model_and_refuses_what_the_fallback_lacks(phimoe, tmp_path):
    assert findings(phimoe)["Decoder"].startswith("fallback")
    assert findings(any_checkpoint(tmp_path, "llama"))["Decoder"] == "native"
    with pytest.raises(StartupError, match="'phimoe', and Baton implements only"):
        findings(phimoe, model_impl="vllm")
    with pytest.raises(StartupError, match="runs on one device"):
        findings(phimoe, EngineConfig(parallel=ParallelSettings(tensor_parallel_size=2)))
    with pytest.raises(StartupError, match="Leave out --deterministic"):
        findings(phimoe, EngineConfig(devices=DeviceSettings(deterministic=True)))
