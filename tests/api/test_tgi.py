"""On TGI's routes, TGI's conventions win."""

import json
import re
from statistics import fmean

import pytest
import requests
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from baton_api.dialects.tgi.parameters import _prompt
from tests.support.side_venv import run_beside

PROMPT = "one, two, three, four,"
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}


@pytest.fixture(scope="module")
def post(smol_stack):
    def post(path="/generate", inputs=PROMPT, **parameters):
        body = {"inputs": inputs, "parameters": {"max_new_tokens": 5} | parameters}
        return requests.post(smol_stack.url + path, json=body, timeout=240)

    return post


@pytest.fixture(scope="module")
def hub(smol_stack):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        yield InferenceClient(base_url=smol_stack.url, provider="hf-inference", api_key="unused")


def events(response):
    assert (response.status_code, response.headers["Content-Type"]) == (200, "text/event-stream; charset=utf-8")
    return [json.loads(line[5:]) for line in response.text.split("\n") if line.startswith("data:")]


def test_details_agree_with_the_completions_route(smol_stack, post):
    response = post(decoder_input_details=True, top_n_tokens=2)
    asked = {"prompt": PROMPT, "max_tokens": 5, "temperature": 0, "echo": True, "logprobs": 2}
    (choice,) = smol_stack.request("/v1/completions", asked)[1]["choices"]
    details = response.json()["details"]
    assert PROMPT + response.json()["generated_text"] == choice["text"]
    assert [each["logprob"] for each in details["prefill"] + details["tokens"]] == choice["logprobs"]["token_logprobs"]
    assert [top[0] for top in details["top_tokens"]] == details["tokens"]
    assert (details["finish_reason"], details["generated_tokens"], details["seed"]) == ("length", 5, None)
    times = [int(response.headers[f"x-{stage}-time"]) for stage in ("total", "validation", "queue", "inference")]
    assert times[0] >= max(times[1:]) >= int(response.headers["x-time-per-token"])
    assert (response.headers["x-prompt-tokens"], response.headers["x-generated-tokens"]) == ("8", "5")


def test_the_root_answers_in_an_array_and_with_the_prompt(post):
    assert post("/").json() == [{"generated_text": PROMPT + post().json()["generated_text"]}]


def test_a_stream_has_an_event_for_each_token_and_the_whole_text_in_its_last(post):
    whole, streamed = post(details=True).json(), events(post("/generate_stream", details=True))
    assert [(each["index"], each["token"]) for each in streamed] == list(enumerate(whole["details"]["tokens"], 1))
    assert [each["generated_text"] for each in streamed] == [None] * 4 + [whole["generated_text"]]
    assert streamed[-1]["details"] == {
        "finish_reason": "length",
        "generated_tokens": 5,
        "seed": None,
        "input_length": 8,
    }


def test_a_stop_string_stays_in_the_text(post):
    answer = post(stop=["six"], details=True).json()
    assert (answer["generated_text"], answer["details"]["finish_reason"]) == (" five, six", "stop_sequence")


def test_the_end_token_is_listed_but_is_not_in_the_text(post):
    answer = post(grammar={"type": "regex", "value": "yes|no"}, details=True).json()
    assert answer["generated_text"] in ("yes", "no")
    assert (answer["details"]["finish_reason"], answer["details"]["tokens"][-1]["special"]) == ("eos_token", True)


def test_any_sampling_parameter_turns_sampling_on_and_the_seed_repeats_it(post):
    first = post(temperature=2, details=True).json()
    assert post(temperature=2, details=True, seed=first["details"]["seed"]).json() == first


def test_best_of_puts_the_likeliest_first(post):
    details = post(best_of=4, temperature=2, details=True).json()["details"]
    means = [fmean(token["logprob"] for token in each["tokens"]) for each in (details, *details["best_of_sequences"])]
    assert len(set(means)) > 1
    assert means == sorted(means, reverse=True)


