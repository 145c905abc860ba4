"""One `baton serve` with several models, which it loads on demand."""

import asyncio
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.faulty_stack import FaultyStack
from tests.support.hub import Hub
from tests.support.stack import BATON, PATIENCE, Stack, have_ended, wait_for
from tests.support.streams import Streams, chat

SMALL = ["--max-model-len", 512, "--max-num-seqs", 8]


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tiny_model):
    """The two have the same config and vocabulary, so only their answers tell them apart."""
    return {"one": str(tiny_model), "two": str(tiny_checkpoint(tmp_path_factory.mktemp("two"), seed=1))}


def config_file(folder, folders, *more):
    entries = [{"model": path, "name": name} for name, path in folders.items()]
    (file := folder / "baton.yaml").write_text(json.dumps({"models": [*entries, *more]}))
    return file


@pytest.fixture(scope="module")
def cramped(tmp_path_factory, folders):
    """It has room for one model. `missing` is refused before the start, and `greedy` by its engine."""
    greedy = {"model": folders["one"], "name": "greedy", "kv-cache-tokens": 64}
    file = config_file(tmp_path_factory.mktemp("config"), folders, {"model": "./missing", "name": "missing"}, greedy)
    with FaultyStack([], "--config", file, "--max-loaded-models", 1, *SMALL) as stack:
        yield stack


@pytest.fixture(scope="module")
def roomy(folders):
    with FaultyStack(list(folders.values()), *SMALL, "--log-format", "json") as stack:
        yield stack


def answer(stack, model, tokens=16):
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "seed": 1, "ignore_eos": True}
    status, reply = stack.request("/v1/chat/completions", body | {"max_tokens": tokens})
    assert status == 200, reply
    return reply["model"], reply["choices"][0]["message"]["content"]


def loads(stack):
    return sum(model["loads"] for model in stack.models().values())


def stream(stack, model, tokens):
    stack.model = model
    return Streams(stack, [chat("Hi", tokens, seed=1)])


def pids(stack, model):
    return {
        each["service"]: each["pid"] for each in stack.request("/status")[1]["replicas"] if each.get("model") == model
    }


def test_what_fits_is_loaded_at_the_start_and_answers_as_it_would_alone(roomy, folders, tiny_stack):
    one, two = folders.values()
    assert {name: model["state"] for name, model in roomy.models().items()} == {one: "ready", two: "ready"}
    assert [model.id for model in roomy.client().models.list()] == [one, two]
    assert answer(roomy, one) == answer(roomy, None) == answer(tiny_stack, None)
    assert answer(roomy, two)[0] == two and answer(roomy, two)[1] != answer(roomy, one)[1]
    status, refusal = roomy.request("/v1/completions", {"model": "three", "prompt": "a"})
    assert status == 404 and two in refusal["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 2}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 2}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}),
        ("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 2}}),
    ],
)
def test_model_chooses_in_every_dialect_and_the_metrics_name_it(roomy, folders, path, body):
    def counts():
        text = roomy.request("/metrics")[1]
        return [
            re.search(rf'vllm:prompt_tokens_total{{model_name="{name}"}} (.*)', text)[1] for name in folders.values()
        ]

    before = counts()
    assert roomy.request(path, body | {"model": folders["two"]})[0] == 200
    assert counts()[0] == before[0] and counts()[1] != before[1]


def test_the_logs_and_baton_status_name_each_model(roomy, folders):
    lines = [json.loads(line) for line in roomy.log.splitlines() if line.startswith("{")]
    assert {line["model"] for line in lines if line["service"] == "engine"} == set(folders.values())
    shown = subprocess.check_output(
        [*BATON, "status", "--url", roomy.url], text=True, env=os.environ | {"COLUMNS": "300"}
    )
    assert all(f"{name} ready" in shown and f"engine 0 of {name}" in shown for name in folders.values())


async def test_killing_one_models_engine_does_not_pause_the_others_stream(roomy, folders):
    one, two = folders.values()
    expected, others = [answer(roomy, name, 200)[1] for name in (one, two)], pids(roomy, two)
    with roomy.slowed():
        victims, bystanders = stream(roomy, one, 200), stream(roomy, two, 200)
        await victims.flow()
        await bystanders.flow()
        os.kill(pids(roomy, one)["engine"], signal.SIGKILL)
        await bystanders.flow(10)
        assert roomy.models()[one]["state"] == "loading" and roomy.request("/health")[0] == 200
    assert [(await each)[0].texts[0] for each in (victims, bystanders)] == expected
    assert pids(roomy, two) == others and roomy.resumes == 1


