"""How `baton serve` starts, refuses to start, and stops."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.stack import BATON, PATIENCE, Stack, clean_environment, have_ended, wait_for
from tests.support.streams import Streams, chat


def footprint(stack):
    """Its processes, and the folder of their sockets."""
    folder = Path(stack.replicas("engine")[0]["address"].removeprefix("ipc://")).parent
    assert folder.stat().st_mode & 0o077 == 0 and len(stack.children()) == 4
    return stack.children(), folder


def test_status_lists_four_processes_and_only_the_engine_has_loaded_torch(tiny_stack):
    replicas = tiny_stack.request("/status")[1]["replicas"]
    assert {replica["pid"] for replica in replicas} == {child.pid for child in tiny_stack.children()}
    assert sorted(replica["service"] for replica in replicas) == ["api", "detok", "engine", "preprocess"]
    if psutil.LINUX:
        for replica in replicas:
            has_torch = "libtorch" in Path(f"/proc/{replica['pid']}/maps").read_text()
            assert has_torch == (replica["service"] == "engine")


def test_the_ready_line_has_a_command_that_works(tiny_stack):
    command = wait_for(lambda: re.search(r"curl .*", tiny_stack.log), "the ready line")[0]
    assert '"choices"' in subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stdout


def test_it_serves_with_its_output_unread_and_ctrl_c_leaves_no_process_or_socket_file(tiny_model, tmp_path):
    long_path = tmp_path / ("long" * 40)
    long_path.mkdir()
    into_a_closed_pipe = "import os, sys; os.dup2(os.pipe()[1], 1); os.execv(sys.argv[1], sys.argv[1:])"
    baton = [sys.executable, "-c", into_a_closed_pipe, *BATON]
    with Stack(tiny_model, env={"TMPDIR": str(long_path)}, baton=baton) as stack:
        assert stack.request("/v1/completions", {"prompt": "a", "max_tokens": 200, "ignore_eos": True})[0] == 200
        assert "starting it again" not in stack.log
        processes, folder = footprint(stack)
        stack.process.send_signal(signal.SIGINT)
        assert stack.process.wait(PATIENCE) == 0
        assert have_ended(processes) and not folder.exists() and "Traceback" not in stack.log


def test_a_killed_api_frees_its_work_and_is_restarted_and_a_killed_supervisor_leaves_nothing(tiny_model):
    with Stack(tiny_model) as stack:
        old_api, engine = stack.replicas("api")[0]["pid"], stack.replicas("engine")[0]["pid"]
        minutes_of_work = {"prompt": [[9]] * 32, "n": 128, "max_tokens": 2000, "ignore_eos": True}
        with ThreadPoolExecutor(1) as client:
            client.submit(stack.request, "/v1/completions", minutes_of_work)
            wait_for(lambda: stack.replicas("engine")[0]["waiting"] > 2000, "the engine to take the work")
            os.kill(old_api, signal.SIGKILL)
        wait_for(lambda: old_api not in [child.pid for child in stack.children()], "the API to be gone")
        stack.wait_until_healthy()
        load = itemgetter("pending", "used_blocks", "pid")
        wait_for(lambda: load(stack.replicas("engine")[0]) == (0, 0, engine), "the dead API's work to be freed", 30)
        processes, folder = footprint(stack)
        stack.process.kill()
        wait_for(lambda: have_ended(processes) and not folder.exists(), "the services to end", 30)


async def test_sigterm_lets_streams_finish_even_through_an_engines_death(tiny_model, tiny_stack):
    requests = [chat("hello", 2000, seed) for seed in range(3)]
    with Stack(tiny_model, "--shutdown-grace", PATIENCE) as stack:
        (processes, folder), engine = footprint(stack), stack.replicas("engine")[0]["pid"]
        streams = Streams(stack, requests)
        await streams.flow()
        stack.process.terminate()
        os.kill(engine, signal.SIGKILL)
        assert await streams == await Streams(tiny_stack, requests)
        assert stack.process.wait(PATIENCE) == 0 and have_ended(processes) and not folder.exists()


def refusal(*arguments):
    ended = subprocess.run(
        [*BATON, "serve", *map(str, arguments)],
        env=clean_environment(),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert ended.returncode != 0 and "Traceback" not in ended.stderr
    (sentence,) = [line for line in ended.stderr.splitlines() if line.startswith("baton: ")]
    return sentence


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--download-dir", "no-such-cache"], "Name a model"),
        (["./no/such/folder"], "no/such/folder"),
        (["model", "--max-num-seqs", "many"], "--max-num-seqs (BATON_MAX_NUM_SEQS) cannot be 'many'"),
        (["model", "--max-modle-len", "5"], "Did you mean --max-model-len?"),
    ],
)
def test_a_wrong_command_line_ends_in_one_sentence(arguments, words):
    assert words in refusal(*arguments)


def test_a_port_in_use_ends_in_one_sentence(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is in use" in refusal(tiny_model, "--port", port)


def test_a_worker_that_can_never_start_ends_the_command_with_its_reason(tmp_path):
    flags = ["--port", 0, "--kv-cache-tokens", 256, "--max-model-len", 1000]
    assert "--max-model-len 256 or less" in refusal(tiny_checkpoint(tmp_path), *flags)


@pytest.mark.full
def test_it_serves_on_a_unix_socket_under_a_root_path_also_after_the_api_was_killed(tiny_model):
    def curl(command):
        return subprocess.run(command, shell=True, capture_output=True, text=True).stdout

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        stack = Stack(tiny_model, "--uds", f"{folder}/api", "--root-path", "/llm")
        try:
            command = wait_for(lambda: re.search(r"curl .*", stack.log), "the ready line")[0]
            assert '"choices"' in curl(command)
            status = json.loads(curl(f"curl --unix-socket {folder}/api http://localhost/llm/status"))
            os.kill(status["replicas"][0]["pid"], signal.SIGKILL)
            wait_for(lambda: '"choices"' in curl(command), "the next API")
            with pytest.raises(OSError):
                stack.request("/live")
        finally:
            stack.stop()
