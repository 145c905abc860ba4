"""Remembers how `baton serve` was started, so that a reload can read its flags and its --config file again."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from baton_cli.flags import Invocation, parse
from baton_shared.errors import StartupError

VARIABLE = "BATON_COMMAND_LINE"  # It outlives the `exec` that hides a secret flag.


@dataclass(frozen=True)
class CommandLine:
    arguments: list[str]
    config: str | None
    replaced: Mapping[str, str | None]  # what the variables held before the flags were written to them

    @staticmethod
    def remember(arguments: list[str], invocation: Invocation) -> None:
        replaced = {name: os.environ.get(name) for name in invocation.variables}
        os.environ.setdefault(VARIABLE, json.dumps([arguments, invocation.config, replaced]))

    @classmethod
    def recall(cls) -> Self:
        """It may hold secrets, so no child inherits it."""
        return cls(*json.loads(os.environ.pop(VARIABLE)))

    def read_again(self) -> dict[str, str]:
        """The environment that the command would run in if it were started now."""
        if self.config and (path := Path(self.config).expanduser()).exists() and not path.is_file():
            raise StartupError(f"--config {self.config} is not a plain file, so it cannot be read again.")
        first = {name: value for name, value in {**os.environ, **self.replaced}.items() if value is not None}
        return first | parse(self.arguments, first).variables
