"""Reads --keys-file: named keys, each with its limits and rights. No message quotes a value, which may be a key."""

import hashlib
import unicodedata
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta, Struct

from baton_shared.errors import StartupError
from baton_shared.misspelling import intended_name
from baton_shared.model.text import open_text
from baton_shared.settings.declare import TRUTH
from baton_shared.yaml_errors import describe_yaml_error

MAX_KEYS = 10_000
MAX_FILE_CHARACTERS = 8 << 20
FORMAT_VERSION = "1"
EXAMPLE = "keys: [{name: search, key: sk-example}]"

Name = Annotated[str, Meta(pattern=r"\A[\w.@+-]{1,64}\Z")]
Limit = Annotated[int, Meta(ge=1, le=10**12)]
LIMIT_RULE = "a whole number of at least 1; leave it out for no limit"
NAME_RULE = "1 to 64 letters, digits or any of . _ @ + -"
RULES = {
    "name": NAME_RULE,
    "key": "visible ASCII characters with no space, and not a ${VARIABLE}, since this file is not expanded",
    "key_sha256": "the 64 hexadecimal digits that `printf %s KEY | sha256sum` prints",
    "requests_per_minute": LIMIT_RULE,
    "tokens_per_minute": LIMIT_RULE,
    "max_concurrent_requests": LIMIT_RULE,
    "weight": "a number from 0.001 to 1000",
    "models": "a list of names, such as [one, two]",
    "admin": "true or false",
    "metrics": "true or false",
    "cache_group": NAME_RULE,
}


class NamedKey(Struct, frozen=True, kw_only=True):
    name: Name
    key_sha256: Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{64}\Z")]
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    max_concurrent_requests: Limit | None = None
    weight: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    models: frozenset[str] | None = None  # None allows all
    admin: bool = False
    metrics: bool = False  # It sees every key's and model's series, as an admin does.
    cache_group: Name | None = None  # Keys share cached prefixes only if they name the same group.


FIELD_TYPES = {field.name: field.type for field in msgspec.structs.fields(NamedKey)} | {
    "key": Annotated[str, Meta(pattern=r"\A(?!\$\{)[!-~]{1,4096}\Z")]
}


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


class KeysFile:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self._text: str | None = None

    def read_if_changed(self) -> list[NamedKey] | None:
        """Raises `StartupError` if it is broken. The text is compared, since a mounted file may keep its times."""
        previous, self._text = self._text, None  # A file that comes back after it was missing counts as changed.
        with open_text(self.path) as file:
            text = self._text = file.read(MAX_FILE_CHARACTERS + 1)
        if text == previous:
            return None
        try:
            return _parse(text)
        except yaml.YAMLError as error:
            raise StartupError(f"--keys-file {self.path} is not YAML: {describe_yaml_error(error, text)}.") from None
        except (ValueError, RecursionError) as error:
            raise StartupError(f"--keys-file {self.path}: {error}.") from None


def _parse(text: str) -> list[NamedKey]:
    """Every value is taken as it was typed, since YAML's own types would read the key 0123 as a number."""
    if len(text) > MAX_FILE_CHARACTERS:
        raise ValueError(f"it is larger than {MAX_FILE_CHARACTERS >> 20} MiB")
    root = yaml.compose(text, yaml.BaseLoader)
    top = _fields(root, {"keys", "version"}) if isinstance(root, yaml.MappingNode) else {}
    entries = top.get("keys")
    if entries is None or not (isinstance(entries, yaml.SequenceNode) or entries.value == ""):  # the last key deleted
        raise ValueError(f"it must hold a list, as in `{EXAMPLE}`. `keys: []` lets nobody in")
    if "version" in top and top["version"].value != FORMAT_VERSION:
        raise ValueError(f"this Baton reads only version {FORMAT_VERSION} of the format")
    if len(entries.value) > MAX_KEYS:
        raise ValueError(f"it may hold {MAX_KEYS:,} keys")
    keys, lines = [], dict[tuple[str, str], int]()
    for node in entries.value:
        keys.append(key := _read_key(node))
        for what, value in (("name", key.name), ("key", key.key_sha256.lower())):
            if (what, value) in lines:
                raise ValueError(f"the entries in lines {lines[what, value]} and {_line(node)} have the same {what}")
            lines[what, value] = _line(node)
    return keys


def _read_key(node: yaml.Node) -> NamedKey:
    if not isinstance(node, yaml.MappingNode):
        raise ValueError(f"the entry in line {_line(node)} must have fields, as in `{EXAMPLE}`")
    values = {name: _read_value(name, value) for name, value in _fields(node, set(RULES)).items()}
    if "name" not in values or ("key" in values) == ("key_sha256" in values):
        raise ValueError(f"the entry in line {_line(node)} needs a name, and either key or key_sha256")
    if "key" in values:
        values["key_sha256"] = key_digest(values.pop("key")).hex()
    return NamedKey(**values)


def _read_value(name: str, node: yaml.Node) -> Any:
    value = [item.value for item in node.value] if isinstance(node, yaml.SequenceNode) else node.value
    if name in ("name", "cache_group") and isinstance(value, str):
        value = unicodedata.normalize("NFC", value)
    if name in ("admin", "metrics") and isinstance(value, str):
        value = TRUTH.get(value.lower())
    try:
        converted = msgspec.convert(value, FIELD_TYPES[name], strict=False)
    except msgspec.ValidationError:
        converted = None
    if converted is None or value in ("null", "~"):
        raise ValueError(f"{name} in line {_line(node)} must be {RULES[name]}")
    return converted


def _fields(node: yaml.MappingNode, known: set[str]) -> dict[str, yaml.Node]:
    fields: dict[str, yaml.Node] = {}
    for name_node, value in node.value:
        name, line = str(name_node.value), _line(name_node)
        if name not in known:
            intended = intended_name(name, known)
            advice = f"Write {intended}" if intended else f"The fields are {', '.join(sorted(known))}"
            raise ValueError(f"line {line} has an unknown field. {advice}")
        if name in fields:
            raise ValueError(f"line {line} sets {name} a second time. Each key's entry starts with a dash")
        fields[name] = value
    return fields


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
