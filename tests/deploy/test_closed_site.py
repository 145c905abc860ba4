"""`baton download`, and serving from what it leaves behind."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.hub import COMMIT, Hub
from tests.support.stack import BATON, Stack

NAME = "someone/tiny"


@pytest.fixture
def hub(tiny_model, tmp_path):
    with Hub(tmp_path / "data") as hub:
        hub.folders[NAME] = tiny_model
        yield hub


def download(hub, name=NAME):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*BATON, "download", name], env=hub.environment, **pipes)


def test_downloads_into_one_cache_at_once_fetch_each_file_once(hub, tiny_model):
    results = [(process.communicate(), process.returncode) for process in [download(hub) for _ in range(4)]]
    assert [code for _, code in results] == [0] * 4, results
    [folder] = {Path(printed.strip()) for (printed, _), _ in results}
    assert folder.name == COMMIT and sorted(hub.downloads) == sorted(file.name for file in tiny_model.iterdir())
    assert (folder / "model.safetensors").read_bytes() == (tiny_model / "model.safetensors").read_bytes()


def test_what_is_not_a_model_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/model.safetensors").write_bytes(b"weights")
    hub.folders["someone/other"] = tmp_path / "other"
    process = download(hub, "someone/other")
    assert "has no config.json" in process.communicate()[1] and process.returncode
    assert not hub.downloads


# With no cache to read, the cpu back end first compiles its kernels.
@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.full)])
def test_a_copied_cache_serves_with_no_hub_no_home_and_a_long_tmpdir(hub, tmp_path, backend):
    download(hub).communicate()
    cache = (tmp_path / "data").rename(tmp_path / "carried")
    before = {path: path.lstat().st_mtime_ns for path in cache.rglob("*")}
    (long_path := tmp_path / ("long" * 40)).mkdir()
    hub.requests.clear()
    # Not even root can write under /dev/null.
    places = {"HOME": os.devnull, "XDG_CACHE_HOME": "", "TMPDIR": str(long_path), "HF_HOME": str(cache)}
    offline = {"HF_HUB_CACHE": f"{cache}/hub", "HF_HUB_OFFLINE": "1", "HF_ENDPOINT": hub.environment["HF_ENDPOINT"]}
    with Stack(NAME, "--backend", backend, env=places | offline) as stack:
        status, reply = stack.request("/v1/completions", {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True})
    assert (status, reply["usage"]["completion_tokens"]) == (200, 4)
    assert not hub.requests
    assert {path: path.lstat().st_mtime_ns for path in cache.rglob("*")} == before
