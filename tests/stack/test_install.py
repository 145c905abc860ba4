"""Installed in a clean environment, far from the checkout, Baton serves a GGUF file, an embedder and its page."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.encoder_checkpoints import tiny_encoder
from tests.support.gguf_files import Kind, converted
from tests.support.stack import Stack

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def built_wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"


@pytest.fixture(params=[built_wheel, git_url])
def baton(request, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    source, environment = request.param(tmp_path), tmp_path / "venv"
    venv.create(environment, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", source)
    yield environment / "bin/baton"
    shutil.rmtree(environment)  # It takes gigabytes.


def test_an_installed_baton_answers_and_serves_its_page(baton, tiny_model, tmp_path):
    file = converted(tiny_model).quantized([Kind.Q8_0]).write(tmp_path / "model.gguf")
    encoder = tiny_encoder(tmp_path / "encoder")
    with Stack([file, tmp_path / "encoder"], baton=[baton]) as stack:
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "ignore_eos": True}
        assert stack.request("/v1/chat/completions", body)[1]["usage"]["completion_tokens"] == 5
        [item] = stack.request("/v1/embeddings", {"model": str(tmp_path / "encoder"), "input": "a"})[1]["data"]
        assert len(item["embedding"]) == encoder.config.hidden_size
        assert all(child.cmdline()[0].startswith(str(baton.parent)) for child in stack.children())
        web = ROOT / "services/api/baton_api/web"
        assert stack.request("/") == (200, (web / "index.html").read_text())
        for file in web.rglob("*.*"):
            assert stack.request(f"/static/{file.relative_to(web)}") == (200, file.read_text())
    script = f"from baton import LLM; print(len(LLM({str(tiny_model)!r}).generate(['a', 'b'])))"
    assert run(baton.with_name("python"), "-c", script) == "2\n"
    assert any(baton.parents[1].glob("lib/*/site-packages/baton/py.typed"))
