"""Ollama's own client and LangChain's, beside OpenAI's and Anthropic's, against a chat model and an embedder."""

import json
import re
import shutil
import urllib.request

import anthropic
import ollama
import pytest

from tests.support.checkpoints import CHAT_TEMPLATE, SMOL, tiny_checkpoint
from tests.support.encoder_checkpoints import MINILM
from tests.support.hub import Hub
from tests.support.media_checkpoints import tiny_media_checkpoint
from tests.support.media_files import image_part, square
from tests.support.side_venv import run_beside
from tests.support.stack import PATIENCE, Stack, wait_for

ASK = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "num_predict": 12}
COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}
THINKING = "<think>{% if not enable_thinking %}</think>{% endif %}"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Only the first two are loaded at the start."""
    folder = tmp_path_factory.mktemp("models")
    thinker = {"model": str(tiny_checkpoint(folder / "thinker")), "chat-template": CHAT_TEMPLATE + THINKING}
    models = [
        {"model": SMOL, "name": "Chat", "max-model-len": 256},
        {"model": MINILM, "name": "embedder", "max-model-len": 4096},
        thinker | {"name": "thinker", "keep-alive": 0},
        {"model": str(tiny_media_checkpoint(folder / "seer", "idefics3")), "name": "seer", "keep-alive": 0},
    ]
    (folder / "baton.yaml").write_text(json.dumps({"models": models}))
    with Stack([], "--config", folder / "baton.yaml", "--keep-alive-interval", 0.2) as stack:
        yield stack


@pytest.fixture(scope="module")
def client(stack):
    return ollama.Client(stack.url, timeout=PATIENCE, trust_env=False)


def lines(stack, path, **body):
    """As curl sends it, with a form's content type."""
    request = urllib.request.Request(stack.url + path, json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE) as response:
        return response.headers, [json.loads(line) for line in response]


def test_every_client_gets_the_same_text(stack, client):
    text = stack.client().chat.completions.create(model="Chat", messages=ASK, temperature=0, max_tokens=12)
    expected, usage = text.choices[0].message.content, text.usage
    assert "Paris" in expected
    whole = client.chat("chat:latest", ASK, options=GREEDY | {"num_ctx": 8192})
    assert (whole.model, whole.message.content, whole.done_reason) == ("chat:latest", expected, "stop")
    assert (whole.prompt_eval_count, whole.eval_count) == (usage.prompt_tokens, usage.completion_tokens)
    assert whole.total_duration > whole.eval_duration > 1000
    assert "".join(part.message.content for part in client.chat("Chat", ASK, options=GREEDY, stream=True)) == expected
    assert client.generate("Chat", ASK[0]["content"], options=GREEDY).response == expected
    messages = anthropic.Anthropic(base_url=stack.url, api_key="unused").messages
    reply = messages.create(model="Chat", messages=ASK, max_tokens=12, extra_body={"temperature": 0})
    assert reply.content[0].text == expected


def test_every_client_gets_the_same_vectors(stack, client):
    texts = ["Berlin has many museums.", "The harbour froze. " * 20]
    expected = [each.embedding for each in stack.client().embeddings.create(model="embedder", input=texts).data]
    assert client.embed("embedder", texts).embeddings == expected
    assert client.embeddings("embedder:latest", texts[0]).embedding == expected[0]
    (short,) = client.embed("embedder", "word " * 2000, dimensions=8).embeddings
    assert len(short) == 8 and sum(x * x for x in short) == pytest.approx(1, abs=1e-5)
    assert client.embed("embedder", "").embeddings == []


LANGCHAIN = """
import json, sys
from langchain_ollama import ChatOllama, OllamaEmbeddings

server = {"base_url": sys.argv[1], "validate_model_on_init": True}
text = ChatOllama(model="Chat", temperature=0, num_predict=12, **server).invoke(sys.argv[2]).content
print(json.dumps([text, OllamaEmbeddings(model="embedder", **server).embed_documents([sys.argv[2]])]))
"""


@pytest.mark.full
def test_langchain_gets_the_same_text_and_vectors(stack, client):
    question = ASK[0]["content"]
    text, vectors = json.loads(run_beside("langchain", "-c", LANGCHAIN, stack.url, question))
    assert text == client.chat("Chat", ASK, options=GREEDY).message.content
    assert vectors == client.embed("embedder", question).embeddings


