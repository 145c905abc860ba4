"""Only what is needed is downloaded, a cached model needs no network, and each failure is one sentence."""

import json
import subprocess
import sys

import pytest

from tests.support.hub import COMMIT, Hub
from tests.support.rewrites import copy_of, make_native, shard

# huggingface_hub reads its variables when it is imported, so each call is a process.
PROGRAM = """
import json, sys
from baton_shared.errors import StartupError
from baton_shared.model.folder import fetch_weights, open_model
from baton_shared.settings.model import ModelSettings
try:
    folder = open_model(ModelSettings(**json.loads(sys.argv[1])))
    answer = {"weights": [path.name for path in fetch_weights(folder)], "commit": folder.commit}
    answer |= {"fingerprint": folder.fingerprint, "tokenizer": str(folder.tokenizer_path)}
except StartupError as error:
    answer = {"error": str(error)}
print(json.dumps(answer | {"imported": [name for name in ("huggingface_hub", "torch") if name in sys.modules]}))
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


def fetch(hub, model="owner/tiny", **settings):
    command = [sys.executable, "-c", PROGRAM, json.dumps({"model": model} | settings)]
    return json.loads(subprocess.run(command, env=hub.environment, stdout=subprocess.PIPE, check=True).stdout)


def test_one_layout_is_downloaded_and_then_serves_with_no_network(hub):
    first = fetch(hub)
    assert first["weights"] == ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert [file for file in hub.downloads if not file.endswith(".json")] == first["weights"]
    assert "trainer_state.json" not in hub.downloads

    hub.requests.clear()
    assert fetch(hub, revision=COMMIT) == first | {"commit": COMMIT, "imported": []}
    assert hub.requests == []

    hub.server_close()
    assert fetch(hub) == first
    assert "cannot be fetched from the Hub" in fetch(hub, "owner/other")["error"]


def test_flags_choose_the_layout_the_cache_and_the_tokenizer(hub, tmp_path):
    hub.folders["owner/words"] = hub.folders["owner/tiny"]
    answer = fetch(hub, load_format="mistral", tokenizer="owner/words", download_dir=str(tmp_path / "cache"))
    assert [file for file in hub.downloads if not file.endswith(".json")] == ["consolidated.safetensors"]
    assert answer["tokenizer"] == str(tmp_path / "cache" / "models--owner--words" / "snapshots" / COMMIT)


def test_wrong_name_wrong_revision_and_gated_model_are_explained(hub):
    assert "Check the spelling" in fetch(hub, "owner/tinny")["error"]
    assert "no branch, tag or commit 'v9'" in fetch(hub, revision="v9")["error"]
    hub.gated.add("owner/tiny")
    assert "accept its terms at https://huggingface.co/owner/tiny, then run `hf auth login`" in fetch(hub)["error"]
