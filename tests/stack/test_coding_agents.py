"""Claude Code and Codex, set up as the docs say, each finish a turn in which a tool returns a picture.

The API, preprocess and detok are real processes, and the engine follows a script. An agent gets a home of its own, no
variables but the recipe's, and a proxy that takes any call to another server and never answers.
"""

import json
import re
import shutil
import socket
import subprocess
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from baton_shared.messages import engine
from baton_shared.tokenizer.load import load_tokenizer
from tests.api.stand_ins import Engine
from tests.support.media_files import square
from tests.support.ports import free_port
from tests.support.processor_folders import SMOLVLM
from tests.support.side_venv import ROOT
from tests.support.stack import BATON, PATIENCE, clean_environment, wait_for
from tests.support.tokenizer_folders import open_folder, smollm_folder
from tests.support.tool_templates import TOOL_TEMPLATES

pytestmark = [pytest.mark.full, pytest.mark.skipif(not shutil.which("npm"), reason="the agents come from npm")]

PACKAGES = ["@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.3"]
SERVICES = ("preprocess", "engine", "detok")
THOUGHT, ANSWER = "The file will tell.", "I have looked at it."


class ScriptedEngine(Engine):
    """Thinks and makes `call`, and answers once the prompt holds that call."""

    def __init__(self, address, model):
        super().__init__(address, model)
        self.tokenizer, self.call = load_tokenizer(model), None
        self.context, self.vocab_size = 65536, len(self.tokenizer.vocabulary.token_bytes)
        self.prompts = []  # (text, media)

    def _advance(self, session, message):
        spellings = self.tokenizer.vocabulary.token_bytes
        prompt = b"".join(spellings[token] for token in message.prompt.token_ids).decode(errors="replace")
        self.prompts.append((prompt, message.prompt.media))
        has_called = next(iter(self.call["arguments"].values())) in prompt
        text = ANSWER if has_called else f"<think>{THOUGHT}</think><tool_call>{json.dumps(self.call)}</tool_call>"
        del self.held[session, message.id]
        token_ids = [*self.tokenizer.encode(text, False), message.sampling.stop_token_ids[0]]
        return engine.Output(message.id, 0, token_ids, "stop", started=engine.Started(0, 0.0))


@pytest.fixture(scope="module")
def programs():
    """The folder with `claude` and `codex`, which are installed on first use."""
    folder = ROOT / ".venv-agents"
    stamp = folder / "installed"
    if not stamp.exists() or stamp.read_text() != repr(PACKAGES):
        subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--prefix", folder, *PACKAGES], check=True)
        stamp.write_text(repr(PACKAGES))
    return folder / "node_modules/.bin"


@pytest.fixture(scope="module", params=["text", "vision"])
def baton(request):
    """(its URL, its engine, whether the model takes images)"""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(dir="/tmp")))
        model = SMOLVLM
        if request.param == "text":
            model = smollm_folder(folder / "model", chat_template=TOOL_TEMPLATES["hermes"])
            (model / "generation_config.json").write_text('{"eos_token_id": 2}')
        scripted = ScriptedEngine(f"ipc://{folder}/engine", open_folder(model)).start()
        stack.callback(scripted.stop)
        port = free_port()
        variables = {f"BATON_{name.upper()}_ADDRESSES": f"ipc://{folder}/{name}" for name in SERVICES}
        variables |= {"BATON_MODEL": str(model), "BATON_REASONING_PARSER": "qwen3", "BATON_PORT": str(port)}
        variables |= {"BATON_SERVED_MODEL_NAME": "local", "BATON_API_KEY": "KEY"}
        for service in ("api", "preprocess", "detok"):
            environment = clean_environment(**variables, BATON_LISTEN=f"ipc://{folder}/{service}")
            stack.callback(stack.enter_context(subprocess.Popen([*BATON, service], env=environment)).terminate)
        url = f"http://127.0.0.1:{port}"
        wait_for(lambda: is_healthy(url), "/health")
        yield url, scripted, request.param == "vision"


def is_healthy(url):
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health"):
        return True


def recipe(language, ending, url):
    """The docs' block of code that ends with these words."""
    blocks = re.findall(rf"```{language}\n(.*?)\n```", (ROOT / "docs/guides/coding-agents.md").read_text(), re.DOTALL)
    (block,) = [block for block in blocks if block.endswith(ending)]
    return block.replace("http://127.0.0.1:8000", url)


@pytest.mark.parametrize(
    ("agent", "arguments", "tool", "parameter"),
    [("claude", "--print", "Read", "file_path"), ("codex", "exec --skip-git-repo-check", "view_image", "path")],
)
def test_an_agent_opens_a_picture_and_finishes_its_turn(programs, baton, tmp_path, agent, arguments, tool, parameter):
    url, scripted, takes_images = baton
    home, project = tmp_path / "home", tmp_path / "project"
    (home / ".codex").mkdir(parents=True)
    (home / ".codex/config.toml").write_text(recipe("toml", '"responses"', url))
    project.mkdir()
    (project / "red.png").write_bytes(square("red"))
    scripted.call, scripted.prompts = {"name": tool, "arguments": {parameter: str(project / "red.png")}}, []
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy_url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        variables = {"HOME": str(home), "TMPDIR": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        variables |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "https_proxy"), proxy_url)
        variables["PATH"] = f"{programs}:{Path(shutil.which('node')).parent}:/usr/bin:/bin"
        command = ["sh", "-c", f"{recipe('sh', agent, url)} {arguments} 'Look at the picture.'"]
        ended = subprocess.run(
            command, cwd=project, env=variables, input="", capture_output=True, text=True, timeout=PATIENCE
        )
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            pytest.fail(f"{agent} asked for another server: {proxy.accept()[0].recv(200)}")
    assert (ended.returncode, ended.stdout.strip()) == (0, ANSWER), ended.stderr
    prompt, media = scripted.prompts[-1]
    if takes_images:
        assert media
    else:
        assert "The tool returned an image" in prompt and THOUGHT in prompt
