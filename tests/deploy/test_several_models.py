"""Several models behind one API in a stack, where each model's workers are started and scaled by themselves."""

import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack

import kubernetes_validate
import pytest

from baton_shared.settings.api import WorkerAddresses
from baton_shared.settings.catalog import model_environments
from baton_shared.settings.declare import read
from tests.deploy.kustomize import OLDEST_KUBERNETES, build
from tests.deploy.tools import ROOT
from tests.support.checkpoints import tiny_checkpoint
from tests.support.ports import free_port
from tests.support.stack import BATON, LoneApi, clean_environment, wait_for

WORKERS = ["preprocess", "engine", "detok"]


@pytest.mark.full
def test_models_share_addresses_since_each_worker_names_its_own(tiny_model, tiny_stack, tmp_path):
    one, two = str(tiny_model), str(tiny_checkpoint(tmp_path, seed=1))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ExitStack() as running:

        def start(service, model, index):
            flags = ["--listen", f"ipc://{folder}/{service}{index}", "--probe-port", str(free_port())]
            process = running.enter_context(subprocess.Popen([*BATON, service, model, *flags], env=clean_environment()))
            running.callback(process.kill)

        def answer(stack, model):
            return stack.client().completions.create(model=model, prompt="a", max_tokens=8, seed=1).choices[0].text

        def engines():
            return [(each["model"], each["name"]) for each in api.replicas("engine")]

        for service in WORKERS:
            start(service, one, 1)
        addresses = [
            x for each in WORKERS for x in (f"--{each}-addresses", *(f"ipc://{folder}/{each}{i}" for i in (0, 1)))
        ]
        api = running.enter_context(LoneApi([one, two], *addresses))
        assert answer(api, one) == answer(tiny_stack, one) and api.models()[two]["state"] == "loading"
        for service in WORKERS:
            start(service, two, 0)
        assert answer(api, two) != answer(api, one)
        wait_for(lambda: len(api.request("/status")[1]["replicas"]) == 7, "each worker to be shown once")
        assert engines() == [(one, "1"), (two, "0")] and "Refusing" not in api.log


@pytest.fixture(scope="module")
def overlays(tmp_path_factory):
    """The two that the manual shows."""
    folder = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path_factory.mktemp("overlay") / "kubernetes")
    manual = (ROOT / "docs/guides/docker.md").read_text()
    for name, text in re.findall(r"```yaml\n# deploy/kubernetes/(\w+)/kustomization.yaml\n(.*?)```", manual, re.DOTALL):
        (folder / name).mkdir()
        (folder / name / "kustomization.yaml").write_text(text)
    return build(folder / "mine"), build(folder / "embedder")


def test_on_kubernetes_a_second_model_has_workers_and_autoscalers_of_its_own(overlays):
    def settings(objects):
        [found] = [each["data"] for (kind, _), each in objects.items() if kind == "ConfigMap"]
        return found

    first, second = overlays
    assert not first.keys() & second.keys() and not any("api" in name or "store" in name for _, name in second)
    for manifest in second.values():
        kubernetes_validate.validate(manifest, OLDEST_KUBERNETES, strict=True)
    _, entry = model_environments(settings(first))
    assert entry["BATON_MODEL"] == settings(second)["BATON_MODEL"]
    pods = {name: each["spec"]["template"] for (kind, name), each in (first | second).items() if kind == "Deployment"}
    for service in WORKERS:
        name = f"baton-{service}-embedder"
        port = second["Service", name]["spec"]["ports"][0]["port"]
        assert getattr(read(WorkerAddresses, entry), f"{service}_addresses") == (f"tcp://{name}:{port}",)
        assert second["HorizontalPodAutoscaler", name]["spec"]["scaleTargetRef"]["name"] == name
        for objects, own in ((first, f"baton-{service}"), (second, name)):
            selector = objects["Service", own]["spec"]["selector"].items()
            assert [each for each, pod in pods.items() if selector <= pod["metadata"]["labels"].items()] == [own]