def test_options_mean_what_they_do_elsewhere(stack, client):
    options = {"seed": 7.0, "num_predict": 10, "repeat_penalty": 1.3, "stop": ["zebra"], "mirostat": 0, "min_p": None}
    same = {"seed": 7, "max_tokens": 10, "repetition_penalty": 1.3, "temperature": 0.8, "top_k": 40, "top_p": 0.9}
    expected = stack.request("/v1/completions", same | {"model": "Chat", "prompt": "Once", "logprobs": 2})[1][
        "choices"
    ][0]
    reply = client.generate("Chat", "Once", raw=True, options=options, logprobs=True, top_logprobs=2)
    assert (reply.response, reply.done_reason) == (expected["text"], "length")
    assert [each.logprob for each in reply.logprobs] == expected["logprobs"]["token_logprobs"]
    assert json.loads(client.chat("Chat", ASK, format=COLOUR, options={"seed": 1}).message.content)["colour"]
    assert client.generate("Chat", "Hi", format="json", options=GREEDY).response.lstrip().startswith("{")


def test_a_stream_is_whole_objects_while_its_model_loads_and_then_thinks(stack):
    body = {"model": "thinker", "messages": ASK, "think": True, "options": GREEDY, "keep_alive": "1m", "tools": []}
    headers, parts = lines(stack, "/api/chat", **body)
    assert headers["Content-Type"] == "application/x-ndjson" and parts[0]["message"] == {
        "role": "assistant",
        "content": "",
    }
    assert [part["done"] for part in parts] == [False] * (len(parts) - 1) + [True]
    assert all(part["model"] == "thinker" and part["created_at"].endswith("Z") for part in parts)
    thinking = "".join(part["message"].get("thinking", "") for part in parts)
    assert thinking == stack.request("/api/chat", body | {"stream": False})[1]["message"]["thinking"]
    assert "thinking" not in stack.request("/api/chat", body | {"stream": False, "think": False})[1]["message"]


def test_keep_alive_decides_what_stays_loaded(client):
    def loaded():
        return {model.model: model for model in client.ps().models}

    assert client.generate("thinker", keep_alive="-1s").done_reason == "load"
    assert loaded().keys() == {"Chat:latest", "embedder:latest", "thinker:latest"}
    assert loaded()["Chat:latest"].context_length == 256
    assert client.chat("thinker", keep_alive=0).done_reason == "unload"
    wait_for(lambda: "thinker:latest" not in loaded(), "the model to be unloaded")


def test_models_are_listed_and_described_without_being_loaded(stack, client):
    before = stack.models()["seer"]["loads"]
    listed = {model.model: model for model in client.list().models}
    assert list(listed) == ["Chat:latest", "embedder:latest", "thinker:latest", "seer:latest"]
    chat = listed["Chat:latest"]
    assert re.fullmatch("[0-9a-f]{64}", chat.digest) and 269e6 < chat.size < 270e6
    assert (chat.details.parameter_size, chat.details.quantization_level) == ("134.52M", "BF16")
    assert [client.show(name).capabilities for name in listed] == [
        ["completion", "tools"],
        ["embedding"],
        ["completion", "tools", "thinking"],
        ["completion", "tools", "vision"],
    ]
    shown = stack.request("/api/show", {"name": "Chat"})[1]
    assert shown["model_info"]["llama.context_length"] == 256 and shown["parameters"] == "num_ctx 256"
    assert tuple(map(int, stack.request("/api/version")[1]["version"].split("."))) >= (0, 6, 4)
    assert client.pull("chat").status == "success" and stack.models()["seer"]["loads"] == before


