"""The guides' commands and examples run as they are written, with small models in place of large ones.

A page's blocks run in order, in one folder. A block with a title is a file. A `sh` block that ends with `baton serve`
replaces the page's server. In a `console` block, the lines that start with `$` are run, and the others are their output
on one machine. `pytest -s` prints what each block wrote.
"""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from PIL import Image

from tests.support.checkpoints import SMOL, tiny_checkpoint
from tests.support.gguf_files import WIDE_LLAMA, Kind, converted
from tests.support.groups import random_adapter
from tests.support.media_files import recorded, siren
from tests.support.ports import free_port
from tests.support.stack import PATIENCE, Stack, clean_environment

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {page.stem: page for folder in ("start", "guides") for page in sorted((DOCS / folder).glob("*.md"))}
UNTESTED = ["docker", "kubernetes", "several-gpus"]  # They need Docker, a cluster or GPUs.
TESTED_APART = {
    "coding-agents": "tests/stack/test_coding_agents.py",
    "migrating": "tests/cli/test_flags.py",
    "training": "tests/library/test_trl.py",
}
STAND_INS = {
    "HuggingFaceTB/SmolLM2-1.7B-Instruct-GGUF": "./gguf",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": SMOL,
    "HuggingFaceTB/SmolLM2-360M-Instruct": SMOL,
    "openai/whisper-base": "openai/whisper-tiny",
}
BLOCK = re.compile(r'^```(\w*)(?: title="(.+)")?\n((?:.*\n)*?)```$', re.MULTILINE)
# Where a guide does not show the status, an error from the server must fail the command.
STRICT_SHELL = (
    'curl() { case "$*" in *http_code*) command curl "$@";; *) command curl --fail-with-body "$@";; esac; }\n'
)


@pytest.fixture(scope="module")
def users_folder(tmp_path_factory):
    """Holds the files that the guides take for the reader's own."""
    folder = tmp_path_factory.mktemp("guides")
    model = tiny_checkpoint(folder / "my-model", **WIDE_LLAMA)
    converted(model).quantized([Kind.Q4_K, Kind.Q6_K]).write(folder / "gguf/model-Q4_K_M.gguf")
    for name in ("sql", "poems"):
        random_adapter(SMOL, folder / "adapters" / name)
    Image.new("RGB", (64, 64), "red").save(folder / "photo.png")
    (folder / "talk.wav").write_bytes(recorded(siren(1)))
    return folder


class GuideServer(Stack):
    """Runs a guide's own line in place of the command that a `Stack` builds."""

    def __init__(self, line, port, variables):
        super().__init__([], env=variables, baton=["bash", "-c", f"exec env {line}"], port=port)


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in PAGES if name not in (*UNTESTED, *TESTED_APART)])
def test_a_guide_runs_as_it_is_written(name, users_folder, monkeypatch):
    port, text, names = free_port(), PAGES[name].read_text(), {}
    url = f"http://127.0.0.1:{port}"
    for large, small in (STAND_INS | {"http://127.0.0.1:8000": url}).items():
        text = text.replace(large, small)
    variables = {"BATON_PORT": str(port), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    monkeypatch.chdir(users_folder)

    def run(script):
        # Given an address, `baton batch` would start no server of its own.
        address = {} if "baton batch" in script else {"BATON_URL": url, "BATON_URLS": url}
        command = ["bash", "-e", "-o", "pipefail", "-c", STRICT_SHELL + script]
        ended = subprocess.run(command, env=clean_environment(**variables, **address), timeout=PATIENCE, check=False)
        assert ended.returncode == 0, script

    blocks = BLOCK.findall(text)
    assert blocks
    with ExitStack() as server:
        for language, title, code in blocks:
            *before, last = code.splitlines()
            if title:
                Path(title).write_text(code)
            elif language == "python":
                exec(compile(code, PAGES[name], "exec"), names)
            elif language == "console":
                run("\n".join(re.findall(r"^\$ (.*)", code, re.MULTILINE)))
            elif language == "sh" and "baton serve" in last:
                server.close()
                run("\n".join(before))
                server.enter_context(GuideServer(last, port, variables))
            elif language == "sh":
                run(code)
            else:
                assert language == "text", f"A block of {language} needs a title, or it is never tried."


@pytest.mark.parametrize("name", UNTESTED)
def test_a_guide_that_cannot_run_says_so_before_its_first_command(name):
    assert "**Untested" in PAGES[name].read_text().partition("```")[0]


@pytest.mark.parametrize("name", TESTED_APART)
def test_a_guide_that_is_left_out_here_is_read_by_another_test(name):
    assert f"{name}.md" in (DOCS.parent / TESTED_APART[name]).read_text()