async def test_with_room_for_one_a_stream_finishes_while_six_requests_alternate(cramped, roomy, folders):
    expected = {name: (name, answer(roomy, path)[1]) for name, path in folders.items()}
    whole, before = answer(cramped, "one", 300)[1], loads(cramped)
    with cramped.slowed():
        first, requests = stream(cramped, "one", 300), []
        await first.flow()
        for name in ["two", "one"] * 3:
            requests.append(asyncio.create_task(asyncio.to_thread(answer, cramped, name)))
            await first.flow(5)
        assert (cramped.models()["two"]["state"], cramped.models()["two"]["waiting"]) == ("unloaded", 3)
    assert (await first)[0].texts[0] == whole
    assert await asyncio.gather(*requests) == [expected["two"], expected["one"]] * 3
    assert loads(cramped) - before <= 3 and cramped.resumes == 0
    assert len(cramped.children()) == 4  # the API, and one model's three workers


def test_a_model_that_cannot_load_fails_only_its_own_requests_with_the_reason(cramped):
    for name, reason in (("missing", "./missing is not a folder"), ("greedy", "--max-model-len 64 or less")):
        status, refusal = cramped.request("/v1/completions", {"model": name, "prompt": "a"})
        assert (status, refusal["error"]["code"]) == (500, "model_load_failed")
        assert reason in refusal["error"]["message"] and reason in cramped.models()[name]["problem"]
    assert answer(cramped, "one") and cramped.request("/health")[0] == 200


def holdings(stack):
    """What the supervisor and the API hold, once the last connection has closed."""
    processes = [psutil.Process(stack.process.pid), psutil.Process(stack.replicas("api")[0]["pid"])]
    folders = {Path(child.environ()["BATON_LIFELINE_FOLDER"]) for child in stack.children()}
    # Each load has a folder with a new number.
    files = sorted("folder" if file.is_dir() else file.name for folder in folders for file in folder.rglob("*"))
    return (
        [(each.num_fds(), len(each.children())) for each in processes],
        files,
        [each.memory_info().rss for each in processes],
    )


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_fifty_swaps_leak_no_process_socket_file_or_memory(folders, tmp_path_factory):
    private = tmp_path_factory.mktemp("t")
    flags = ["--config", config_file(private, folders), "--max-loaded-models", 1, *SMALL]
    with Stack([], *flags, env={"TMPDIR": str(private)}) as stack:
        expected = [answer(stack, name) for name in ("two", "one")]
        counts, files, memory = holdings(stack)
        for _ in range(25):
            assert [answer(stack, name) for name in ("two", "one")] == expected
        assert loads(stack) == 53 and files.count("folder") == 2
        wait_for(
            lambda: all(a <= b for a, b in zip(holdings(stack)[0], counts, strict=True)), "the counts to return", 10
        )
        assert holdings(stack)[1] == files
        growth = [after - before for after, before in zip(holdings(stack)[2], memory, strict=True)]
        print(counts, holdings(stack), growth)
        assert max(growth) < 4 << 20 and "WARNING" not in stack.log


@pytest.mark.full
def test_with_no_model_the_cache_is_offered_and_an_idle_model_is_unloaded(tiny_model, tmp_path):
    with Hub(tmp_path / "home") as hub:
        hub.folders["owner/tiny"] = tiny_model
        subprocess.run([*BATON, "pull", "owner/tiny"], env=hub.environment, check=True)
        hub.requests.clear()
        with Stack([], "--keep-alive", "1s", *SMALL, env=hub.environment) as stack:
            (api,) = stack.children()
            assert [(model.id, model.max_model_len) for model in stack.client().models.list()] == [("owner/tiny", 512)]
            first = answer(stack, "owner/tiny")
            wait_for(lambda: stack.children() == [api], "the workers to be unloaded")
            assert not hub.requests and "WARNING" not in stack.log

            api.kill()
            wait_for(lambda: have_ended([api]), "the API to end")
            stack.wait_until_healthy()
            assert answer(stack, "owner/tiny") == first
            processes = stack.children()
            folders = {Path(each.environ()["BATON_LIFELINE_FOLDER"]) for each in processes}
            stack.process.terminate()
            assert stack.process.wait(PATIENCE) == 0 and have_ended(processes)
            assert not any(map(Path.exists, folders)) and "Traceback" not in stack.log
