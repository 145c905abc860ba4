"""Declares a setting, and reads a group of them from the environment."""

import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from baton_shared.errors import StartupError

Group = TypeVar("Group")

TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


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
            value = self._convert(text)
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
                raise ValueError(f"it must be a {'whole ' * (self.kind is int)}number") from None
        if self.choices and text not in self.choices:
            raise ValueError(f"it must be one of {', '.join(self.choices)}")
        if self.is_list and not text.startswith("["):
            return tuple(re.findall(r"[^,\s]+", text))
        if self.is_list or get_origin(self.kind) is dict:
            return msgspec.json.decode(text, type=self.kind)
        return text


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
        for variable in (declared.variable, *declared.other_variables):
            if text := environment.get(variable):
                values[declared.name] = declared.parse(text)
                break
    return group(**values)