@pytest.mark.full
def test_a_picture_reaches_the_model(stack, client):
    def seen(colour):
        return client.generate("seer", "Colour?", images=[square(colour)], options=GREEDY, keep_alive=60).response

    red = seen("red")
    question = {"role": "user", "content": "Colour?", "images": [square("red")]}
    assert client.chat("seer", [question], options=GREEDY, keep_alive=60).message.content == red != seen("blue")
    content = [image_part(square("red")), {"type": "text", "text": "Colour?"}]
    body = {"model": "seer", "messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 12}
    assert stack.request("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"] == red


def test_a_full_context_loses_its_oldest_exchanges_unless_truncate_is_false(stack):
    system, answer = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "Yes. " * 10}
    history = [each for index in range(12) for each in ({"role": "user", "content": f"Is {index} a number?"}, answer)]
    body = {"model": "Chat", "messages": [system, *history, *ASK], "options": GREEDY, "stream": False}
    headers, (reply,) = lines(stack, "/api/chat", **body)
    dropped = int(headers["X-Dropped-Messages"])
    kept = stack.request("/api/chat", body | {"messages": [system, *history[dropped:], *ASK], "truncate": False})[1]
    assert 200 < reply["prompt_eval_count"] == kept["prompt_eval_count"] <= 244 and reply["message"] == kept["message"]
    status, refusal = stack.request("/api/chat", body | {"truncate": False})
    assert status == 400 and "256 tokens" in refusal["error"]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/api/chat", {"model": "llama3.2", "messages": ASK}, 404, "`llama3.2` does not exist"),
        ("/api/chat", {"model": "embedder", "messages": ASK}, 400, "is an embedding model"),
        ("/api/embed", {"model": "Chat", "input": "a"}, 400, "generates text"),
        ("/api/embed", {"model": "embedder", "input": "word " * 2000, "truncate": False}, 400, "tokens"),
        ("/api/chat", {"messages": ASK, "think": True}, 400, "does not support thinking"),
        ("/api/chat", {"messages": ASK, "keep_alive": "soon"}, 400, "keep_alive is wrong"),
        ("/api/chat", {"messages": ASK, "options": {"mirostat": 2}}, 400, "options.mirostat"),
        ("/api/chat", {"messages": ASK, "options": {"top_p": 2}}, 400, "top_p"),
        ("/api/chat", {"messages": ASK, "format": "yaml"}, 400, "format"),
        ("/api/generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "template"),
        ("/api/generate", {"prompt": "a", "images": ["AAAA"]}, 400, "images[0]"),
        ("/api/pull", {"model": "owner/other"}, 403, "--allow-pull"),
        ("/api/create", {"model": "mine"}, 400, "does not create"),
    ],
)
def test_a_refusal_has_ollamas_form_and_names_the_cause(stack, path, body, status, words):
    got, refusal = stack.request(path, body)
    assert got == status and words in refusal["error"]


@pytest.mark.full
def test_an_admin_can_pull_from_the_hub_where_the_operator_allows_it(tiny_model, tmp_path):
    keys = tmp_path / "keys.yaml"
    keys.write_text(json.dumps({"keys": [{"name": "guest", "key": "guest-0123456789abcdef"}]}))
    with Hub(tmp_path / "home") as hub:
        hub.folders["owner/other"] = shutil.copytree(tiny_model, tmp_path / "other")
        flags = ["--allow-pull", "--keep-alive", 0, "--api-key", "admin-0123456789abcdef", "--keys-file", keys]
        with Stack(tiny_model, *flags, env=hub.environment) as stack:
            admin, guest = (
                ollama.Client(stack.url, headers={"Authorization": f"Bearer {name}-0123456789abcdef"}, trust_env=False)
                for name in ("admin", "guest")
            )
            with pytest.raises(ollama.ResponseError, match="for admins"):
                guest.pull("owner/other")
            for name in ("llama3.2", str(tmp_path / "other")):
                with pytest.raises(ollama.ResponseError, match="Only a name on the Hugging Face Hub"):
                    admin.pull(name)
            assert not hub.requests
            with pytest.raises(ollama.ResponseError, match="Check the spelling"):
                list(admin.pull("owner/otter", stream=True))
            assert [each.status for each in admin.pull("hf.co/owner/other", stream=True)][-1] == "success"
            assert guest.list().models[-1].model == "owner/other:latest"
            assert guest.generate("hf.co/owner/other:latest", "Hi", options=GREEDY).eval_count


def test_a_max_model_len_beyond_one_models_own_is_cut_to_it_and_each_model_says_its_task(stack):
    cards = {card.id: (card.task, card.max_model_len) for card in stack.client().models.list()}
    assert (cards["Chat"], cards["embedder"]) == (("generate", 256), ("embed", 512))
    assert "embedder was made for 512 tokens" in stack.log
