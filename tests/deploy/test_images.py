"""What can be shown of the images with no Docker engine."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from importlib.metadata import packages_distributions, requires

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy import dockerfile
from tests.deploy.compose import Container, assert_answers_chats
from tests.deploy.tools import ROOT
from tests.support.ports import free_port
from tests.support.stack import clean_environment, wait_for

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SERVICES = ["api", "preprocess", "engine", "detok"]
WITH_TORCH = {"triton"}  # torch's CUDA builds bring their own


def group(name):
    members = PROJECT["dependency-groups"][name]
    return {each for x in members for each in ([x] if isinstance(x, str) else group(x["include-group"]))}


def installed_with(names):
    found, unread = set(), list(names)
    while unread:
        if (name := canonicalize_name(unread.pop())) not in found:
            found.add(name)
            needs = map(Requirement, requires(name) or ())
            unread += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


@pytest.fixture(scope="module")
def imports():
    packages = PROJECT["tool"]["importlinter"]["root_packages"]
    options = {"include_external_packages": True, "exclude_type_checking_imports": True, "cache_dir": None}
    return grimp.build_graph(*packages, **options), packages_distributions()


@pytest.mark.parametrize("service", SERVICES)
def test_a_dependency_group_has_all_that_its_service_imports(imports, service):
    graph, distributions = imports
    modules = {"baton_cli.main", *graph.find_descendants(f"baton_{service}")}
    reached = {module for start in modules for module in graph.find_upstream_modules(start)}
    outside = {module for module in reached if not module.startswith("baton_")} - sys.stdlib_module_names
    needed = {canonicalize_name(distributions.get(module, [module])[0]) for module in outside}
    missing = needed - installed_with(group(service)) - WITH_TORCH
    assert not missing, f"add these to the {service} group in pyproject.toml"


def test_only_engines_get_torch_and_the_full_image_has_every_dependency():
    assert [service for service in SERVICES if "torch" in group(service)] == ["engine"]
    declared = PROJECT["project"]["dependencies"] + PROJECT["project"]["optional-dependencies"]["tracing"]
    assert group("full") == {Requirement(line).name for line in declared} - WITH_TORCH


@pytest.mark.parametrize("target", dockerfile.TARGETS)
def test_an_image_installs_its_own_group_and_does_not_run_as_root(target):
    assert any(step.endswith(f"--group {target}") for step in dockerfile.pip_steps(target))
    assert dockerfile.last(target, "USER") == "1000"


@pytest.mark.parametrize("target", ["engine", "full"])
def test_only_a_gpu_image_installs_the_c_compiler_that_triton_calls(target):
    def debian_packages(device):
        steps = " && ".join(rest for keyword, rest in dockerfile.instructions(target, device) if keyword == "RUN")
        return {word for words in re.findall(r"apt-get install ([^&]*)", steps) for word in words.split()}

    assert {"gcc", "libc6-dev"} <= debian_packages("cuda") - debian_packages("cpu")


def run_torch_step(folder, device, pip_status=0, **variables):
    """With a stand-in for Python that prints its arguments."""
    (folder / "python").write_text(f'#!/bin/sh\necho "$@"\nexit {pip_status}\n')
    (folder / "python").chmod(0o755)
    stage = dockerfile.instructions(f"torch-{device}")
    defaults = dict(rest.split("=") for keyword, rest in stage if keyword == "ARG")
    variables = defaults | variables | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    [step] = dockerfile.pip_steps(f"torch-{device}")
    return subprocess.run(step, shell=True, cwd=ROOT, env=variables, capture_output=True, text=True)


def test_torch_comes_from_its_index_alone_or_not_at_all(tmp_path):
    pinned = re.search(r"^torch==.*", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[0]
    on_cpu, on_old_gpu = run_torch_step(tmp_path, "cpu"), run_torch_step(tmp_path, "cuda", TORCH_INDEX="other")
    assert on_cpu.stdout.endswith(f"pip install --index-url https://download.pytorch.org/whl/cpu {pinned}\n")
    assert on_old_gpu.stdout.endswith(f"pip install --index-url other {pinned}\n")
    assert run_torch_step(tmp_path, "cuda").stdout.endswith("pip install torch --constraint constraints.txt\n")


@pytest.mark.parametrize(("proxy", "is_blamed"), [("http://127.0.0.1:3128", True), ("http://proxy.invalid", False)])
def test_a_failed_build_names_a_proxy_on_loopback(tmp_path, proxy, is_blamed):
    failed = run_torch_step(tmp_path, "cpu", pip_status=1, HTTPS_PROXY=proxy)
    assert failed.returncode == 1 and ("loopback" in failed.stderr) == is_blamed


def build(target, folder):
    """Runs the image's pip steps in a new virtual environment, on the files that .dockerignore lets in."""
    source, venv = folder / "src", folder / target
    if not source.exists():
        source.mkdir()
        for line in (ROOT / ".dockerignore").read_text().splitlines():
            if line.startswith("!") and (path := ROOT / line[1:]).exists():
                (shutil.copytree if path.is_dir() else shutil.copy)(path, source / line[1:])
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    variables = clean_environment(PATH=f"{venv}/bin{os.pathsep}{os.environ['PATH']}", PYTHONPATH="", PIP_NO_COMPILE="0")
    steps = dockerfile.pip_steps(target)
    for step in steps if (folder / "wheels").exists() else dockerfile.pip_steps("wheel") + steps:
        subprocess.run(step.replace("/wheels", f"{folder}/wheels"), shell=True, cwd=source, env=variables, check=True)
    return venv


