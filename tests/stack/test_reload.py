"""SIGHUP replaces every process of `baton serve`, and drops nothing."""

import asyncio
import os
import pty
import shutil
import signal
import sys
from contextlib import asynccontextmanager

import openai
import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.faults import sitecustomize as faults
from tests.support.faulty_stack import FaultyStack
from tests.support.stack import BATON, PATIENCE, Stack, have_ended, wait_for
from tests.support.streams import Streams, chat

SWITCHED, FAILED = "The new processes take the requests", "The reload failed"
NO_ROOM = {"FAULT_NO_ROOM_FOR_TWO": "1"}


def reload(stack, outcome=SWITCHED):
    before = stack.log.count(outcome)
    stack.process.send_signal(signal.SIGHUP)
    wait_for(lambda: stack.log.count(outcome) > before or stack.process.poll() is not None, outcome)


def pids(stack, **options):
    return {replica["pid"] for replica in stack.request("/status", **options)[1]["replicas"]}


@asynccontextmanager
async def steady_traffic(stack, models):
    """20 requests a second, on connections that are kept alive. Yields each one's text, or its exception."""
    requests, outcomes = [], []

    async def ask(model):
        return (await client.completions.create(model=model, prompt="a", max_tokens=2, seed=1)).choices[0].text

    async def send():
        while True:
            requests.append(asyncio.create_task(ask(models[len(requests) % len(models)])))
            await asyncio.sleep(0.05)

    async with stack.async_client() as client:
        sending = asyncio.create_task(send())
        try:
            yield outcomes
        finally:
            sending.cancel()
            outcomes += await asyncio.gather(*requests, return_exceptions=True)


async def test_under_load_a_reload_replaces_every_process_and_with_a_broken_config_changes_nothing(
    tiny_model, tmp_path
):
    (config := tmp_path / "config.yaml").write_text("max-model-len: 2000\n")
    long_chat = [chat("hello", 1500, 1)]
    with FaultyStack(tiny_model, "--config", config, "--shutdown-grace", 0) as stack:
        calm, old_pids, old_processes = await Streams(stack, long_chat), pids(stack), stack.children()
        async with steady_traffic(stack, [stack.model]) as outcomes:
            with stack.slowed():
                stream = Streams(stack, long_chat)
                config.write_text("max-model-len: [oops\n")
                await asyncio.to_thread(reload, stack, FAILED)
                assert "is not YAML" in stack.log and pids(stack) == old_pids
                config.write_text("max-model-len: 1000\n")
                await asyncio.to_thread(reload, stack)
                await stream.flow()
            assert await stream == calm
        assert len(set(outcomes)) == 1 and isinstance(outcomes[0], str)
        wait_for(lambda: "The old processes have ended" in stack.log, "the old processes to end")
        assert have_ended(old_processes) and pids(stack).isdisjoint(old_pids) and len(stack.children()) == 4
        assert stack.request("/v1/models")[1]["data"][0]["max_model_len"] == 1000


@pytest.mark.full
async def test_a_reload_reads_keys_and_weights_again_and_a_stream_keeps_those_that_it_began_with(tiny_model, tmp_path):
    model, config = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "config.yaml"
    config.write_text("api-key: unused\n")
    long_chat, body = [chat("hello", 1500, 1)], {"prompt": "a", "max_tokens": 8, "seed": 1}
    # A secret on the command line makes the server run itself again without it, and the flag must still count.
    with FaultyStack(model, "--config", config, "--cluster-key", "a secret that is long enough") as stack:
        old_key, new_key = {"x-api-key": "unused"}, {"x-api-key": "new"}
        calm, before = await Streams(stack, long_chat), stack.request("/v1/completions", body, old_key)[1]["choices"]
        for text, words in [("", "no API key"), ("api-key: new\nssl-certfile: nowhere.pem", "nowhere.pem")]:
            config.write_text(text)
            reload(stack, FAILED)
            assert words in stack.log and stack.request("/v1/models", headers=new_key)[0] == 401
        with stack.slowed():
            stream = Streams(stack, long_chat)
            await stream.flow()
            config.write_text("api-key: new\n")
            (tiny_checkpoint(tmp_path / "new", seed=1) / "model.safetensors").replace(model / "model.safetensors")
            await asyncio.to_thread(reload, stack)
            await stream.flow()
        assert stack.request("/v1/completions", body, new_key)[1]["choices"] != before
        assert stack.request("/v1/models", headers=old_key)[0] == 401 and await stream == calm


