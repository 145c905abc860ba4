"""Makes the command line from the declared settings, and turns what was typed into their variables."""

import argparse
import json
from difflib import get_close_matches
from functools import partial
from importlib.metadata import version
from typing import Any, NoReturn

from baton_cli.commands import COMMANDS, Command
from baton_shared.errors import StartupError
from baton_shared.settings.declare import TRUTH, Setting, settings_of


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}. See `{self.prog} --help`.")


def parse(arguments: list[str]) -> tuple[str, dict[str, str]]:
    """(the command's name, the variables that its flags set)."""
    parser = Parser(prog="baton", description="An LLM inference server that never drops a request.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"baton {version('baton-llm')}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    flags = {}
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.help, description=command.help, allow_abbrev=False)
        flags[name] = _declare(subparser, command)
    if not arguments:
        parser.print_help()
        parser.exit()
    namespace, unknown = parser.parse_known_args(_normalise(arguments))
    values = vars(namespace)
    name = values.pop("command")
    if unknown:
        _refuse(unknown[0].partition("=")[0], name, flags.get(name, []))
    variables = {key: json.dumps(value) if isinstance(value, list) else value for key, value in values.items()}
    if (positional := variables.pop("positional", None)) not in (None, "[]"):
        variable = f"BATON_{COMMANDS[name].positional}".upper()
        if variables.setdefault(variable, positional) != positional:
            raise StartupError(
                f"Both {positional} and {variables[variable]} were given as the {COMMANDS[name].positional}."
            )
    return name, variables


def _normalise(arguments: list[str]) -> list[str]:
    """Take underscores for dashes, and keep a switch from swallowing the model's name as its value."""
    groups = {group for command in COMMANDS.values() for group in command.groups}
    switches = {flag for g in groups for x in settings_of(g) if x.kind is bool for flag in (x.flag, *x.other_flags)}
    normal = []
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=True):
        flag, equals, value = argument.partition("=")
        if flag.startswith("--"):
            argument = flag.replace("_", "-") + equals + value
        normal.append(f"{argument}=true" if argument in switches and following.lower() not in TRUTH else argument)
    return normal


def _refuse(argument: str, name: str | None, flags: list[str]) -> NoReturn:
    command = f"baton {name}" if name else "baton"
    nearest = get_close_matches(argument, flags, n=1) if argument.startswith("-") else []
    advice = f"Did you mean {nearest[0]}?" if nearest else f"See `{command} --help`."
    raise StartupError(f"`{command}` does not take {argument}. {advice}")


def _declare(parser: argparse.ArgumentParser, command: Command) -> list[str]:
    flags = []
    if command.positional:
        metavar = command.positional.upper()
        is_list = any(x.name == command.positional and x.is_list for g in command.groups for x in settings_of(g))
        same = f"The same as --{command.positional}."
        parser.add_argument("positional", nargs="*" if is_list else "?", metavar=metavar, help=same)
        parser.usage = f"%(prog)s {metavar} [flags]"
    for group in dict.fromkeys(command.groups):
        section = parser.add_argument_group(group.__doc__)
        for setting in settings_of(group):
            names = [setting.flag, *setting.other_flags]
            flags += names
            add = partial(section.add_argument, dest=setting.variable, default=argparse.SUPPRESS)
            add(*names, metavar=_metavar(setting), help=_help(setting), **_arity(setting))
            if setting.kind is bool:
                add(f"--no-{setting.flag[2:]}", action="store_const", const="false", help=argparse.SUPPRESS)
    return flags


def _arity(setting: Setting) -> dict[str, Any]:
    if setting.is_list:
        return {"action": "extend", "nargs": "+"}
    bare = "true" if setting.kind is bool else setting.bare
    return {"nargs": "?", "const": bare} if bare else {}


def _metavar(setting: Setting) -> str:
    if setting.choices:
        return "{" + ",".join(setting.choices) + "}"
    return {bool: "BOOL", int: "N", float: "X"}.get(setting.kind, "VALUE")


def _help(setting: Setting) -> str:
    default = " ".join(setting.default) if isinstance(setting.default, tuple) else setting.default
    shown = "" if default in (None, "") else f"default: {str(default).lower() if setting.kind is bool else default}; "
    return f"{setting.help} ({shown}{setting.variable})".replace("%", "%%")
