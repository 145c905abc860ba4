"""Lays out `baton --help` and each command's own."""

import os
import shutil
import sys
import textwrap
from typing import get_origin

from baton_cli.commands import COMMANDS, Command
from baton_shared.settings.catalog import CatalogSettings
from baton_shared.settings.declare import Setting, settings_of
from baton_shared.settings.model import ModelSettings

MAX_WIDTH = 100
PLACEHOLDERS = {bool: "", int: "N", float: "X", str: "TEXT", tuple: "TEXT...", dict: "JSON"}


def overview() -> str:
    own = [name for name, command in COMMANDS.items() if command.module.startswith("baton_cli.")]
    services = [name for name in COMMANDS if name not in own]
    lines = ["An LLM inference server that never drops a request.", "", f"{_bold('Usage:')} baton COMMAND [flags]"]
    lines += ["", _bold("Start with"), *_examples("serve", COMMANDS["serve"].examples[:1])]
    for title, names in (("Commands", own), ("One service at a time, for compose and Kubernetes", services)):
        lines += ["", _bold(title), *(_wrap(COMMANDS[name].help, f"  {name:<12}") for name in names)]
    lines += ["", "`baton COMMAND --help` lists a command's flags. `baton --version` gives the version."]
    return "\n".join(lines) + "\n"


def command_help(name: str, command: Command) -> str:
    positional = "[MODEL...]" if CatalogSettings in command.groups else (command.positional or "").upper()
    usage = " ".join(filter(None, ["baton", name, positional, "[flags]"]))
    rules = "Each flag has a variable, shown beside it. --no-FLAG turns a switch off."
    if ModelSettings in command.groups:
        rules += " --config FILE reads flags from YAML. vLLM's and TGI's flags are understood too."
    lines = [_wrap(command.help), "", f"{_bold('Usage:')} {usage}"]
    if command.examples:
        lines += ["", _bold("Examples"), *_examples(name, command.examples)]
    if command.most_used:
        by_flag = {setting.flag: setting for group in command.groups for setting in settings_of(group)}
        lines += ["", _bold("Most used"), *(_describe(by_flag[flag]) for flag in command.most_used)]
    lines += ["", _wrap(rules)]
    for group in dict.fromkeys(command.groups):
        lines += ["", _bold(group.__doc__ or ""), *map(_describe, settings_of(group))]
    return "\n".join(lines) + "\n"


def _examples(name: str, examples: tuple[tuple[str, str], ...]) -> list[str]:
    return [f"  {_style(f'# {purpose}', '2')}\n  baton {name} {arguments}" for purpose, arguments in examples]


def _describe(setting: Setting) -> str:
    value = "|".join(setting.choices) or PLACEHOLDERS[get_origin(setting.kind) or setting.kind]
    flags = f"  {', '.join((setting.flag, *setting.other_flags))} {f'[{value}]' if setting.bare else value}".rstrip()
    gap = " " * max(2, _width() - len(flags) - len(setting.variable))
    default = f" Default: {setting.shown_default}." if setting.shown_default else ""
    return f"{_style(flags, '36')}{gap}{_style(setting.variable, '2')}\n{_wrap(setting.help + default, ' ' * 6)}"


def _wrap(text: str, start: str = "") -> str:
    return textwrap.fill(
        text, _width(), initial_indent=start, subsequent_indent=" " * len(start), break_on_hyphens=False
    )


def _width() -> int:
    return max(40, min(MAX_WIDTH, shutil.get_terminal_size((MAX_WIDTH, 24)).columns))


def _bold(text: str) -> str:
    return _style(text, "1")


def _style(text: str, code: str) -> str:
    """Done by hand, since importing rich would take longer than all the rest."""
    return f"\x1b[{code}m{text}\x1b[0m" if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else text
