"""`baton check` says what a model is and whether it will load, without its weights."""

import subprocess

import pytest
import torch

from baton_cli import check
from baton_engine import inspection, startup
from baton_engine.loading.architecture import read_architecture
from baton_engine.models.sharding import Shard
from baton_shared.errors import StartupError
from baton_shared.model.folder import open_model
from baton_shared.prefix import BLOCK_SIZE
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.model import ModelSettings
from tests.support.engines import Engine, ask
from tests.support.family_checkpoints import family_checkpoint
from tests.support.hub import Hub
from tests.support.media_checkpoints import tiny_media_checkpoint
from tests.support.models import load
from tests.support.rewrites import copy_of, edit_json, edit_tensors, make_fp8, make_native, shard
from tests.support.stack import BATON


@pytest.fixture
def path(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_MODEL", str(tmp_path / "model"))
    monkeypatch.setenv("BATON_DEVICE", "cpu")
    return copy_of(tiny_model, tmp_path / "model")


def findings(output):
    return dict(line.split(maxsplit=1) for line in output.splitlines())


def test_a_group_is_told_one_ranks_share_or_the_sizes_that_would_do(path, capsys, monkeypatch):
    def kv_megabytes():
        check.run()
        return float(findings(capsys.readouterr().out)["Memory"].split()[5])

    edit_json(path / "config.json", max_position_embeddings=200_000)
    whole = kv_megabytes()
    monkeypatch.setenv("BATON_TENSOR_PARALLEL_SIZE", "2")
    monkeypatch.setenv("BATON_PIPELINE_PARALLEL_SIZE", "2")
    assert kv_megabytes() == pytest.approx(whole / 4, abs=0.1)
    monkeypatch.setenv("BATON_TENSOR_PARALLEL_SIZE", "3")
    with pytest.raises(StartupError, match="These sizes do: 1, 2, 4"):
        check.run()


def test_the_format_of_tool_calls_is_named(path, capsys, monkeypatch):
    monkeypatch.setenv("BATON_TOOL_CALL_PARSER", "qwen3_coder")
    check.run()
    assert findings(capsys.readouterr().out)["Tools"].endswith("--tool-call-parser qwen3_xml")


def test_native_fp8_base_model_is_described(path, capsys):
    make_fp8(path)
    make_native(path, quantization={"qformat_weight": "fp8_e4m3"})
    edit_json(path / "tokenizer_config.json", chat_template=None)
    check.run()
    found = findings(capsys.readouterr().out)
    assert found["Family"].startswith("Mistral, 0.1 million parameters in 2 layers")
    assert found["Weights"] == "consolidated.safetensors (Mistral-native layout)"
    assert found["Quantization"] == "FP8 in 14 matrices (Mistral-native)"
    assert found["Tokenizer"] == "tokenizer.json, 320 tokens; answers end at [2]"
    assert "--chat-template" in found["Template"]
    assert found["Memory"] == "0.2 MB of weights, and 1.0 MB of KV for each full context"
    assert found["Verdict"] == "it will load here"


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_pool_is_the_one_that_the_engine_makes(path, capsys, monkeypatch, backend, dtype):
    monkeypatch.setenv("BATON_BACKEND", backend)
    monkeypatch.setenv("BATON_DTYPE", dtype)
    monkeypatch.setenv("BATON_LOCAL_ENGINES", "2")
    monkeypatch.setattr(inspection, "RUNTIME_BYTES", 0)
    monkeypatch.setattr(inspection, "weight_bytes", lambda *_: 0)
    for module in (inspection, startup):
        monkeypatch.setattr(module, "free_memory", lambda: 10_000_000)
    check.run()
    engine = Engine(path, backend=backend, dtype=dtype, local_engines=2, kv_cache_tokens=None)
    assert findings(capsys.readouterr().out)["Free"].endswith(f" {engine.info.num_blocks * BLOCK_SIZE:,} tokens")


def test_a_hybrids_state_pages_are_those_that_the_engine_makes(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("BATON_MODEL", str(family_checkpoint(tmp_path, "qwen3_next", head_dim=32)))
    monkeypatch.setenv("BATON_DEVICE", "cpu")
    monkeypatch.setattr(inspection, "RUNTIME_BYTES", 0)
    monkeypatch.setattr(inspection, "weight_bytes", lambda *_: 0)
    for module in (inspection, startup):
        monkeypatch.setattr(module, "free_memory", lambda: 4_000_000)
    check.run()
    found, engine = findings(capsys.readouterr().out), Engine(tmp_path, kv_cache_tokens=None)
    steps, submit = [], engine.core.executor.submit
    monkeypatch.setattr(engine.core.executor, "submit", lambda plan: steps.append(len(plan.slots)) or submit(plan))
    engine.run(*(ask([5 + number], max_tokens=4) for number in range(40)))
    assert " of KV and 2 state pages of " in found["Memory"]
    assert found["Free"].endswith(
        f" {engine.info.num_blocks * BLOCK_SIZE:,} tokens, beside {engine.config.num_state_pages} state pages,"
        f" which let {max(steps)} requests run at once"
    )


def test_a_gpu_keeps_the_room_for_adapters_that_the_engine_would(path):
    spec, settings = read_architecture(open_model(ModelSettings(str(path)))).spec, AdapterSettings()
    assert inspection.adapter_bytes(spec, torch.float32, Shard(), settings) == load(path).model.adapter_bytes


@pytest.mark.parametrize(
    "settings", [{"KV_CACHE_DTYPE": "bfloat16"}, {"BACKEND": "reference", "DETERMINISTIC": "1"}], ids=str
)
def test_flags_that_the_back_end_would_refuse_are_refused(path, monkeypatch, settings):
    for name, value in settings.items():
        monkeypatch.setenv(f"BATON_{name}", value)
    with pytest.raises(StartupError, match="cpu back end"):
        check.run()


def test_model_that_does_not_fit_in_memory_is_refused(path, monkeypatch):
    monkeypatch.setenv("BATON_KV_CACHE_TOKENS", str(10**12))
    with pytest.raises(StartupError, match=r"--kv-cache-tokens \d+ needs .* At most \d+ tokens fit"):
        check.run()
    monkeypatch.setattr(inspection, "RUNTIME_BYTES", 10**15)
    with pytest.raises(StartupError, match=r"is free\. Try --quantization int8"):
        check.run()


def test_a_missing_processor_file_is_named(tmp_path, monkeypatch):
    """Preprocess starts through the same `inspect`, so `baton serve` says the same."""
    path = tiny_media_checkpoint(tmp_path, "idefics3")
    for file in path.glob("*processor_config.json"):
        file.unlink()
    monkeypatch.setenv("BATON_MODEL", str(path))
    with pytest.raises(StartupError, match=r"has no preprocessor_config\.json, and the defaults do not fit"):
        check.run()


@pytest.mark.parametrize("command", ["check", "serve"])
def test_fault_in_a_hub_model_is_found_before_its_weights_are_downloaded(path, tmp_path, command):
    edit_tensors(path, {"model.norm.weight": None})
    shard(path)
    with Hub(tmp_path / "home") as hub:
        hub.folders["owner/tiny"] = path
        result = subprocess.run([*BATON, command, "owner/tiny"], env=hub.environment, capture_output=True, text=True)
    assert result.returncode == 78
    assert "baton: owner/tiny cannot be loaded: the checkpoint lacks model.norm.weight." in result.stderr
    assert all(file.endswith(".json") for file in hub.downloads)


@pytest.mark.parametrize("variable", ["BATON_SPECULATIVE_NGRAM", "BATON_NUM_SPECULATIVE_TOKENS"])
def test_a_servers_speculation_applies_only_to_its_models_that_generate(path, monkeypatch, variable):
    def max_drafts(**settings):
        found = inspection.inspect(open_model(ModelSettings(str(path), **settings)), inspection.EngineConfig())
        return found.scheduler_config(torch.device("cpu"), torch.float32).max_drafts

    monkeypatch.setenv(variable, "3")
    assert (max_drafts(), max_drafts(convert="embed")) == (3, 0)
    with pytest.raises(StartupError, match="generates no text, so leave out --speculative-model"):
        max_drafts(convert="embed", speculative_model=str(path))
