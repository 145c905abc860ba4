"""`make test-images`: builds each CPU image and has it answer a chat. docs/develop/testing.md has its variables.

The file's name keeps it out of `make test-all`, since it needs root and takes several gigabytes.
"""

import os
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.deploy import dockerfile
from tests.deploy.buildah import Buildah, ImageProject
from tests.deploy.compose import Container, assert_answers_chats, read_compose_file
from tests.deploy.networks import Namespaces
from tests.deploy.tools import find

pytestmark = pytest.mark.timeout(3600)

SERVICES = [target for target in dockerfile.TARGETS if target != "full"]


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    mirror, kept = os.environ.get("DEBIAN_MIRROR"), os.environ.get("IMAGE_STORE")
    programs = ["buildah", "ip", "nsenter", "unshare", *(["debootstrap"] if mirror else [])]
    assert os.geteuid() == 0 and all(map(find, programs)), f"This needs root, and the programs {', '.join(programs)}."
    folder = Path(kept).resolve() if kept else tmp_path_factory.mktemp("images")
    buildah = Buildah(folder)
    try:
        if mirror:
            buildah.make_base_from_debian(mirror)
        ca_bundle = read_compose_file(os.environ)["secrets"]["ca"]["file"]
        for target in ["wheel", *dockerfile.TARGETS]:
            buildah.build(target, ca_bundle, os.environ.get("WHEELS"))
        yield buildah
    finally:
        buildah.call("rm", "--all")
        if not kept:
            buildah.call("rmi", "--all", "--force")


@pytest.fixture
def models(tiny_model, tmp_path):
    """A folder to show at /models, which user 1000 can read."""
    folder = shutil.copytree(tiny_model, tmp_path / "model-folders/tiny").parent
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder


@pytest.fixture
def network(tmp_path):
    with closing(Namespaces(tmp_path)) as network:
        yield network


def assert_runs_as_its_own_user(container):
    processes = psutil.Process(container.process.pid).children(recursive=True)
    assert {process.uids().effective for process in processes if process.name() == "baton"} == {1000}


def assert_passes_health_check(buildah, network, container, check):
    """Docker runs the check inside the container. Here it runs in a second one of that image, on the same address."""
    name, _ = buildah.create(container.service)
    command, _ = network.on_host(container.address, buildah.run_command(name, check[1:], {}), {})
    subprocess.run(command, check=True)


def test_the_four_service_images_answer_a_chat_as_compose_runs_them(buildah, network, models, tmp_path):
    project = ImageProject(network, tmp_path, {"MODEL_FOLDERS": str(models), "BATON_MODEL": "/models/tiny"}, buildah)
    try:
        with network.joined():
            project.scale(**dict.fromkeys(SERVICES, 1))
            assert_answers_chats(project.containers("api")[0])
        for service in SERVICES:
            [container] = project.containers(service)
            assert_runs_as_its_own_user(container)
            assert_passes_health_check(buildah, network, container, project.services[service]["healthcheck"]["test"])
    finally:
        project.down()


def test_the_full_image_answers_a_chat_alone(buildah, network, models, tmp_path):
    config, address, log = buildah.config("full"), network.add_host(), tmp_path / "full.log"
    name, _ = buildah.create("full")
    serve = [*config["Entrypoint"], "--model", "/models/tiny"]
    command, _ = network.on_host(address, buildah.run_command(name, serve, {}, f"--volume={models}:/models:ro"), {})
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        container = Container("full", address, 8000, process, log)
        try:
            with network.joined():
                assert_answers_chats(container)
            assert_runs_as_its_own_user(container)
            assert_passes_health_check(buildah, network, container, config["Healthcheck"]["Test"])
        finally:
            process.kill()
