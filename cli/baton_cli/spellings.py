"""Brings the many ways to write a flag down to one: underscores, bare switches, dotted keys and 32k."""

import json
import re
from collections.abc import Collection
from typing import Any

from baton_shared.misspelling import intended_name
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
            if (switch := flag.replace("--no-", "--", 1)) != flag and switch in switches and value.lower() in TRUTH:
                flag, value = switch, json.dumps(not TRUTH[value.lower()])
            argument = flag + equals + value
        if argument in switches and not (rest and rest[-1].lower() in TRUTH):
            argument += "=true"  # or it would swallow the model's name as its value
        normal.append(argument)
    return normal


def intended_flag(typed: str, flags: Collection[str]) -> str | None:
    """The flag that `typed` misspells, or from which it differs only by a short ending: --max-model-length."""
    for flag in flags:
        shorter, longer = sorted((typed, flag), key=len)
        if longer.startswith(shorter) and len(shorter) >= 0.7 * len(longer):
            return flag
    return intended_name(typed, flags)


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