def test_truncate_keeps_the_last_tokens(post):
    prefill = post(truncate=2, decoder_input_details=True).json()["details"]["prefill"]
    assert [token["text"] for token in prefill] == [" four", ","]


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"temperature": 0}, "temperature"),
        ({"top_p": 1.0}, "top_p"),
        ({"top_k": 0}, "top_k"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": 10**6}, "do not fit"),
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"seed": 2**64}, "seed"),
        ({"best_of": 2}, "best_of"),
        ({"inputs": ""}, "inputs"),
        ({"watermark": True}, "watermark"),
        ({"adapter_id": "nobody"}, "nobody"),
        ({"grammar": {"type": "json", "value": {"not": {}}}}, "not"),
    ],
)
def test_a_refusal_is_a_422_or_the_one_event_of_a_stream(post, parameters, named):
    whole = post(**parameters)
    assert whole.status_code == 422
    for error in (whole.json(), *events(post("/generate_stream", **parameters))):
        assert error["error_type"] == "validation"
        assert re.match(f"Input validation error: .*{named}", error["error"])


def test_tokenize_is_tgis_or_vllms_by_its_body(smol_stack, post):
    text = "naïve café"
    tokens = post("/tokenize", text).json()
    assert [token["id"] for token in tokens] == smol_stack.request("/tokenize", {"prompt": text})[1]["tokens"]
    assert all(text.encode()[token["start"] : token["stop"]].decode() == token["text"] for token in tokens)
    assert tokens[-1]["stop"] == len(text.encode())
    assert post("/tokenize", 5).json()["error_type"] == "validation"


def test_chat_tokenize_shows_the_templated_text(smol_stack):
    answer = smol_stack.request("/chat_tokenize", {"messages": [{"role": "user", "content": "Hi"}]})[1]
    assert answer["templated_text"].endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert "".join(token["text"] for token in answer["tokenize_response"]) == answer["templated_text"]


def test_markdown_is_an_image_only_to_a_model_that_takes_images():
    inputs = "See ![](data:image/png;base64,AAAA) and say."
    assert _prompt(inputs, takes_images=False).text == inputs
    before, image, after = _prompt(inputs, takes_images=True).turns[0].parts
    assert (before.text, image.url, after.text) == ("See ", "data:image/png;base64,AAAA", " and say.")


def test_the_hub_client_generates_streams_and_chats(smol_stack, hub):
    options = {"max_new_tokens": 3, "return_full_text": False}
    assert hub.text_generation(PROMPT, **options) == "".join(hub.text_generation(PROMPT, stream=True, **options))
    assert hub.text_generation(PROMPT, details=True, **options).details.generated_tokens == 3
    with pytest.raises(ValidationError, match="watermark"):
        hub.text_generation(PROMPT, watermark=True)
    assert hub.get_endpoint_info()["model_id"] == smol_stack.model
    ask = [{"role": "user", "content": "Is it on?"}]
    shape = {"type": "json_schema", "json_schema": {"name": "flag", "schema": FLAG}}
    for model in (None, "tgi"):
        answer = hub.chat_completion(ask, model=model, response_format=shape, max_tokens=40, temperature=0)
        assert json.loads(answer.choices[0].message.content).keys() == {"on"}


TEXT_GENERATION_CLIENT = """
import json, sys
from text_generation import Client, errors
from text_generation.types import Grammar, Message

client, prompt, schema = Client(sys.argv[1], timeout=240), sys.argv[2], json.loads(sys.argv[3])
whole = client.generate(prompt, max_new_tokens=3, decoder_input_details=True, top_n_tokens=2)
seen = {"whole": whole.generated_text, "prefill": "".join(token.text for token in whole.details.prefill)}
seen["streamed"] = "".join(each.token.text for each in client.generate_stream(prompt, max_new_tokens=3))
seen["others"] = len(client.generate(prompt, max_new_tokens=2, best_of=2, do_sample=True).details.best_of_sequences)
shaped = client.generate(prompt, max_new_tokens=40, grammar=Grammar(type="json", value=schema))
seen["keys"] = list(json.loads(shaped.generated_text))
seen["role"] = client.chat([Message(role="user", content="Hi")], max_tokens=2).choices[0].message.role
try:
    list(client.generate_stream(prompt, watermark=True))
except errors.ValidationError as error:
    seen["refused"] = "watermark" in str(error)
print(json.dumps(seen))
"""


def test_tgis_own_client(smol_stack):
    seen = run_beside("text-generation", "-c", TEXT_GENERATION_CLIENT, smol_stack.url, PROMPT, json.dumps(FLAG))
    texts = {"whole": " five, six", "streamed": " five, six", "prefill": PROMPT}
    assert json.loads(seen) == texts | {"others": 1, "keys": ["on"], "role": "assistant", "refused": True}
