"""The help and the settings reference say what the code declares, and the help loads nothing heavy."""

import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from baton_cli import reference
from baton_cli.commands import COMMANDS
from baton_cli.flags import parse
from baton_shared.settings.declare import settings_of

HEAVY = {"aiohttp", "huggingface_hub", "numba", "numpy", "rich", "torch", "transformers", "zmq"}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_gives_every_flag_with_its_default_and_variable_under_its_group(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse([name, "--help"], {})
    sections = {each.partition("\n")[0]: " ".join(each.split()) for each in capsys.readouterr().out.split("\n\n")}
    for group in COMMANDS[name].groups:
        for setting in settings_of(group):
            default = f" Default: {setting.shown_default}." * bool(setting.shown_default)
            assert setting.flag in sections[group.__doc__]
            assert f"{setting.variable} {setting.help}{default}" in sections[group.__doc__]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [("--help", list(COMMANDS)), ("batch -h", ["--output-file"]), ("--version", ["baton", version("baton-llm")])],
)
def test_help_and_version_import_nothing_heavy(arguments, words):
    command = [sys.executable, "-X", "importtime", "-m", "baton_cli", *arguments.split()]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert set(words) <= set(re.split(r"[\s,]+", ended.stdout))
    assert not HEAVY & set(re.findall(r"\| +(\w+)", ended.stderr))


def test_the_settings_reference_matches_the_code():
    page = Path(__file__).parents[2] / "docs/settings.md"
    assert page.read_text() == reference.render(), "Run `python -m baton_cli.reference > docs/settings.md`."
