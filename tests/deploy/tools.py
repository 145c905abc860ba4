"""Finds the outside programs that some of these tests run."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Docker installs Compose as a plug-in, which also runs by itself.
ELSEWHERE = ["/usr/sbin", "/sbin", "/usr/libexec/docker/cli-plugins", f"{Path.home()}/.docker/cli-plugins"]


def find(program):
    return shutil.which(program, path=os.pathsep.join([os.environ["PATH"], *ELSEWHERE]))


def need(program):
    return find(program) or pytest.skip(f"{program} is not installed")