@pytest.fixture
def run_image(tmp_path):
    """Builds an image, and starts it as `docker run` would, but on loopback and with /data in a folder."""
    with ExitStack() as cleanup:

        def run(target, port, *arguments, **given):
            venv, log = build(target, tmp_path), tmp_path / f"{target}.log"
            assert any(venv.glob("lib/*/site-packages/torch")) == (target in ("engine", "full"))
            local = {"BATON_HOST": "127.0.0.1", "HF_HOME": f"{tmp_path}/data", "HOME": f"{tmp_path}/home"}
            program, *fixed = dockerfile.last(target, "ENTRYPOINT")
            command = [venv / "bin" / program, *fixed, *(arguments or dockerfile.last(target, "CMD"))]
            output = cleanup.enter_context(log.open("w"))
            variables = dockerfile.variables(target) | local | given
            process = subprocess.Popen(command, env=variables, stdout=output, stderr=output, cwd=tmp_path)
            cleanup.callback(shutil.rmtree, venv)
            cleanup.callback(process.wait)
            cleanup.callback(process.send_signal, signal.SIGINT)
            return Container(target, "127.0.0.1", port, process, log)

        yield run


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_four_slim_images_install_and_serve_together(run_image, tiny_model):
    common = {"BATON_MODEL": str(tiny_model)}
    for service in ("detok", "preprocess", "engine"):
        address, port = f"tcp://127.0.0.1:{free_port()}", free_port()
        worker = run_image(service, port, BATON_LISTEN=address, BATON_PROBE_PORT=str(port), **common)
        wait_for(worker.is_healthy, f"the health of {service}")
        common[f"BATON_{service.upper()}_ADDRESSES"] = address
    port = free_port()
    assert_answers_chats(run_image("api", port, PORT=str(port), **common))


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_full_image_serves_alone(run_image, tiny_model):
    port = free_port()
    assert_answers_chats(run_image("full", port, "--model", str(tiny_model), PORT=str(port)))
    probe = [sys.executable, "-IS", ROOT / "deploy/docker/probe.py"]
    for path, code in (("/health", 0), ("/nowhere", 1)):
        assert subprocess.run([*probe, path], env={"PORT": str(port)}).returncode == code
