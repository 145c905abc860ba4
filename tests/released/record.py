"""Writes this checkout's names and stored files to a new folder: `python -m tests.released.record FOLDER`.

No public list has the other servers' flags and variables, or the fields of the audio form, so those come from the code.
"""

import json
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import yaml

from baton_api.dialects.audio.routes import AudioBody
from baton_cli import foreign_flags
from baton_cli.commands import COMMANDS
from baton_cli.flags import CommandFlags
from tests.released import surface
from tests.released.seeded_model import write_adapter, write_model

ALWAYS_REFUSED = {"TOKENIZER_CONFIG_PATH"}


def record_names(services):
    tgi_variables = set((foreign_flags.TGI_VARIABLES + foreign_flags.COMMON_TGI_VARIABLES).split())
    return {
        "flags": {command: sorted(CommandFlags(command, []).known) for command in COMMANDS},
        "variables": surface.variable_names(),
        "tgi_variables": sorted(tgi_variables - ALWAYS_REFUSED),
        "routes": surface.request_fields(services["api"]),
        "audio_form": sorted([*AudioBody.__struct_fields__, *AudioBody.UNSUPPORTED]),
        "metrics": surface.metric_names(services),
        "compose": surface.compose_names(),
    }


def write_stored_files(api, folder):
    """The batch has a line for the model, a line that is no request, and a line for the adapter."""
    assert api.ask("/v1/load_lora_adapter", {"lora_name": "tuned", "lora_path": str(folder / "adapter")})[0] == 200
    body = {"prompt": "Hello", "max_tokens": 3, "temperature": 0, "logprobs": 0}
    request = {"method": "POST", "url": "/v1/completions"}
    plain = request | {"custom_id": "plain", "body": body}
    tuned = request | {"custom_id": "tuned", "body": body | {"model": "tuned"}}
    (folder / "batch-input.jsonl").write_text(f"{json.dumps(plain)}\nno request\n{json.dumps(tuned)}\n")
    files = [folder / "batch-input.jsonl", "-o", folder / "batch-output.jsonl"]
    surface.baton("batch", *files, "--url", f"{api.address}:{api.port}").check_returncode()


def write_responses(api, folder):
    """A plain one and a background one, with what the API gives for each. The database is kept as SQL text."""
    body = {"input": "Hello", "max_output_tokens": 3, "seed": 1, "top_logprobs": 1}
    plain, background = (api.json("/v1/responses", body | {"background": each})["id"] for each in (False, True))
    paths = [f"/v1/responses/{background}?stream=true", f"/v1/responses/{plain}", f"/v1/responses/{plain}/input_items"]
    (folder / "responses.json").write_text(json.dumps({path: api.ask(path)[1] for path in paths}, indent=1))
    with closing(sqlite3.connect(folder / "responses.sqlite")) as database:
        database.execute("UPDATE entries SET entry = CAST(entry AS TEXT)")  # or the dump would have them in hexadecimal
        (version,) = database.execute("PRAGMA user_version").fetchone()
        (folder / "responses.sql").write_text("\n".join([*database.iterdump(), f"PRAGMA user_version = {version};\n"]))


def record(release):
    release.mkdir()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model")
        write_adapter(folder / "adapter")
        with surface.running_services(folder) as services:
            names = record_names(services)
            write_stored_files(services["api"], folder)
            write_responses(services["api"], folder)
        (release / "names.yaml").write_text(yaml.safe_dump(names, default_flow_style=None, width=100))
        named = [folder / each for each in ("cluster-key", "responses.json", "responses.sql")]
        for file in [*named, *folder.glob("*.jsonl"), *filter(Path.is_file, folder.glob("lora-registry/*"))]:
            copy = release / "stored" / file.relative_to(folder)
            copy.parent.mkdir(exist_ok=True, parents=True)
            copy.write_text(file.read_text().replace(name, surface.RECORDED_FOLDER))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
