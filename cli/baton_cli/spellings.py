"""Brings the many ways to write a flag down to one: underscores, bare switches, dotted keys, 32k and YAML files."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from baton_shared.errors import StartupError
from baton_shared.settings.declare import TRUTH

MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}  # as vLLM reads them


def normalise(arguments: list[str], switches: Collection[str]) -> list[str]:
    normal, rest = [], arguments[::-1]
    while rest:
        argument = rest.pop()
        if argument.startswith("--"):
            name, equals, value = argument.partition("=")
            flag, *keys = name.split(".")
            flag = flag.replace("_", "-")
            if keys:  # --hf-overrides.rope_theta 1e6
                equals, value = "=", _nest(keys, value if equals or not rest else rest.pop())
            argument = flag + equals + value
        if argument in switches and not (rest and rest[-1].lower() in TRUTH):
            argument += "=true"  # or it would swallow the model's name as its value
        normal.append(argument)
    return normal


def _nest(keys: list[str], text: str) -> str:
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    for key in reversed(keys):
        value = {key: value}
    return json.dumps(value)


def whole_number(text: str) -> str:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kmgKMG])", text)
    return str(round(float(found[1]) * MULTIPLES[found[2]])) if found else text


def counts(text: str) -> dict[str, int] | str:
    """image=2,audio=1, as vLLM wrote it before it took JSON."""
    if not re.fullmatch(r"\w+=\d{1,9}(, ?\w+=\d{1,9})*", text):
        return text
    return {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", text)}


def merge(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: merge(earlier.get(key), value) for key, value in later.items()}
    return later


def read_config(path: str) -> list[str]:
    """The flags that a YAML file stands for."""
    try:
        entries = yaml.safe_load(Path(path).read_bytes()) or {}
    except OSError as error:
        raise StartupError(f"--config {path} cannot be read: {error.strerror}.") from None
    except yaml.YAMLError as error:  # Its own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        raise StartupError(f"--config {path} is not YAML{f' at line {mark.line + 1}' if mark else ''}.") from None
    if not isinstance(entries, dict):
        raise StartupError(f"--config {path} must map the names of flags to their values.")
    return [
        f"--{name}={_text(each)}"
        for name, value in entries.items()
        for each in (value if isinstance(value, list) else [value])
        if each is not None
    ]


def _text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | bool) else str(value)
