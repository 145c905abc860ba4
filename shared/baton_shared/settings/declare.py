"""Declares a setting, and reads a group of them from the environment or writes it there."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from baton_shared.errors import StartupError

Group = TypeVar("Group")

TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
# What `$(cat FILE)` leaves around a key: white space, and the BOM of UTF-8 or the two bytes of UTF-16's.
SECRET_PADDING = " \t\r\n\ufeff\udcfe\udcff"


def setting(
    default: Any,
    help: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    flags: tuple[str, ...] = (),
    variables: tuple[str, ...] = (),
    secret: bool = False,
    bare: str | None = None,
) -> Any:
    """A field of a settings group.

    `flags` and `variables` are other servers' names for it, and `bare` is what the flag means with no value.
    """
    details = {"help": help, "minimum": minimum, "maximum": maximum, "other_flags": flags, "other_variables": variables}
    return dataclasses.field(default=default, repr=not secret, metadata=details | {"secret": secret, "bare": bare})


@dataclass(frozen=True)
class Setting:
    name: str
    kind: Any  # bool, int, float, str, a Literal, tuple[str, ...] or a dict given as JSON; never optional
    default: Any
    help: str
    minimum: float | None
    maximum: float | None
    other_flags: tuple[str, ...]
    other_variables: tuple[str, ...]
    secret: bool
    bare: str | None

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "BATON_" + self.name.upper()

    @property
    def variables(self) -> tuple[str, ...]:
        """Every variable that it is read from, in order of precedence."""
        return (self.variable, *self.other_variables)

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    @property
    def is_list(self) -> bool:
        return get_origin(self.kind) is tuple

    @property
    def shown_default(self) -> str:
        """As it would be typed; empty if there is none."""
        if isinstance(self.default, tuple):
            return " ".join(self.default)
        if isinstance(self.default, bool):
            return str(self.default).lower()
        return "" if self.default is None else str(self.default).removesuffix(".0")

    def parse(self, text: str) -> Any:
        try:
            value = _clean_secret(self._convert(_clean_secret(text))) if self.secret else self._convert(text)
            if self.minimum is not None and not value >= self.minimum:
                raise ValueError(f"it must be at least {self.minimum}")
            if self.maximum is not None and not value <= self.maximum:
                raise ValueError(f"it must be at most {self.maximum}")
        except (ValueError, msgspec.MsgspecError) as error:
            shown = "that value" if self.secret else repr(text)
            raise StartupError(f"{self.flag} ({self.variable}) cannot be {shown}: {error}.") from None
        return value

    def _convert(self, text: str) -> Any:
        if self.kind is bool:
            if text.lower() not in TRUTH:
                raise ValueError("it must be true or false")
            return TRUTH[text.lower()]
        if self.kind in (int, float):
            try:
                return self.kind(text)
            except ValueError:
                raise ValueError("it must be a whole number" if self.kind is int else "it must be a number") from None
        if self.choices and text not in self.choices:
            raise ValueError(f"it must be one of {', '.join(self.choices)}")
        if self.is_list:
            items = msgspec.json.decode(text, type=self.kind) if text.startswith("[") else re.findall(r"[^,\s]+", text)
            return tuple(items)
        if get_origin(self.kind) is dict:
            return msgspec.json.decode(text, type=self.kind)
        return text


def _clean_secret(value: Any) -> Any:
    cleaned = tuple(map(_clean_secret, value)) if isinstance(value, tuple) else value.strip(SECRET_PADDING)
    if not cleaned:
        raise ValueError("it holds no key. Is the variable that should hold one set?")
    return cleaned


def settings_of(group: type[Any]) -> list[Setting]:
    return [Setting(f.name, _required(f.type), f.default, **f.metadata) for f in dataclasses.fields(group)]


def _required(kind: Any) -> Any:
    if get_origin(kind) in (Union, UnionType):
        return next(option for option in get_args(kind) if option is not NoneType)
    return kind


def read(group: type[Group], environment: Mapping[str, str] = os.environ) -> Group:
    """An empty variable counts as unset, since compose passes on the unset ones that way."""
    values = {}
    for declared in settings_of(group):
        for variable in declared.variables:
            if text := environment.get(variable):
                values[declared.name] = declared.parse(text)
                break
    return group(**values)


def write(values: Any, environment: MutableMapping[str, str]) -> None:
    """The inverse of `read`: afterwards, `read(type(values), environment) == values`."""
    for declared in settings_of(type(values)):
        value = getattr(values, declared.name)
        if value == declared.default:
            for variable in declared.variables:
                environment.pop(variable, None)
        else:
            environment[declared.variable] = value if isinstance(value, str) else json.dumps(value)
