"""The manifests as kustomize builds them, offline."""

import re
import shutil

import kubernetes_validate
import pytest

from baton_api.replicas.discovery import RESOLVE_SECONDS
from baton_cli.commands import COMMANDS
from baton_shared.settings.declare import settings_of
from tests.deploy.kustomize import OLDEST_KUBERNETES, build
from tests.deploy.tools import ROOT


@pytest.fixture(scope="module")
def base():
    return build(ROOT / "deploy/kubernetes/base")


@pytest.fixture(scope="module")
def overlay(tmp_path_factory):
    """The one that the manual shows, which takes in every component but the groups."""
    folder = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path_factory.mktemp("overlay") / "kubernetes") / "mine"
    folder.mkdir()
    [example] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/guides/kubernetes.md").read_text(), re.DOTALL)
    (folder / "kustomization.yaml").write_text(example)
    return build(folder)


def pod_of(objects, service):
    return objects["Deployment", f"baton-{service}"]["spec"]["template"]


def test_every_manifest_fits_the_schema(base, overlay):
    changed = [each for name, each in overlay.items() if base.get(name) != each and each["kind"] != "PodMonitor"]
    for manifest in [*base.values(), *changed]:
        kubernetes_validate.validate(manifest, OLDEST_KUBERNETES, strict=True)


@pytest.mark.parametrize("service", ["api", "preprocess", "engine", "detok"])
def test_a_service_is_found_by_name_probed_and_scaled_by_itself(base, service):
    name, pod = f"baton-{service}", pod_of(base, service)
    [container] = pod["spec"]["containers"]
    headless = base["Service", name]["spec"]
    assert headless["clusterIP"] == "None" and headless["selector"] == pod["metadata"]["labels"]
    assert base["HorizontalPodAutoscaler", name]["spec"]["scaleTargetRef"]["name"] == name
    assert container["args"] == [service] and container["livenessProbe"]["httpGet"]["path"] == "/live"
    assert pod["spec"]["enableServiceLinks"] is False
    given = {each["name"]: each["value"] for each in container["env"]}
    for secret in ("BATON_API_KEY", "BATON_RESPONSE_STORE"):
        assert given.pop(secret, "the secret's") == ("the secret's" if service == "api" else "")
    assert given.keys() <= {setting.variable for group in COMMANDS[service].groups for setting in settings_of(group)}
    if service != "api":
        port = int(given["BATON_LISTEN"].rpartition(":")[2])
        assert {each["name"]: each["containerPort"] for each in container["ports"]} == {"link": port, "http": port + 1}
        address = {"name": f"BATON_{service.upper()}_ADDRESSES", "value": f"tcp://{name}:{port}"}
        assert address in pod_of(base, "api")["spec"]["containers"][0]["env"]


def test_the_apis_and_no_other_pods_reach_the_store(base):
    [settings] = [each["data"] for (kind, _), each in base.items() if kind == "ConfigMap"]
    service, policy = base["Service", "baton-store"]["spec"], base["NetworkPolicy", "baton-store"]["spec"]
    assert settings["BATON_RESPONSE_STORE"] == f"redis://baton-store:{service['ports'][0]['port']}"
    labels = base["StatefulSet", "baton-store"]["spec"]["template"]["metadata"]["labels"]
    assert service["selector"] == policy["podSelector"]["matchLabels"] == labels
    assert policy["ingress"] == [
        {"from": [{"podSelector": {"matchLabels": pod_of(base, "api")["metadata"]["labels"]}}]}
    ]


def test_the_components_add_a_gpu_and_one_cache_for_all(overlay):
    [engine] = pod_of(overlay, "engine")["spec"]["containers"]
    assert engine["resources"]["limits"] == {"nvidia.com/gpu": 1}
    for service in ("api", "preprocess", "engine", "detok"):
        volume = {"name": "cache", "persistentVolumeClaim": {"claimName": "baton-cache"}}
        assert volume in pod_of(overlay, service)["spec"]["volumes"]
    assert overlay["PersistentVolumeClaim", "baton-cache"]["spec"]["storageClassName"]


@pytest.mark.parametrize("service", ["preprocess", "engine", "detok"])
def test_an_old_worker_stays_until_cluster_dns_has_shown_the_new_one(base, service):
    longest_dns_cache = 30
    spec = base["Deployment", f"baton-{service}"]["spec"]
    assert spec["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert spec["minReadySeconds"] > longest_dns_cache + RESOLVE_SECONDS


def test_a_pod_asks_for_the_disk_that_its_downloads_take(base, overlay):
    def disk(objects, service):
        return pod_of(objects, service)["spec"]["containers"][0]["resources"]["requests"]["ephemeral-storage"]

    assert {disk(base, service) for service in ("api", "preprocess", "detok")} == {"512Mi"}
    assert int(disk(base, "engine").removesuffix("Gi")) > int(disk(overlay, "engine").removesuffix("Gi"))


@pytest.mark.parametrize("service", ["api", "preprocess", "engine", "detok"])
def test_one_pod_monitor_scrapes_each_service_where_its_annotation_says(overlay, service):
    def selects(selector):
        among = all(labels[each["key"]] in each["values"] for each in selector.get("matchExpressions", []))
        return among and selector.get("matchLabels", {}).items() <= labels.items()

    pod = pod_of(overlay, service)
    labels, ports = pod["metadata"]["labels"], pod["spec"]["containers"][0]["ports"]
    monitors = [each["spec"] for (kind, _), each in overlay.items() if kind == "PodMonitor"]
    [[endpoint]] = [monitor["podMetricsEndpoints"] for monitor in monitors if selects(monitor["selector"])]
    assert {
        "name": endpoint["port"],
        "containerPort": int(pod["metadata"]["annotations"]["prometheus.io/port"]),
    } in ports
