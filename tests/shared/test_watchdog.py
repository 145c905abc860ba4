"""A worker that is stuck ends itself, with no API or supervisor to tell it to."""

import signal
import subprocess
import sys
from tempfile import TemporaryDirectory

import pytest

from tests.support.stack import PATIENCE, clean_environment

PROGRAM = """
import os, signal, sys, threading, time, types
from baton_shared.messages.detok import ToDetok
from baton_shared.worker import Worker, watchdog

watchdog.FROZEN_MARGIN_SECONDS = 1
worker = Worker("detok", ToDetok, types.SimpleNamespace(name="model", config_fingerprint="0"))
with worker.serving(types.SimpleNamespace(pending=1)):
    threading.Thread(target=time.sleep, args=[3600]).start()
    worker.ready()
    if sys.argv[1] == "drained":
        os.kill(os.getpid(), signal.SIGTERM)
    worker.drained.wait()
"""


@pytest.mark.parametrize("state", ["serving", "drained"])
def test_a_worker_with_a_stuck_thread_exits_with_its_stacks(state):
    with TemporaryDirectory(dir="/tmp") as folder:
        env = clean_environment(BATON_LISTEN=f"ipc://{folder}/link", BATON_STALL_TIMEOUT="1", BATON_SHUTDOWN_GRACE="0")
        ended = subprocess.run([sys.executable, "-c", PROGRAM, state], env=env, capture_output=True, timeout=PATIENCE)
    assert ended.returncode == 1 and b"most recent call first" in ended.stderr


@pytest.mark.full
def test_it_also_exits_if_nobody_reads_the_stacks():
    fill_the_pipe = "import os, threading; threading.Thread(target=os.write, args=(2, bytes(1 << 20))).start()\n"
    program = fill_the_pipe + "from baton_shared import lossy_output; lossy_output.protect('stderr')" + PROGRAM
    with TemporaryDirectory(dir="/tmp") as folder:
        env = clean_environment(BATON_LISTEN=f"ipc://{folder}/link", BATON_STALL_TIMEOUT="1")
        with subprocess.Popen([sys.executable, "-c", program, "serving"], env=env, stderr=subprocess.PIPE) as process:
            assert process.wait(PATIENCE) == -signal.SIGALRM
