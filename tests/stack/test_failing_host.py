"""A host's trouble does not spread: a stuck log, a cleaner, an engine that cannot restart, files that change."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.faults import sitecustomize as faults
from tests.support.faulty_stack import FaultyStack
from tests.support.stack import BATON, Stack, wait_for
from tests.support.streams import Streams, chat

QUICK = ("--backend", "reference")
BODY = {"prompt": "a", "max_tokens": 1, "seed": 1}
OUTPUTS = {
    "a pipe that nobody reads": "unread, output = os.pipe(); os.set_inheritable(unread, True)",
    "/dev/full": "output = os.open('/dev/full', os.O_WRONLY)",
    "a file at its size limit": "import resource; output = 2; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))",
}


def answer(stack, **fields):
    status, body = stack.request("/v1/completions", BODY | fields)
    assert status == 200, body
    return body["choices"][0]["text"]


@pytest.mark.full
@pytest.mark.parametrize("output", OUTPUTS)
def test_requests_are_answered_and_the_api_is_restarted_whatever_becomes_of_the_log(tiny_model, output):
    if output == "/dev/full" and not Path(output).exists():
        pytest.skip("needs /dev/full")
    redirect = f"import os, sys; {OUTPUTS[output]}; os.dup2(output, 1); os.dup2(output, 2)"
    redirect += "; os.execv(sys.argv[1], sys.argv[1:])"
    with (
        Stack(tiny_model, *QUICK, baton=[sys.executable, "-c", redirect, *BATON]) as stack,
        ThreadPoolExecutor(16) as clients,
    ):
        assert len(set(clients.map(lambda _: answer(stack), range(1500)))) == 1
        for service in ("api", "detok"):
            stack.kill(service)
            answer(stack)
        if "pipe" not in output:  # There the lines still wait for their turn.
            (count,) = [
                line for line in stack.request("/metrics")[1].splitlines() if line.startswith("baton:dropped_log")
            ]
            assert float(count.split()[-1]) > 0


@pytest.mark.full
@pytest.mark.parametrize("flags", [(), ("--keep-alive", "10m")], ids=["one model", "on demand"])
def test_every_process_can_be_restarted_after_a_cleaner_has_removed_the_sockets(tiny_model, flags):
    with Stack(tiny_model, *QUICK, *flags) as stack:
        folder, before = Path(stack.replicas("engine")[0]["address"].removeprefix("ipc://")).parents[1], answer(stack)
        for service in ("detok", "api"):
            folder.rename(removed := folder.with_suffix(".removed"))
            shutil.rmtree(removed)
            stack.kill(service)
            assert answer(stack) == before
        assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.full
def test_an_engine_that_cannot_restart_leaves_the_other_serving_and_comes_back_when_it_can(tiny_model):
    with FaultyStack(tiny_model, *QUICK, "--engines", 2) as stack:
        wait_for(lambda: len(stack.replicas("engine")) == 2, "both engines")
        with stack.marked(faults.FAILS_TO_START_MARK):
            stack.kill("engine")
            wait_for(lambda: stack.log.count("starting it again") > 6 or stack.process.poll(), "six failed starts")
            answer(stack)
        wait_for(lambda: len(stack.replicas("engine")) == 2, "the engine to be back")


@pytest.mark.full
def test_a_worker_that_hangs_while_it_loads_is_replaced(tiny_model):
    with FaultyStack(tiny_model, *QUICK, "--stall-timeout", 4) as stack, stack.marked(faults.HANGS_AT_START_MARK):
        stack.kill("detok")
        answer(stack)
        assert "The detok service hung while it loaded" in stack.log


@pytest.mark.full
@pytest.mark.parametrize("service", ["engine", "api"])
async def test_after_new_weights_and_a_death_the_server_serves_them_and_no_stream_mixes_the_two(
    tiny_model, tmp_path, service
):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    with FaultyStack(model, *QUICK) as stack:
        before = answer(stack, max_tokens=8)
        with stack.slowed():
            stream = Streams(stack, [chat("hello", 1500, 1)])
            await stream.flow()
            (tiny_checkpoint(tmp_path / "new", seed=1) / "model.safetensors").replace(model / "model.safetensors")
            stack.kill(service)
            (cut,) = await stream
        assert isinstance(cut, Exception) and (service == "api" or "files have changed" in cut.message)
        wait_for(lambda: "The new processes take the requests" in stack.log, "the new processes")
        assert answer(stack, max_tokens=8) != before