@pytest.mark.full
async def test_with_no_room_for_two_engines_requests_wait_even_if_the_new_one_cannot_start(tiny_model, tmp_path):
    (config := tmp_path / "config.yaml").write_text("max-model-len: 1000\n")
    with FaultyStack(tiny_model, "--config", config, env=NO_ROOM) as stack:
        old_processes = stack.children()
        async with steady_traffic(stack, [stack.model]) as outcomes:
            config.write_text("max-model-len: 1000\nkv-cache-tokens: 256\n")  # Only an engine finds this out.
            await asyncio.to_thread(reload, stack)
        assert have_ended(old_processes) and f"{FAILED}, so the old settings stay" in stack.log
        assert len(set(outcomes)) == 1 and isinstance(outcomes[0], str)
        config.write_text("max-model-len: 500\n")
        reload(stack)
        assert stack.request("/v1/models")[1]["data"][0]["max_model_len"] == 500


@pytest.mark.full
@pytest.mark.parametrize("flags", [(), ("--keep-alive", "10m")], ids=["one model", "on demand"])
def test_if_the_new_engine_does_not_come_up_the_old_processes_go_on(tiny_model, flags):
    with FaultyStack(tiny_model, *flags) as stack, stack.marked(faults.FAILS_TO_START_MARK):
        old_pids = pids(stack)
        reload(stack, FAILED)
        assert "killed by SIGKILL each time it started" in stack.log and pids(stack) == old_pids
        wait_for(lambda: len(stack.children()) == 4, "the new processes to end")


@pytest.mark.full
@pytest.mark.parametrize("variables", [{}, NO_ROOM], ids=["side by side", "in turn"])
async def test_a_reload_changes_which_of_several_models_are_served(tiny_model, tmp_path, variables):
    def write_config(**models):
        entries = "".join(f"  - {{name: {name}, model: {path}}}\n" for name, path in models.items())
        config.write_text(f"backend: reference\nmodels:\n{entries}")

    config = tmp_path / "config.yaml"
    write_config(kept=tiny_model, dropped=tiny_model)
    with FaultyStack([], "--config", config, env=variables) as stack:
        old_processes = stack.children()
        async with steady_traffic(stack, ["kept"]) as outcomes:
            write_config(kept=tiny_model, added=tmp_path / "misspelt")
            await asyncio.to_thread(reload, stack, FAILED)
            assert list(stack.models()) == ["kept", "dropped"]
            write_config(kept=tiny_model, added=tiny_model)
            await asyncio.to_thread(reload, stack)
        assert len(set(outcomes)) == 1 and isinstance(outcomes[0], str)
        wait_for(lambda: have_ended(old_processes), "the old processes to end")
        assert (
            stack.client().completions.create(model="added", prompt="a", max_tokens=2, seed=1).choices[0].text
            == outcomes[0]
        )
        with pytest.raises(openai.NotFoundError):
            stack.client().completions.create(model="dropped", prompt="a")


@pytest.mark.full
def test_closing_its_terminal_stops_the_server(tiny_model):
    ours, theirs = pty.openpty()
    in_terminal = "import os, signal, sys; signal.signal(signal.SIGHUP, signal.SIG_DFL); "  # The suite may be in nohup.
    in_terminal += f"os.login_tty(os.open({os.ttyname(theirs)!r}, os.O_RDWR)); os.execv(sys.argv[1], sys.argv[1:])"
    with Stack(tiny_model, "--backend", "reference", baton=[sys.executable, "-c", in_terminal, *BATON]) as stack:
        os.close(theirs)
        os.close(ours)
        assert stack.process.wait(PATIENCE) == 0
