"""The LeaderWorkerSet and the Slurm script give each host flags that make up one group."""

import os
import re
import shutil
import subprocess

import kubernetes_validate
import pytest

from baton_cli.flags import parse
from baton_engine.parallel.rank_info import find_rank_info
from baton_shared.settings.declare import read
from baton_shared.settings.parallel import ParallelSettings
from tests.deploy.kustomize import OLDEST_KUBERNETES, build
from tests.deploy.tools import ROOT

OVERLAY = """
resources: [../base]
components: [../shared-cache, ../groups]
images: [{name: baton-engine, newName: registry.example.com/baton-engine}]
"""
STAND_INS = {
    "scontrol": "echo first; echo second",
    "srun": 'shift; for node in 0 1; do SLURM_NODEID=$node "$@"; done',
    "baton": 'echo "$@"; env | grep ^BATON_; echo',
}


def rank_info_of(arguments, environment):
    return find_rank_info(read(ParallelSettings, environment | parse(arguments, environment).variables), {})


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    folder = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path_factory.mktemp("groups") / "kubernetes") / "mine"
    folder.mkdir()
    (folder / "kustomization.yaml").write_text(OVERLAY)
    return build(folder)


@pytest.mark.parametrize(("index", "role"), [(0, "leaderTemplate"), (1, "workerTemplate")])
def test_a_groups_pods_are_valid_and_only_the_leader_is_an_engine_to_the_apis(objects, index, role):
    group = objects["LeaderWorkerSet", "baton-group"]["spec"]["leaderWorkerTemplate"]
    pod, size = group[role], str(group["size"])
    kubernetes_validate.validate({"apiVersion": "v1", "kind": "Pod", **pod}, OLDEST_KUBERNETES, strict=True)
    selector = objects["Service", "baton-engine"]["spec"]["selector"]
    assert (pod["metadata"]["labels"] == selector) == (role == "leaderTemplate")

    [container] = pod["spec"]["containers"]
    assert container["image"].startswith("registry.example.com/")
    assert ("ConfigMap", container["envFrom"][0]["configMapRef"]["name"]) in objects
    assert {"name": "BATON_API_KEY", "value": ""} in container["env"]
    injected = {"LWS_GROUP_SIZE": size, "LWS_WORKER_INDEX": str(index), "LWS_LEADER_ADDRESS": "first"}
    rank_info = rank_info_of(
        [re.sub(r"\$\((\w+)\)", lambda found: injected[found[1]], x) for x in container["args"]], {}
    )
    assert (rank_info.rank, rank_info.master) == (8 * index, "first")
    assert rank_info.local_world_size == container["resources"]["limits"]["nvidia.com/gpu"]


def test_groups_take_the_place_of_the_deployment_and_are_scaled_as_it_was(objects):
    target = objects["HorizontalPodAutoscaler", "baton-engine"]["spec"]["scaleTargetRef"]
    assert target["kind"] == "LeaderWorkerSet" and (target["kind"], target["name"]) in objects
    assert ("Deployment", "baton-engine") not in objects and ("PersistentVolumeClaim", "baton-cache") in objects


def test_an_update_starts_a_new_group_before_it_stops_the_only_one(objects):
    update = objects["LeaderWorkerSet", "baton-group"]["spec"]["rolloutStrategy"]["rollingUpdateConfiguration"]
    assert update["maxUnavailable"] == 0 and update["maxSurge"] >= 1


def test_the_slurm_script_starts_each_node_with_its_place_and_one_key(tmp_path):
    for name, script in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_NODELIST": "unused", "SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "4"}
    command = ["bash", ROOT / "deploy/slurm/serve.sbatch", "some/model", "--max-model-len", "99"]
    output = subprocess.check_output(command, env=job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, text=True)
    keys = []
    for node, report in enumerate(output.partition("\n")[2].strip().split("\n\n")):
        arguments, *variables = report.splitlines()
        environment = dict(line.split("=", 1) for line in variables)
        rank_info = rank_info_of(arguments.split(), environment)
        assert (rank_info.tp_size, rank_info.pp_size, rank_info.rank, rank_info.master) == (4, 2, 4 * node, "first")
        assert arguments.startswith("serve some/model --max-model-len 99")
        keys.append(environment["BATON_CLUSTER_KEY"])
    assert keys == [keys[0]] * 2 and len(keys[0]) == 64
