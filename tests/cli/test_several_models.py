"""How several models and their own flags are given, and how memory is shared among them."""

import json
import shutil
import subprocess

import pytest

from baton_cli.flags import parse
from baton_cli.memory_plan import ModelNeeds, spare_bytes
from baton_cli.server_settings import ServerSettings
from baton_shared.errors import StartupError
from baton_shared.model.cache import cached_models
from baton_shared.settings.api import ApiSettings
from baton_shared.settings.catalog import LoadingSettings, model_environments, names_in
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.model import ModelSettings
from tests.support.hub import COMMIT, Hub
from tests.support.stack import BATON


@pytest.fixture
def models(tmp_path):
    def models(*arguments, config=None, **variables):
        if config:
            (tmp_path / "baton.yaml").write_text(config)
            arguments += ("--config", str(tmp_path / "baton.yaml"))
        return model_environments(variables | parse(["serve", *arguments], variables).variables)

    return models


def test_a_flag_is_for_every_model_unless_it_says_which_model_is_meant(models):
    first, second = map(ServerSettings.read, models("a", "b", "--max-model-len", "1k", "--revision", "v2"))
    assert (first[ModelSettings], second[ModelSettings]) == (ModelSettings("a", "v2"), ModelSettings("b"))
    assert first[EngineSettings] == second[EngineSettings] == EngineSettings(max_model_len=1000)


def test_each_entry_in_a_config_file_has_its_own_name_and_flags_as_they_were_typed(models):
    config = """
        keep_alive: 10m
        models:
          - owner/plain
          - {model: owner/chat, name: 3.10, revision: 0123456, quantize: int4, keep-alive: -1}
          - model: owner/chat
            served_model_name: [large, big]
            override_generation_config: {temperature: 0.5}
    """
    environments = models(config=config)
    assert list(map(names_in, environments)) == [("owner/plain",), ("3.10",), ("large", "big")]
    plain, small, large = map(ServerSettings.read, environments)
    assert small[ModelSettings].revision == "0123456" and small[EngineSettings].quantization == "int4"
    assert [each[LoadingSettings].keep_alive for each in (plain, small, large)] == ["10m", "-1", "10m"]
    assert large[ApiSettings].override_generation_config == {"temperature": 0.5}
    assert large[EngineSettings] == EngineSettings()


def test_a_variable_lists_names_or_json(models):
    assert list(map(names_in, models(BATON_MODEL="a", BATON_MODELS="a, b"))) == [("a",), ("b",)]
    listed = json.dumps([{"model": "b", "name": "two", "max-model-len": 64}])
    (entry,) = models(BATON_MODELS=listed)
    assert names_in(entry) == ("two",) and ServerSettings.read(entry)[EngineSettings].max_model_len == 64


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("models: [a, b, b]", "Two models are named b"),
        ("models: [a, {model: b, lora-modules: a=./x}]", "An adapter of b is named a"),
        ("models: [{model: a, lora-modules: x=./x}, {model: b, lora-modules: x=./y}]", "An adapter of b is named x"),
        ("models: [{name: a}]", "needs a `model`"),
        ("models: [{model: a, port: 1}]", "a cannot have a `port` of its own"),
        ("models: [{model: a, max_modle_len: 1}]", "Did you mean --max-model-len"),
        ("models: {a: {dtype: half}}", "line 1: models must be a list"),
        ("models: [a]\nrevision: v2", "--revision belongs to one model"),
    ],
)
def test_a_wrong_list_says_what_is_wrong(models, config, words):
    with pytest.raises(StartupError, match=words):
        models(config=config)


def test_what_a_device_has_left_is_shared_by_the_models_that_can_be_loaded_together():
    needs = [ModelNeeds(device="cuda:0", device_bytes=80, num_bytes=size) for size in (40, 20, 5)]
    needs.append(ModelNeeds(device="cpu", device_bytes=30, num_bytes=10))
    assert [spare_bytes(each, needs, None) for each in needs] == [5, 5, 5, 10]
    assert [spare_bytes(each, needs, 1) for each in needs] == [40, 40, 40, 10]
    assert spare_bytes(needs[0], [*needs, needs[0]], None) == 0


def test_each_gguf_file_in_the_cache_is_listed_by_a_name_that_chooses_it(tmp_path):
    snapshot = tmp_path / "models--owner--files/snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    for name in ("m-q4_k_m", "m.Q8_0-00001-of-00002", "m.Q8_0-00002-of-00002", "mmproj-f16", "plain"):
        (snapshot / f"{name}.gguf").write_bytes(b"GGUF")
    listed = {model.name: model.num_bytes for model in cached_models(str(tmp_path))}
    assert listed == {"owner/files:Q4_K_M": 4, "owner/files:Q8_0": 8, "owner/files/plain.gguf": 4}


@pytest.mark.full
def test_list_shows_what_pull_has_fetched_and_why_a_model_does_not_load(tiny_model, tmp_path):
    strange = shutil.copytree(tiny_model, tmp_path / "strange")
    (strange / "config.json").write_text('{"model_type": "strange"}')
    with Hub(tmp_path / "home") as hub:

        def baton(*arguments):
            return subprocess.check_output([*BATON, *arguments], env=hub.environment, text=True)

        assert "holds no model" in baton("list")
        hub.folders = {"owner/tiny": tiny_model, "owner/strange": strange}
        for name in hub.folders:
            baton("pull", name)
        hub.requests.clear()
        _, refused, loads = baton("list").splitlines()
        assert loads.startswith("owner/tiny") and "yes: Llama" in loads and not hub.requests
        assert refused.startswith("owner/strange") and "no: " in refused and "strange" in refused.partition("no: ")[2]
