"""Makes the command line from the declared settings, and turns what was typed into their variables."""

import argparse
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any, NoReturn, get_origin

import msgspec

from baton_cli import foreign_flags
from baton_cli.commands import COMMANDS
from baton_cli.config_file import read_config
from baton_cli.help import command_help, overview
from baton_cli.spellings import counts, intended_flag, merge, normalise, whole_number
from baton_shared.errors import StartupError
from baton_shared.settings.declare import Setting, settings_of
from baton_shared.settings.model import ModelSettings

OLLAMA_COMMANDS = {
    "run": "`baton serve MODEL`, and then `baton chat`",
    "ps": "`baton status`",
    "show": "`baton check MODEL`",
}


@dataclass
class Invocation:
    command: str
    variables: dict[str, str] = field(default_factory=dict)  # to set; an empty one counts as unset
    notices: list[str] = field(default_factory=list)
    config: str | None = None  # the --config file
    shows_secret: bool = False  # the command line holds one


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, explain: Callable[[], str]) -> None:
        super().__init__(prog, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        self._explain = explain

    def format_help(self) -> str:
        return self._explain()

    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}. See `{self.prog} --help`.")


def parse(arguments: list[str], environment: Mapping[str, str]) -> Invocation:
    """Flags win over a --config file, that over BATON_ variables, and those over TGI's."""
    name, arguments = _find_command(arguments, environment)
    invocation = Invocation(name)
    flags = CommandFlags(name, invocation.notices)
    typed, invocation.config = flags.read(arguments)
    invocation.shows_secret = any(flags.settings[setting].secret for setting in typed)
    invocation.shows_secret |= any(each.replace("_", "-").startswith(foreign_flags.SECRET_FLAGS) for each in arguments)
    values = merge(flags.read_file(invocation.config), typed) if invocation.config else typed
    if flags.takes_foreign:
        variables = _tgi_variables(arguments, environment, flags)
        inherited, _ = flags.read([f"{_flag_of(variable)}={environment[variable]}" for variable in variables])
        values = merge({key: it for key, it in inherited.items() if not environment.get(_variable_of(key))}, values)
        if variables:
            invocation.notices.append(f"Read TGI's variables {', '.join(variables)}.")
            invocation.variables = dict.fromkeys(variables, "")  # so that no worker reads them again
    invocation.variables |= flags.variables
    for setting, value in values.items():
        invocation.variables[_variable_of(setting)] = value if isinstance(value, str) else json.dumps(value)
    return invocation


def _find_command(arguments: list[str], environment: Mapping[str, str]) -> tuple[str, list[str]]:
    if arguments and arguments[0] in COMMANDS:
        return arguments[0], arguments[1:]
    # TGI's launcher and vLLM's image take flags with no command before them.
    only_flags = arguments[0].startswith("-") if arguments else bool(environment.get("MODEL_ID"))
    if not only_flags or {"-h", "--help", "-V", "--version"} & set(arguments[:1]):
        _explain_commands(arguments)
    return "serve", arguments


def _explain_commands(arguments: list[str]) -> NoReturn:
    if arguments and arguments[0] in OLLAMA_COMMANDS:
        raise StartupError(f"There is no `baton {arguments[0]}`. Use {OLLAMA_COMMANDS[arguments[0]]}.")
    parser = Parser("baton", overview)
    parser.add_argument("-V", "--version", action="version", version=f"baton {version('baton-llm')}")
    parser.add_argument("COMMAND", choices=COMMANDS)
    parser.parse_args(arguments[:1] or ["--help"])
    parser.error("Name a command")


def _tgi_variables(arguments: list[str], environment: Mapping[str, str], flags: "CommandFlags") -> list[str]:
    names = foreign_flags.TGI_VARIABLES.split()
    if environment.get("MODEL_ID") or any(each.startswith(("--model-id", "--model_id")) for each in arguments):
        names += foreign_flags.COMMON_TGI_VARIABLES.split()
    return [name for name in names if environment.get(name) and _flag_of(name) in flags.known]


def _flag_of(name: str) -> str:
    return "--" + name.lower().replace("_", "-")


def _variable_of(name: str) -> str:
    return f"BATON_{name.upper()}"


