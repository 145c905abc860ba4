"""The `baton` command: read the flags, run the command, and report a failed start in one sentence."""

import logging
import os
import sys
from importlib import import_module

from baton_cli.command_line import CommandLine
from baton_cli.commands import COMMANDS
from baton_cli.flags import parse
from baton_shared import lifeline, lossy_output
from baton_shared.errors import STARTUP_EXIT_CODE, StartupError
from baton_shared.logs import set_up_logs
from baton_shared.settings.catalog import CatalogSettings
from baton_shared.settings.declare import read
from baton_shared.settings.links import LinkSettings
from baton_shared.settings.logs import LogSettings
from baton_shared.settings.model import ModelSettings

log = logging.getLogger(__name__)

INTERRUPTED_EXIT_CODE = 130
BROKEN_PIPE_EXIT_CODE = 141  # as if by SIGPIPE, which Python ignores


def main() -> None:
    try:
        try:
            _run(sys.argv[1:])
        finally:
            print(end="", flush=True)
    except StartupError as error:
        if not lifeline.tell_refusal(str(error)):
            print(f"baton: {error}", file=sys.stderr)
        sys.exit(STARTUP_EXIT_CODE)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_EXIT_CODE)
    except BrokenPipeError:  # as in `baton status --json | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit would flush and fail again
        sys.exit(BROKEN_PIPE_EXIT_CODE)


def _run(arguments: list[str]) -> None:
    lifeline.hold()
    invocation = parse(arguments, os.environ)
    name = invocation.command
    if name == "serve":
        CommandLine.remember(arguments, invocation)
    os.environ.update(invocation.variables)
    command = COMMANDS[name]
    for group in command.groups:
        read(group)  # A bad value is refused now, and not by a worker that has already loaded its weights.
    checks_the_device = name == "check" and "BATON_DEVICE" in invocation.variables
    finds_its_models = CatalogSettings in command.groups
    if command.positional == "model" and not (read(ModelSettings).model or checks_the_device or finds_its_models):
        raise StartupError(f"Name a model, as in `baton {name} HuggingFaceTB/SmolLM2-360M-Instruct`.")
    if LinkSettings in command.groups:  # It is a server or one of its services, which no stuck log may hold up.
        lossy_output.protect("stdout", "stderr")
    set_up_logs(name, read(LogSettings))
    for notice in invocation.notices:
        log.warning("%s", notice)
    if invocation.shows_secret:
        # Every user of a machine can read a command line. The settings are all in the environment by now.
        lossy_output.flush()
        os.execv(sys.executable, [sys.executable, "-P", "-m", "baton_cli", name])
    import_module(command.module).run()
