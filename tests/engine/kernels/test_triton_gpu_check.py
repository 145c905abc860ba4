"""`make gpu-check` runs through without a GPU, and its kit holds what a bare host lacks."""

import os
import re

import psutil
import pytest

from bench import gpu_check, gpu_kit, gpu_shapes, gpu_speed
from tests.support.stack import wait_for

pytest.importorskip("triton")


@pytest.mark.full
@pytest.mark.parametrize("shape", gpu_shapes.SHAPES)
def test_each_shape_prints_every_figure_and_says_that_they_mean_nothing(capsys, shape):
    gpu_speed.main([shape])  # The suite's BATON_DEVICE is cpu.
    printed = capsys.readouterr().out
    assert "figures mean nothing" in printed
    figures = [
        "limits",
        *["attention"] * (3 if shape == "8b" else 0),
        "start",
        *["decode"] * 3,
        "mixed",
        *["prefill"] * 2,
    ]
    assert re.findall(r"^(\w+)[,:]", printed, re.MULTILINE) == figures


def test_the_check_has_a_part_for_each_shape_and_each_file_of_tests():
    assert list(gpu_shapes.SHAPES) == gpu_check.SHAPES
    assert {f"test_{part}" for part in gpu_check.TESTS} == {path.stem for path in gpu_kit.ROOT.glob("tests/gpu/test_*")}


def test_the_check_goes_on_after_a_failure_or_a_hang_and_reports_each(tmp_path):
    check = gpu_check.Check(dict(os.environ), seconds=600, report=tmp_path / "report.md")
    hang = "import subprocess; child = subprocess.Popen(['sleep', '600']); print(child.pid, flush=True); child.wait()"
    check.add(check.run("broken", "-c", "raise SystemExit('no such kernel')"))
    check.add(hung := check.run("hung", "-c", hang, share=2 / 600))
    check.add(check.run("sound", "-c", "print('a figure')"))
    report = (tmp_path / "report.md").read_text()
    assert re.findall(r"^- (.+) in \d+ s", report, re.MULTILINE) == [
        "broken: FAILED",
        "hung: OUT OF TIME",
        "sound: passed",
    ]
    assert "no such kernel" in report and "a figure" in report
    child = int(hung.output.split()[0])
    wait_for(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie", "the child to end", 10)


def test_the_kit_has_batons_requirements_and_theirs_but_nothing_that_the_host_has():
    names = {requirement.partition("==")[0] for requirement in gpu_kit.needed_packages("3.12", "x86_64")}
    assert {"msgspec", "pyzmq", "llguidance", "multidict", "openai", "pydantic-core"} <= names
    assert not names & {"torch", "triton", "numpy", "llvmlite", "av"}
