"""All the settings of `baton serve` as one value, and the environment in which a child process finds them."""

import os
from collections.abc import Mapping
from typing import Any, Self, TypeVar

from baton_cli.commands import COMMANDS
from baton_shared.settings.declare import read, write

Group = TypeVar("Group")


class ServerSettings:
    """By group. A group that is not given has its defaults."""

    def __init__(self, *groups: Any, environment: Mapping[str, str] = os.environ) -> None:
        self._groups = {group: group() for group in COMMANDS["serve"].groups} | {type(each): each for each in groups}
        self._environment = environment

    @classmethod
    def read(cls, environment: Mapping[str, str] = os.environ) -> Self:
        return cls(*(read(group, environment) for group in COMMANDS["serve"].groups), environment=environment)

    def __getitem__(self, group: type[Group]) -> Group:
        values: Group = self._groups[group]
        return values

    def replace(self, *groups: Any) -> Self:
        return type(self)(*self._groups.values(), *groups, environment=self._environment)

    def to_environment(self) -> dict[str, str]:
        """The one that they were read from, changed so that a child reads exactly these settings from it."""
        environment = dict(self._environment)
        for values in self._groups.values():
            write(values, environment)
        return environment
