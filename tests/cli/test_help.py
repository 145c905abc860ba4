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


def help_of(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse([name, "--help"], {})
    return capsys.readouterr().out


def test_help_gives_a_flag_with_its_other_names_values_variable_meaning_and_default_under_its_group(capsys):
    groups = {each.partition("\n")[0]: " ".join(each.split()) for each in help_of("serve", capsys).split("\n\n")}
    assert "--port N BATON_PORT The port to listen on. Default: 8000." in groups["HTTP server"]
    assert "--model, --model-id TEXT BATON_MODEL A Hugging Face Hub name, a folder or a GGUF file." in groups["Model"]
    assert "--tokenizer-mode auto|hf|mistral BATON_TOKENIZER_MODE" in groups["Model"]


def test_the_first_screen_of_serves_help_has_examples_that_parse_and_the_usual_flags(capsys):
    screen = "\n".join(help_of("serve", capsys).splitlines()[:30])
    examples = re.findall(r"^  baton (serve .*)", screen, re.MULTILINE)
    assert examples and all(parse(example.split(), {}).variables["BATON_MODEL"] for example in examples)
    assert "--port" in screen and "--max-model-len" in screen


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_every_setting_of_a_command(name, capsys):
    listed = re.findall(r"^  (--[\w-]+).*  (BATON_\w+)$", help_of(name, capsys), re.MULTILINE)
    assert set(listed) == {(each.flag, each.variable) for group in COMMANDS[name].groups for each in settings_of(group)}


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
    page = Path(__file__).parents[2] / "docs/reference/settings.md"
    assert page.read_text() == reference.render(), "Run `python -m baton_cli.reference > docs/reference/settings.md`."
