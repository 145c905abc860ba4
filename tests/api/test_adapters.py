"""LoRA adapters through the real stack, and the folder that API replicas share."""

import asyncio
import os
import shutil
import subprocess
from errno import ENOSPC

import pytest
from safetensors.torch import load_file, save_file

from baton_api.adapter_copies import AdapterCopies
from baton_api.generation.deployment import Deployment
from baton_shared.errors import StartupError
from baton_shared.messages.engine import CheckAdapter, Generate
from baton_shared.model.adapter import open_adapter
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.api import ApiSettings
from tests.api.stand_ins import stand_in_api, until
from tests.support.adapters import peft_adapter
from tests.support.ports import free_port
from tests.support.stack import BATON, PATIENCE, Stack, clean_environment

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    """Holds the adapters a, which has a chat template, and b, and `misnamed`, whose keys match nothing."""
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate("ab"):
        peft_adapter(tiny_model, folder / name, seed=seed)
    (folder / "a" / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    weights = shutil.copytree(folder / "a", folder / "misnamed") / "adapter_model.safetensors"
    save_file({f"extra.{key}": tensor.clone() for key, tensor in load_file(weights).items()}, weights)
    return folder


@pytest.fixture(scope="module")
def stack(tiny_model, folder):
    modules = [f"a={folder / 'a'}", f'{{"name": "b", "path": "{folder / "b"}"}}']
    with Stack(tiny_model, "--allow-runtime-lora", "--lora-modules", *modules) as stack:
        yield stack


def logprobs(stack, model, salt=""):
    body = {"model": model, "prompt": list(range(100, 300)), "temperature": 0, "logprobs": 3, "cache_salt": salt}
    status, answer = stack.request("/v1/completions", body | {"max_tokens": 4})
    assert (status, answer["model"]) == (200, model)
    return answer["choices"][0]["logprobs"]


async def test_no_adapter_reads_the_cache_of_another(stack):
    models = [stack.model, "a", "b", "a"]
    cold = [logprobs(stack, model, salt=f"cold {index}") for index, model in enumerate(models)]
    assert cold[0] != cold[1] != cold[2] != cold[0]
    assert [logprobs(stack, model) for model in models] == cold
    assert await asyncio.gather(*(asyncio.to_thread(logprobs, stack, model, "at once") for model in models)) == cold


def test_an_adapter_is_prompted_with_its_own_chat_template_if_it_has_one(stack):
    def prompt_ids(model):
        body = {"model": model, "messages": [{"role": "user", "content": "hi"}], "return_token_ids": True}
        return stack.request("/v1/chat/completions", body | {"max_tokens": 1})[1]["prompt_token_ids"]

    assert prompt_ids("a") == stack.request("/tokenize", {"prompt": "Q: hi"})[1]["tokens"]
    assert prompt_ids("b") == prompt_ids(stack.model) != prompt_ids("a")


def test_an_adapter_is_loaded_replaced_and_unloaded_while_running(stack, folder):
    def load(path, **fields):
        return stack.request(LOAD, {"lora_name": "new", "lora_path": str(folder / path)} | fields)

    assert load("a") == (200, "Success: LoRA adapter 'new' added successfully.")
    cards = stack.request("/v1/models")[1]["data"]
    assert {card["id"]: card["parent"] for card in cards} == {stack.model: None} | dict.fromkeys(
        ["a", "b", "new"], stack.model
    )
    assert logprobs(stack, "new") == logprobs(stack, "a")
    assert load("b")[0] == 400
    assert load("b", load_inplace=True)[0] == 200
    assert logprobs(stack, "new") == logprobs(stack, "b")
    assert [stack.request(UNLOAD, {"lora_name": name})[0] for name in ("new", "new", "a")] == [200, 404, 400]
    assert stack.request("/v1/completions", {"model": "new", "prompt": "x"})[0] == 404


def test_a_name_keeps_its_weights_when_its_folder_is_overwritten_or_deleted(stack, folder, tmp_path):
    """The engine reads an adapter's weights only at its first request, as it does after an eviction or a restart."""
    for name, source in (("overwritten", "a"), ("deleted", "b")):
        path = shutil.copytree(folder / source, tmp_path / name)
        config = path / "adapter_config.json"
        config.write_text(config.read_text().replace("{", '{"note": "gives it a digest of its own", ', 1))
        assert stack.request(LOAD, {"lora_name": name, "lora_path": str(path)})[0] == 200
    shutil.copytree(folder / "b", tmp_path / "overwritten", dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "deleted")
    assert [logprobs(stack, name) for name in ("overwritten", "deleted")] == [logprobs(stack, name) for name in "ab"]
    assert [stack.request(UNLOAD, {"lora_name": name})[0] for name in ("overwritten", "deleted")] == [200, 200]


def test_a_copy_is_removed_only_once_it_has_had_no_name_for_a_while(folder, tmp_path):
    copies = AdapterCopies(str(tmp_path))
    copies.make_folder()
    named, released = (copies.locate(open_adapter(str(folder / name))) for name in "ab")
    for adapter in (named, released):
        copies.keep(adapter)
        os.utime(adapter.kept_copy, (0, 0))
    copies.release(released)
    copies.remove_unused({named.digest})
    assert [open_adapter(each.kept_copy).digest for each in (named, released)] == [named.digest, released.digest]
    copies.remove_unused(set())
    assert [copy.name for copy in (tmp_path / "copies").iterdir()] == [released.digest]


@pytest.mark.parametrize(("path", "words"), [("misnamed", "extra."), ("absent", "absent"), ("a\0", "")])
def test_an_adapter_that_does_not_fit_is_refused_with_the_reason(stack, folder, path, words):
    status, body = stack.request(LOAD, {"lora_name": "bad", "lora_path": str(folder / path)})
    assert status == 400 and words in body["error"]["message"]
    assert stack.request("/v1/models/bad")[0] == 404


def test_an_adapter_given_at_start_that_does_not_fit_ends_start_up(tiny_model, folder):
    command = [*BATON, "serve", tiny_model, "--port", str(free_port()), "--lora-modules", f"x={folder / 'misnamed'}"]
    ended = subprocess.run(command, env=clean_environment(), capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode and "--lora-modules x:" in ended.stderr and "extra." in ended.stderr
    assert "Traceback" not in ended.stderr and "curl" not in ended.stdout


@pytest.mark.parametrize("modules", [("no-path",), ("x=/no/such/folder",), ("stand-in=.",)])
async def test_a_bad_lora_modules_flag_is_one_sentence(modules):
    with pytest.raises(StartupError, match="--lora-modules"):
        async with stand_in_api(adapters=AdapterSettings(lora_modules=modules)):
            pass


async def test_an_adapter_loaded_at_one_api_replica_is_known_to_the_others(folder, tmp_path):
    name, registry = "../odd name", str(tmp_path / "registry")
    async with (
        stand_in_api(adapters=AdapterSettings(allow_runtime_lora=True, lora_registry=registry)) as first,
        stand_in_api(adapters=AdapterSettings(lora_registry=registry)) as second,
    ):
        fields = {"lora_name": name, "lora_path": str(folder / "a")}
        assert (await second.post(LOAD, **fields)).status == 403
        assert (await first.post(LOAD, **fields)).status == 200
        assert [card.id async for card in second.client.models.list()] == ["stand-in", name]
        await second.text(model=name)
        assert second.engine.messages(Generate)[0].adapter == first.engine.messages(CheckAdapter)[0].adapter
        assert (await first.post(UNLOAD, lora_name=name)).status == 200
        assert (await second.complete(model=name))[0] == 404


async def test_of_two_replicas_that_load_one_name_at_once_one_is_refused(folder, tmp_path):
    settings = AdapterSettings(allow_runtime_lora=True, lora_registry=str(tmp_path))
    async with stand_in_api(adapters=settings) as first, stand_in_api(adapters=settings) as second:
        apis = {"a": first, "b": second}
        for api in apis.values():
            api.engine.working.clear()
        loads = asyncio.gather(*(api.post(LOAD, lora_name="x", lora_path=str(folder / it)) for it, api in apis.items()))
        await until(lambda: first.engine.held and second.engine.held)
        for api in apis.values():
            api.engine.working.set()
        by_status = {response.status: path for response, path in zip(await loads, apis, strict=True)}
        assert by_status.keys() == {200, 400}
        assert (await first.client.models.retrieve("x")).root == str(folder / by_status[200])


@pytest.mark.parametrize("shared", [False, True])
async def test_adapters_are_listed_in_the_order_of_loading(folder, tmp_path, shared):
    registry, path = str(tmp_path) if shared else None, str(folder / "a")
    settings = AdapterSettings(lora_modules=(f"z={path}",), allow_runtime_lora=True, lora_registry=registry)
    async with stand_in_api(adapters=settings) as api:
        for name in "cab":
            await api.post(LOAD, lora_name=name, lora_path=path)
        assert [card.id async for card in api.client.models.list()] == ["stand-in", *"zcab"]


async def test_a_registry_recovers_from_a_full_disk_a_damaged_entry_and_a_lost_folder(
    folder, tmp_path, monkeypatch, caplog
):
    def fail(descriptor):
        raise OSError(ENOSPC, "No space left on device")

    registry = tmp_path / "registry"
    async with stand_in_api(adapters=AdapterSettings(allow_runtime_lora=True, lora_registry=str(registry))) as api:

        async def load():
            return (await api.post(LOAD, lora_name="x", lora_path=str(folder / "a"))).status

        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", fail)
            assert await load() == 500 and not any(registry.glob("*.*"))
        shutil.rmtree(registry)
        assert await load() == 200
        [entry] = registry.glob("*.json")
        entry.write_bytes(b"")
        assert [(await api.complete(model="x"))[0] for _ in range(2)] == [404, 404]
        assert caplog.text.count(f"{entry} is damaged") == 1
        assert await load() == 200 and await api.text(model="x")


@pytest.mark.parametrize("shared", [False, True])
async def test_at_the_limit_an_adapter_can_be_replaced_but_not_added(folder, tmp_path, monkeypatch, shared):
    monkeypatch.setattr("baton_api.adapters.MAX_LOADED", 1)
    settings = AdapterSettings(allow_runtime_lora=True, lora_registry=str(tmp_path) if shared else None)
    async with stand_in_api(adapters=settings) as api:
        fields = {"lora_path": str(folder / "a"), "load_inplace": True}
        statuses = [(await api.post(LOAD, lora_name=name, **fields)).status for name in ("one", "two", "one")]
    assert statuses == [200, 400, 200]


async def test_among_several_models_an_adapter_is_unloaded_by_its_name_alone(folder):
    settings = AdapterSettings(allow_runtime_lora=True)
    async with stand_in_api(adapters=settings) as api:
        api.server.deployments.append(
            Deployment(api.model, api.fleet, ApiSettings(served_model_name=("two",)), settings)
        )
        assert (await api.post(LOAD, model="two", lora_name="x", lora_path=str(folder / "a"))).status == 200
        assert (await api.post(UNLOAD, model="stand-in", lora_name="x")).status == 404
        assert [(await api.post(UNLOAD, lora_name="x")).status for _ in range(2)] == [200, 404]


async def test_an_adapter_whose_check_kills_engines_is_given_up(folder):
    async with stand_in_api(adapters=AdapterSettings(allow_runtime_lora=True)) as api:
        api.engine.dies_on = lambda message: isinstance(message, CheckAdapter)
        assert (await api.post(LOAD, lora_name="x", lora_path=str(folder / "a"))).status == 500
        assert await api.text() and api.engine.deaths == 2
