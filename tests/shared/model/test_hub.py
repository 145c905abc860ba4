"""Only what is needed is downloaded, a cached model needs no network, and each failure is one sentence."""

import fcntl
import json
import subprocess
import sys
from pathlib import Path

import pytest

from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings
from tests.support.hub import COMMIT, Hub
from tests.support.rewrites import copy_of, make_native, shard

NEWER = "beef" + "0" * 36

# huggingface_hub reads its variables when it is imported, so each call is a process.
PROGRAM = """
import json, sys
from baton_shared.errors import StartupError
from baton_shared.model.folder import fetch_weights, open_model
from baton_shared.settings.model import ModelSettings
try:
    folder = open_model(ModelSettings(**json.loads(sys.argv[1])))
    answer = {"commit": folder.commit, "path": str(folder.path)}
    if sys.argv[2] == "weights":
        answer["weights"] = [path.name for path in fetch_weights(folder)]
    answer |= {"fingerprint": folder.fingerprint, "tokenizer": str(folder.tokenizer_path)}
except StartupError as error:
    answer = {"error": str(error)}
print(json.dumps(answer))
"""


@pytest.fixture
def hub(tiny_model, tmp_path):
    path = make_native(copy_of(tiny_model, tmp_path / "model"), keep_original=True)
    shard(path, 2)
    for extra in ("pytorch_model.bin", "trainer_state.json", "modeling_tiny.py"):
        (path / extra).write_text("not needed")
    with Hub(tmp_path / "home") as hub:
        hub.folders["owner/tiny"] = path
        yield hub


def fetch(hub, model="owner/tiny", wanted="weights", **settings):
    command = [sys.executable, "-c", PROGRAM, json.dumps({"model": model} | settings), wanted]
    return json.loads(subprocess.run(command, env=hub.environment, stdout=subprocess.PIPE, check=True).stdout)


def test_one_layout_is_downloaded_and_then_serves_with_no_network(hub):
    first = fetch(hub)
    assert first["weights"] == ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert [file for file in hub.downloads if not file.endswith(".json")] == first["weights"]
    assert "trainer_state.json" not in hub.downloads

    hub.requests.clear()
    assert fetch(hub, revision=COMMIT) == first
    assert hub.requests == []

    hub.server_close()
    assert fetch(hub) == first
    assert "cannot be fetched from the Hub" in fetch(hub, "owner/other")["error"]


def test_flags_choose_the_layout_the_cache_and_the_tokenizer(hub, tmp_path):
    hub.folders["owner/words"] = hub.folders["owner/tiny"]
    hub.commit = NEWER
    tokenizer = {"tokenizer": "owner/words", "tokenizer_revision": COMMIT}
    answer = fetch(hub, load_format="mistral", download_dir=str(tmp_path / "cache"), **tokenizer)
    assert [file for file in hub.downloads if not file.endswith(".json")] == ["consolidated.safetensors"]
    assert answer["tokenizer"] == str(tmp_path / "cache" / "models--owner--words" / "snapshots" / COMMIT)


def test_wrong_name_wrong_revision_and_gated_model_are_explained(hub):
    assert "Check the spelling" in fetch(hub, "owner/tinny")["error"]
    assert "no branch, tag or commit 'v9'" in fetch(hub, revision="v9")["error"]
    hub.gated.add("owner/tiny")
    assert "accept its terms at https://huggingface.co/owner/tiny, then run `hf auth login`" in fetch(hub)["error"]


def test_a_refused_token_is_explained_in_the_hubs_own_words(hub):
    words = "Please enable access to public gated repositories in your fine-grained token settings."
    hub.errors = [("/resolve/", 403, {"X-Error-Message": words})] * 100
    assert fetch(hub)["error"] == f'The Hub refused access to owner/tiny (status 403). The Hub says: "{words}"'


@pytest.mark.parametrize(
    ("path", "status"),
    [("/revision/", 429), *(pytest.param(path, 503, marks=pytest.mark.full) for path in ("/revision/", "/resolve/"))],
)
def test_a_busy_hub_is_asked_again(hub, path, status):
    hub.errors = [(path, status, {"Retry-After": 0})]
    assert fetch(hub)["commit"] == COMMIT and not hub.errors


def test_an_offline_start_takes_a_newer_commit_only_once_its_weights_are_there(hub):
    branch = Path(fetch(hub)["path"]).parents[1] / "refs/main"
    hub.commit = NEWER
    assert fetch(hub, wanted="config")["commit"] == NEWER and branch.read_text() == COMMIT
    assert fetch(hub)["commit"] == branch.read_text() == NEWER


def test_what_a_killed_download_left_is_removed_and_a_live_one_is_not(hub, tmp_path):
    blobs, locks = (
        tmp_path / "home/hub" / each for each in ("models--owner--tiny/blobs", ".locks/models--owner--tiny")
    )
    for folder in (blobs, locks):
        folder.mkdir(parents=True)
    for name in ("killed", "live"):
        (blobs / f"{name}.0a1b2c3d.incomplete").write_text("half")
    with (locks / "live.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        fetch(hub)
    assert [file.name for file in blobs.glob("*.incomplete")] == ["live.0a1b2c3d.incomplete"]


def test_the_downloaded_folder_is_the_hub_model_and_answers_to_a_copys_fingerprint_too(hub, tmp_path):
    by_name = fetch(hub)
    folder, copy = (open_model(ModelSettings(str(each))) for each in (by_name["path"], hub.folders["owner/tiny"]))
    assert (folder.fingerprint, folder.fingerprint_aliases) == (by_name["fingerprint"], [copy.fingerprint])
