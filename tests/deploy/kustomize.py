"""Builds Kubernetes manifests, offline."""

import subprocess

import kubernetes_validate
import yaml

from tests.deploy.tools import need

OLDEST_KUBERNETES = min(kubernetes_validate.utils.all_versions(), key=lambda each: [*map(int, each.split("."))])


def build(folder):
    output = subprocess.run([need("kubectl"), "kustomize", folder], capture_output=True, text=True)
    assert (output.returncode, output.stderr) == (0, "")
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(output.stdout)}
