"""How the engines of one machine share out its GPUs."""

import os
import subprocess
import sys

import pytest

from baton_engine.gpu_claims import claim_gpus, visible_gpus
from baton_shared.errors import StartupError
from tests.support.stack import BATON, clean_environment, wait_for

LISTING = """\
GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-aaaa-0)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-bbbb-1)
  MIG 3g.20gb     Device  0: (UUID: MIG-cccc-2)
  MIG 3g.20gb     Device  1: (UUID: MIG-dddd-3)
GPU 2: NVIDIA H100 80GB HBM3 (UUID: GPU-eeee-4)
"""
GPUS = ["GPU-aaaa-0", "MIG-cccc-2", "MIG-dddd-3", "GPU-eeee-4"]
HOLDER = """
import os, pathlib, sys
from baton_engine.gpu_claims import claim_gpus
claim_gpus(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
assert "torch" not in sys.modules
print(os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
input()
"""


@pytest.fixture(autouse=True)
def stand_in_for_nvidia_smi(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\ncat <<END\n{LISTING}END\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def start_holder(tmp_path):
    started = []

    def start(count):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path / "gpus", count], text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def claim_of(process):
    return process.stdout.readline().strip().split(",")


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [(None, GPUS), ("2, 0", [GPUS[0], GPUS[3]]), ("1", GPUS[1:3]), ("MIG-dd,GPU-ee", GPUS[2:]), ("", []), ("-1", [])],
)
def test_only_the_gpus_that_the_user_allows_are_on_offer(allowed, expected, monkeypatch):
    if allowed is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    assert visible_gpus() == expected


@pytest.mark.parametrize(("engines", "each"), [(4, "1"), (2, "2")])
def test_engines_that_start_together_share_out_the_gpus(start_holder, engines, each):
    holders = [start_holder(each) for _ in range(engines)]
    assert sorted(gpu for holder in holders for gpu in claim_of(holder)) == sorted(GPUS)


def test_a_spare_engine_holds_nothing_while_it_waits_and_takes_over_from_a_killed_one(start_holder):
    first = start_holder("3")
    taken = claim_of(first)
    spare = start_holder("2")
    assert "waiting" in spare.stderr.readline()
    assert claim_of(start_holder("1")) == [GPUS[3]]
    first.kill()
    assert set(claim_of(spare)) < set(taken)


def test_too_few_gpus_stop_the_start(tmp_path):
    with pytest.raises(StartupError, match=r"needs 5 .* there are 4"):
        claim_gpus(tmp_path, 5)


def test_a_real_engine_claims_before_it_imports_torch(start_holder, tmp_path):
    claim_of(start_holder("4"))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    variables = clean_environment(BATON_GPU_CLAIMS=str(tmp_path / "gpus"), PYTHONPROFILEIMPORTTIME="1")
    log = tmp_path / "log"
    with log.open("w") as output:
        command = [*BATON, "engine", tmp_path, "--listen", "ipc://link"]
        engine = subprocess.Popen(command, env=variables, stderr=output, cwd=tmp_path)
    try:
        wait_for(lambda: "waiting for 1" in log.read_text() or engine.poll() is not None, "the engine to wait")
        engine.terminate()
        assert engine.wait(60) == 0
    finally:
        engine.kill()
    assert " torch\n" not in log.read_text()
