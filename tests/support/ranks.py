"""Starts the processes of a group, and finds out what became of them."""

import os
import signal
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager, suppress

import psutil

from tests.support.ports import free_port
from tests.support.stack import BATON, clean_environment, wait_for
from tests.support.streams import chat

KINDS = [{}, {"logprobs": True, "top_logprobs": 2}, {"frequency_penalty": 0.6}]
STORIES = [chat(f"Tell a story about {n} foxes.", 200, n, temperature=0.9, **KINDS[n % 3]) for n in range(6)]


def ranks_of(stack):
    """Those on the leader's host, the leader first."""
    [engine] = wait_for(lambda: [x for x in stack.replicas("engine") if psutil.pid_exists(x["pid"])], "an engine")
    leader = psutil.Process(engine["pid"])
    return [leader, *leader.children()]


@contextmanager
def engine_process(model, *flags, baton=BATON):
    """`baton engine` with no supervisor. The process also has `address`, `probe_port` and `log()`."""
    address, probe_port = f"tcp://127.0.0.1:{free_port()}", free_port()
    command = [*baton, "engine", model, "--listen", address, "--probe-port", probe_port, *flags]
    with tempfile.TemporaryFile() as log:
        options = {"env": clean_environment(), "stdout": log, "stderr": log, "start_new_session": True}
        process = subprocess.Popen(list(map(str, command)), **options)
        process.address, process.probe_port = address, probe_port
        process.log = lambda: os.pread(log.fileno(), 1 << 20, 0).decode(errors="replace")
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                    each.kill()
            process.send_signal(signal.SIGKILL)
            process.wait()
            sys.stderr.write(process.log())


def wait_until_ready(engine):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_ready():
        assert engine.poll() is None, engine.log()
        with suppress(OSError), opener.open(f"http://127.0.0.1:{engine.probe_port}/health", timeout=30):
            return True
        return False

    wait_for(is_ready, "the engine")
