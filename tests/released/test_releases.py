"""Every name that a release offered is still there, and every file that it stored still opens."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
import yaml

from tests.released import surface
from tests.released.seeded_model import write_adapter, write_model
from tests.released.surface import baton

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/names.yaml"))
# TGI's other variables all take the value 1.
TGI_VALUES = {"DTYPE": "auto", "KV_CACHE_DTYPE": "auto", "QUANTIZE": "int8", "ROPE_SCALING": "linear"}
TGI_VALUES |= dict.fromkeys(["MAX_TOTAL_TOKENS", "MAX_BATCH_TOTAL_TOKENS", "PAYLOAD_LIMIT"], "4096")


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def names(release):
    return yaml.safe_load((release / "names.yaml").read_text())


@pytest.fixture(scope="module")
def folder(release, tmp_path_factory):
    """The release's stored files, beside the model and the adapter that they refer to."""
    folder = shutil.copytree(release / "stored", tmp_path_factory.mktemp("release") / "stored")
    for file in filter(Path.is_file, folder.rglob("*")):
        file.write_text(file.read_text().replace(surface.RECORDED_FOLDER, str(folder)))
    if (dump := folder / "responses.sql").exists():
        with closing(sqlite3.connect(folder / "responses.sqlite")) as database:
            database.executescript(dump.read_text())
    write_model(folder / "model")
    write_adapter(folder / "adapter")
    return folder


@pytest.fixture(scope="module")
def services(folder):
    with surface.running_services(folder) as services:
        yield services


def lost(released, current):
    """Both have lists of names under their keys."""
    gone = [key for key in released if key not in current]
    return gone + [f"{key}: {name}" for key in released for name in released[key] if name not in current.get(key, ())]


def test_no_route_or_request_field_is_lost(names, services):
    assert lost(names["routes"], surface.request_fields(services["api"])) == []


@pytest.mark.parametrize("path", ["/v1/audio/transcriptions", "/v1/audio/translations"])
def test_no_field_of_the_audio_form_is_lost(names, services, path):
    def is_known(name):
        """Only a field that the server reads can be refused for its value, and none takes a list of nonsense."""
        parts = [f'name="{name}[]"\r\n\r\nnonsense'] * 2 + ['name="file"; filename="a.wav"\r\n\r\nsound']
        form = "".join(f"--edge\r\nContent-Disposition: form-data; {part}\r\n" for part in parts) + "--edge--\r\n"
        with closing(HTTPConnection(services["api"].address, services["api"].port)) as connection:
            connection.request("POST", path, form, {"Content-Type": "multipart/form-data; boundary=edge"})
            error = json.load(connection.getresponse())["error"]
        return (error["param"] or "").partition("[")[0] == name and "not a field" not in error["message"]

    assert [name for name in [*names["audio_form"], "colour"] if not is_known(name)] == ["colour"]


def test_no_metric_or_label_is_lost(names, services):
    assert lost(names["metrics"], surface.metric_names(services)) == []


def test_no_command_or_flag_is_lost(names):
    """A command names the first flag that it does not take, before it looks at any value."""
    for command, flags in names["flags"].items():
        refusal = baton(command, *(f"{flag}=1" for flag in flags), "--end-of-the-list").stderr
        assert f"`baton {command}` does not take --end-of-the-list" in refusal


def test_no_variable_is_lost(names):
    assert set(names["variables"]) <= set(surface.variable_names())
    variables = {name: TGI_VALUES.get(name, "1") for name in names["tgi_variables"]}
    said = baton("serve", MODEL_ID="./no/such/folder", **variables).stderr
    assert set(variables) <= set(re.findall(r"\w+", said.partition("Read TGI's variables")[2])), said


def test_no_compose_service_volume_or_variable_is_lost(names):
    assert lost(names["compose"], surface.compose_names()) == []


def test_the_cluster_key_file_is_kept_and_lets_an_api_with_its_key_in(release, folder, services):
    assert (folder / "cluster-key").read_text() == (release / "stored/cluster-key").read_text()
    assert [replica["state"] for replica in services["api"].json("/status")["replicas"]] == ["ready"] * 4


def test_the_adapter_registry_lists_its_adapter(services):
    assert "tuned" in [model["id"] for model in services["api"].json("/v1/models")["data"]]


def test_stored_responses_are_given_as_they_were(folder, services):
    if not (recorded := folder / "responses.json").exists():
        pytest.skip("this release stored no responses")
    for path, text in json.loads(recorded.read_text()).items():
        assert services["api"].ask(path) == (200, text)


def test_a_finished_batch_is_taken_for_the_same_models_and_left_as_it_is(folder, tmp_path):
    output = Path(shutil.copy(folder / "batch-output.jsonl", tmp_path))
    ended = baton("batch", folder / "batch-input.jsonl", "-o", output, "--model", folder / "model")
    assert ended.returncode == 0, ended.stderr
    assert output.read_text() == (folder / "batch-output.jsonl").read_text()


def test_an_unfinished_batch_is_resumed_and_the_registrys_adapter_answers_as_it_did(folder, services, tmp_path):
    def logprobs(line):
        return json.loads(line)["response"]["body"]["choices"][0]["logprobs"]["token_logprobs"]

    *done, last = (folder / "batch-output.jsonl").read_text().splitlines(keepends=True)
    output, api = tmp_path / "output.jsonl", services["api"]
    output.write_text("".join(done))
    ended = baton("batch", folder / "batch-input.jsonl", "-o", output, "--url", f"{api.address}:{api.port}")
    assert ended.returncode == 0, ended.stderr
    *kept, answered = output.read_text().splitlines(keepends=True)
    assert kept == done
    assert logprobs(answered) == pytest.approx(logprobs(last), abs=0.01) != logprobs(done[0])
