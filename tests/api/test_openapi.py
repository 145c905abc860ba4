"""/openapi.json describes every route by the type that its handler reads, and no request made from it gets a 5xx."""

import pytest
from jsonschema import Draft202012Validator as Validator

from baton_api.dialects import DIALECTS
from tests.support.side_venv import run_beside
from tests.support.stack import Stack


@pytest.fixture(scope="module")
def description(tiny_stack):
    return tiny_stack.request("/openapi.json")[1]


def test_every_route_is_described(description):
    for route in (route for dialect in DIALECTS for route in dialect.routes):
        operation = description["paths"][route.path.replace(":.+", "")][route.method.lower()]
        assert route.handler.__doc__ in operation["summary"]
        assert ("requestBody" in operation) == (route.body is not None)


@pytest.mark.parametrize(
    ("path", "body", "valid"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 1, "best_of": 1}, True),
        ("/v1/completions", {"prompt": "a", "top_p": 2}, False),
        ("/v1/completions", {"prompt": "a", "colour": "red", "n_predict": 1}, True),
        ("/v1/completions", {"prompt": "a", "best_of": 2}, False),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}, True),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}]}, False),
        ("/tokenize", {"inputs": "a"}, True),
        ("/tokenize", {"prompt": "a"}, True),
    ],
)
def test_the_description_and_the_server_agree(tiny_stack, description, path, body, valid):
    schema = description["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert Validator(schema | {"components": description["components"]}).is_valid(body) == valid
    assert (tiny_stack.request(path, body)[0] == 200) == valid


# Left alone, nearly every request would end at its first random name or token id. So each loses some of its fields.
HOOKS = """
import random, schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict):
        draw = random.Random(repr(case.body))
        share, needed = draw.choice([0.1, 0.3, 1]), ("prompt", "messages", "input", "inputs", "max_tokens")
        case.body = {k: v for k, v in case.body.items() if k in needed or (k != "model" and draw.random() < share)}
        if case.body.keys() & {"allowed_token_ids", "logit_bias"}:
            case.body["ignore_eos"] = True  # Otherwise forcing a token that has no text rightly gets the no_text error.
"""


@pytest.mark.full
def test_schemathesis_finds_no_server_error(tiny_model, tmp_path):
    """The model takes only text and run-time adapters are off, so no URL or name in a request is ever fetched."""
    (tmp_path / "hooks.py").write_text(HOOKS)
    with Stack(tiny_model, "--max-model-len", 512, "--disable-log-requests") as stack:
        command = ["-m", "schemathesis.cli", "run", f"{stack.url}/openapi.json", "--checks", "not_a_server_error"]
        options = ["--seed", 1, "--max-examples", 30, "--phases", "fuzzing", "--suppress-health-check", "all"]
        print(run_beside("schemathesis", *command, *options, cwd=tmp_path, SCHEMATHESIS_HOOKS="hooks"))
        assert "ERROR" not in stack.log  # A fault within a stream has the status 200.
