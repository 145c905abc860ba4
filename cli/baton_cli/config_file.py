"""Turns a --config file into the flags that it stands for.

A value is taken as it was typed, since YAML's own types would read 0123456 as an octal number and 3.10 as 3.1.
No message quotes a value, which may be a key.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from baton_shared.errors import StartupError
from baton_shared.model.text import open_text
from baton_shared.settings.declare import Setting
from baton_shared.yaml_errors import describe_yaml_error

NULL = "tag:yaml.org,2002:null"
SHELL_VARIABLE = re.compile(r"\$\{[A-Za-z_]\w*(:?[-?][^}]*)?\}|^\$[A-Z_][A-Z0-9_]*$")


class _Loader(yaml.SafeLoader):
    """Inside a JSON object's value, types do count, and PyYAML by itself takes 1e6 for text."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d+$"), "-0123456789")


def read_config(path: str, flags: Mapping[str, Setting | None]) -> tuple[list[str], list[list[str]]]:
    """The file's own flags, and those of each entry under `models:`.

    `flags` are those that the command takes, each with its setting if it is one of Baton's own.
    """
    with open_text(Path(path).expanduser()) as file:
        text = file.read()
    try:
        root = yaml.compose(text, _Loader)
    except yaml.YAMLError as error:
        raise StartupError(f"--config {path} is not YAML: {describe_yaml_error(error, text)}.") from None
    if root is None or root.tag == NULL:
        return [], []
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"--config {path} must map the names of flags to their values.")
    entries: list[list[str]] = []
    return _arguments(root, path, flags, entries), entries


def _arguments(
    mapping: yaml.MappingNode, path: str, flags: Mapping[str, Setting | None], entries: list[list[str]] | None
) -> list[str]:
    """Adds each model's flags to `entries`, which is None within such an entry."""
    arguments, lines = [], dict[str, int]()
    for key, node in mapping.value:
        name, line = str(key.value).replace("_", "-").lstrip("-"), key.start_mark.line + 1
        flag = f"-{name}" if f"-{name}" in flags else f"--{name}"
        if name == "name" and entries is None:
            flag = "--served-model-name"
        setting = flags.get(flag)
        try:
            if (same := setting.flag if setting else flag) in lines:
                raise ValueError(f"is also set in line {lines[same]}. Keep one, or write a list as [one, two]")
            lines[same] = line
            if setting and flag == "--models" and entries is not None and isinstance(node, yaml.SequenceNode):
                entries += [
                    _arguments(item, path, flags, None)
                    if isinstance(item, yaml.MappingNode)
                    else [f"--model={value}" for value in _values(item, flags["--model"])]
                    for item in node.value
                ]
            elif flag == "--models" and isinstance(node, yaml.MappingNode):
                raise ValueError("must be a list. Start each entry with `- model:`")
            else:
                arguments += [f"{flag}={value}" for value in _values(node, setting)]
        except ValueError as error:
            raise StartupError(f"--config {path}, line {line}: {name} {error}.") from None
    return arguments


def _values(node: yaml.Node, setting: Setting | None) -> list[str]:
    if setting and setting.secret and not node.value:
        raise ValueError("is empty. Fill it in, or remove the line to do without")
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    values = [_text(item) for item in items if item.tag != NULL]
    is_template = setting is not None and setting.name == "chat_template"
    if not is_template and any(map(SHELL_VARIABLE.search, values)):
        advice = f"Remove the line and set {setting.variable}" if setting else "Write the value itself"
        raise ValueError(f"names a variable, and this file is not expanded. {advice}")
    if setting and setting.is_list and isinstance(node, yaml.ScalarNode) and values:
        return _split_list(values[0])
    return values


def _text(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    try:
        return json.dumps(_Loader("").construct_document(node), default=str)
    except (yaml.YAMLError, ValueError, TypeError):
        raise ValueError("cannot be read as JSON. Put dates and tags in it in quotes") from None


def _split_list(text: str) -> list[str]:
    """Commas separate the values, as they do in a variable. A space may as well be part of one, such as NAME=PATH."""
    if text.startswith(("[", "{")):
        return [text]
    values = [value.strip() for value in text.split(",")]
    if any(len(value.split()) > 1 and value.count("=") != 1 for value in values):
        raise ValueError('has a space. Write [one, two] for several values, or ["one two"] for a single one')
    return [value for value in values if value] or [text]
