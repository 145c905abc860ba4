"""`baton check --device` says what a bug report needs, and start-up names the cure for a broken GPU host."""

import subprocess
from contextlib import nullcontext
from dataclasses import replace
from threading import Event

import pytest
import torch

from baton_engine.device import smaller_weights_advice
from baton_engine.parallel import collectives
from baton_shared.errors import StartupError
from tests.support.stack import BATON, clean_environment


def test_the_report_names_the_software_and_how_the_self_check_went():
    printed = subprocess.check_output([*BATON, "check", "--device"], env=clean_environment(), text=True)
    rows = dict(line.split(maxsplit=1) for line in printed.splitlines())
    assert list(rows) == ["Baton", "Driver", "torch", "Triton", "Compiler", "Device", "Self-check"]
    assert rows["torch"].startswith(torch.__version__) and "ran on the cpu back end" in rows["Self-check"]


def test_a_host_that_cannot_build_tritons_launcher_is_told_what_to_install():
    pytest.importorskip("triton")
    from baton_engine.kernels.triton.chip import Chip, require_launcher

    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler.")

    cpu = torch.device("cpu")
    require_launcher(Chip.of(cpu), cpu)
    with pytest.raises(StartupError, match=r"Failed to find C compiler.*apt install gcc python3-dev"):
        require_launcher(replace(Chip.of(cpu), launch=no_compiler), cpu)


@pytest.mark.parametrize(("all_reduce", "fault"), [("hangs", "did not end within 0.1 s"), ("drops", "wrong sum")])
def test_a_broken_first_all_reduce_stops_the_start_and_names_the_variable(monkeypatch, all_reduce, fault):
    ended, full = Event(), torch.full
    monkeypatch.setattr(collectives, "TRIAL_SECONDS", 0.1 if all_reduce == "hangs" else 60)
    monkeypatch.setattr(collectives.dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(collectives.dist, "get_rank", lambda: 0)
    monkeypatch.setattr(collectives.dist, "all_reduce", lambda _: all_reduce == "hangs" and ended.wait(60))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch, "full", lambda *shape_and_value, **_: full(*shape_and_value))
    with pytest.raises(StartupError, match=f"{fault}.*NCCL_P2P_DISABLE=1"):
        collectives._try_a_sum(torch.device("cuda", 0))
    ended.set()


def test_a_gpu_without_triton_is_not_told_to_quantize():
    assert "--quantization" in smaller_weights_advice("triton", None)
    assert "--quantization" not in smaller_weights_advice("reference", None)
