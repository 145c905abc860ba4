"""Reads what the Dockerfile does to build each image."""

import json
import re

from tests.deploy.tools import ROOT

TARGETS = ["api", "preprocess", "engine", "detok", "full"]
BASE_IMAGE = re.search(r"^FROM (\S+) AS base", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1]


def text(device):
    return (ROOT / "Dockerfile").read_text().replace("${DEVICE}", device)


def instructions(target, device="cpu"):
    """(keyword, the rest of the line) for a stage and for those that it is built on, in order."""
    stages = {}
    for stage in text(device).replace("\\\n", "").split("\nFROM ")[1:]:
        head, *lines = stage.splitlines()
        parent, _, name = head.split()
        stages[name] = stages.get(parent, []) + [tuple(x.split(" ", 1)) for x in lines if x and not x.startswith("#")]
    return stages[target]


def last(target, keyword):
    value = dict(instructions(target))[keyword]
    return json.loads(value) if value.startswith("[") else value


def variables(target):
    lines = (rest for keyword, rest in instructions(target) if keyword == "ENV")
    return dict(pair.split("=", 1) for line in lines for pair in line.split())


def pip_steps(target):
    steps = (re.sub(r"^(--mount=\S+ )*", "", rest) for keyword, rest in instructions(target) if keyword == "RUN")
    return [step for step in steps if "pip" in step or "install.sh" in step]
