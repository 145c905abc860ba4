"""The Makefile's set-up, around a stand-in for Python that only notes how it was called."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PYTHON = """#!/bin/sh
echo "$@" >> "$CALLS"
if [ "$2" = venv ]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python" && exit "$VENV_STATUS"; fi
"""


@pytest.fixture
def install(tmp_path):
    """Returns the calls that one run of make led to."""
    python, venv, calls = tmp_path / "python", tmp_path / "venv", tmp_path / "calls"
    python.write_text(PYTHON)
    python.chmod(0o755)

    def run(index="", venv_status=0):
        calls.write_text("")
        env = {"PATH": os.environ["PATH"], "CALLS": str(calls), "VENV_STATUS": str(venv_status)}
        command = ["make", f"{venv}/.installed", f"VENV={venv}", f"PYTHON={python}", f"TORCH_INDEX={index}"]
        ended = subprocess.run(command, cwd=Path(__file__).parents[1], env=env, capture_output=True)
        assert bool(ended.returncode) == bool(venv_status)
        return calls.read_text()

    return run


def test_an_environment_that_was_left_half_made_is_made_again(install):
    assert "pip" not in install(venv_status=1)
    assert "-m venv" in install()
    assert "-m venv" not in install()


def test_torch_comes_from_the_index_that_was_named_last(install):
    for index in ("cpu", "cuda", "cpu"):
        assert f"--index-url {index} torch==" in install(index)
    assert "torch" not in install("cpu") + install()


@pytest.mark.parametrize("minor", [10, 15])
def test_a_python_that_the_pinned_wheels_do_not_cover_is_refused_at_once(tmp_path, minor):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.version_info = (3, {minor}, 0)")
    command = ["make", "serve", f"VENV={tmp_path}/venv", f"PYTHON={sys.executable}"]
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path)}
    ended = subprocess.run(command, cwd=Path(__file__).parents[1], env=env, capture_output=True, text=True)
    assert f"Python 3.11 to 3.14, not 3.{minor}" in ended.stderr and not (tmp_path / "venv").exists()