class CommandFlags:
    """One command's flags: those of its settings, and for a service also vLLM's and TGI's."""

    def __init__(self, name: str, notices: list[str]) -> None:
        self._command = command = COMMANDS[name]
        self.settings = {setting.name: setting for group in command.groups for setting in settings_of(group)}
        self.known: dict[str, Setting | None] = {}  # every flag, with its setting unless it is another server's
        self.variables: dict[str, str] = {}  # that foreign flags stand for; the first to be read wins
        self.takes_foreign = ModelSettings in command.groups
        self._notices = notices
        self._switches: set[str] = set()
        self._foreign: dict[str, foreign_flags.Translator] = {}
        self._parser = Parser(f"baton {name}", partial(command_help, name, command))
        self._declare_settings()
        if self.takes_foreign:
            self._declare_foreign()

    def read(self, arguments: list[str]) -> tuple[dict[str, Any], str | None]:
        """(the values by setting, the --config file)."""
        namespace, unknown = self._parser.parse_known_args(normalise(arguments, self._switches))
        if unknown:
            self._refuse(unknown[0].partition("=")[0])
        given = vars(namespace)
        config, positional = given.pop("config", None), given.pop("positional", None)
        values: dict[str, Any] = {}
        for flag, translate in self._foreign.items():
            if flag in given:
                values = merge(values, self._translate(flag, translate, given.pop(flag)))
        values = merge(values, given)
        if values.get("speculative_model") == "[ngram]":  # as older versions of vLLM spell it
            del values["speculative_model"]
            values.setdefault("speculative_ngram", 8)
        if positional and "models" in self.settings:
            positional, *others = positional
            if others:
                values["models"] = [*others, *values.get("models", [])]
        if positional and (name := self._command.positional) and values.setdefault(name, positional) != positional:
            raise StartupError(f"Both {positional} and {values[name]} were given as the {name}.")
        return {name: self._convert_spelling(self.settings[name], value) for name, value in values.items()}, config

    def read_file(self, path: str) -> dict[str, Any]:
        """The values by setting. Each entry under `models:` is read as a command line of its own."""
        arguments, entries = read_config(path, self.known)
        return self.read(arguments)[0] | ({"models": [self.read(entry)[0] for entry in entries]} if entries else {})

    def _translate(self, flag: str, translate: foreign_flags.Translator, value: str) -> dict[str, Any]:
        try:
            translation = translate(value)
        except (ValueError, TypeError) as error:
            raise StartupError(f"{flag} {value} is not supported: {error}.") from None
        self.variables = translation.variables | self.variables
        self._notices += [f"`{key}` in {flag} has no effect." for key in translation.unread_keys]
        if translation.no_effect:
            self._notices.append(f"{flag} has no effect: {translation.no_effect}.")
        elif not translation.settings.keys() <= self.settings.keys():
            self._notices.append(f"{flag} has no effect on `{self._parser.prog}`.")
        return {name: value for name, value in translation.settings.items() if name in self.settings}

    def _convert_spelling(self, setting: Setting, value: Any) -> Any:
        if isinstance(value, list) and len(value) == 1:
            with suppress(msgspec.MsgspecError):  # --allowed-origins '["a", "b"]'
                return msgspec.json.decode(value[0], type=list[str | dict[str, Any]])
        if not isinstance(value, str):
            return value
        if (nearest := foreign_flags.VALUES.get(setting.name, {}).get(value)) is not None:
            self._notices.append(f"{setting.flag} {value} is taken as {nearest or 'the default'}.")
            return nearest
        # No shell has expanded a ~ after = or in a config file. The model keeps it, as that is its name for clients.
        if value.startswith("~/") and self.takes_foreign and setting.name != "model" and not setting.secret:
            return os.path.expanduser(value)  # noqa: PTH111 (a Path would also rewrite the rest)
        if setting.kind == dict[str, int]:
            return counts(value)
        return whole_number(value) if setting.kind is int else value

    def _refuse(self, argument: str) -> NoReturn:
        if not argument.startswith("-"):  # It is not quoted, as it may be the rest of a secret.
            self._parser.error(f"There is a value that belongs to no flag. {self._command.stray_advice}".rstrip(". "))
        if argument == "--models":  # which may be a --config file's `models:`
            raise StartupError(f"`{self._parser.prog}` takes one model at a time, and not a list of `models`.")
        if argument in ("--host", "--port") and "--url" in self.known:
            raise StartupError(f"`{self._parser.prog}` does not take {argument}. Give the server's address as --url.")
        nearest = intended_flag(argument, self.known)
        advice = f"Did you mean {nearest}?" if nearest else f"See `{self._parser.prog} --help`."
        raise StartupError(f"`{self._parser.prog}` does not take {argument}. {advice}")

    def _declare_settings(self) -> None:
        if positional := self._command.positional:
            takes_several = self.settings[positional].is_list or "models" in self.settings
            self._parser.add_argument("positional", nargs="*" if takes_several else "?")
        for setting in self.settings.values():
            names = [setting.flag, *setting.other_flags]
            self._parser.add_argument(*names, dest=setting.name, **_arity(setting))
            self.known |= dict.fromkeys(names, setting)
            if setting.kind is bool:
                self._declare_switch(names, setting.name)

    def _declare_foreign(self) -> None:
        self._parser.add_argument("--config")
        self.known["--config"] = None
        for table in (foreign_flags.SWITCHES, foreign_flags.VALUED):
            rows = {flag: translate for flags, translate in table.items() for flag in flags.split()}
            for flag in [flag for flag in rows if flag not in self.known]:
                self._parser.add_argument(flag, dest=flag, **_optional_value(foreign_flags.BARE_VALUES.get(flag)))
                self._foreign[flag] = rows[flag]
                self.known[flag] = None
                if table is foreign_flags.SWITCHES:
                    self._declare_switch([flag], flag)

    def _declare_switch(self, flags: list[str], dest: str) -> None:
        self._switches.update(flags)
        self._parser.add_argument(f"--no-{flags[0].lstrip('-')}", dest=dest, action="store_const", const="false")


class MergeObjects(argparse.Action):
    """Several JSON objects for one flag make one object."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        with suppress(ValueError):  # The setting itself says what is wrong with the text.
            value = merge(getattr(namespace, self.dest, None), json.loads(value))
        setattr(namespace, self.dest, value)


def _arity(setting: Setting) -> dict[str, Any]:
    if setting.is_list:
        return {"action": "extend", "nargs": "+"}
    if get_origin(setting.kind) is dict:
        return {"action": MergeObjects}
    return _optional_value("true" if setting.kind is bool else setting.bare)


def _optional_value(bare: str | None) -> dict[str, Any]:
    return {"nargs": "?", "const": bare} if bare else {}
