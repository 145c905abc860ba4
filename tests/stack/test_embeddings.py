"""Real embedding models, rerankers and classifiers, through real servers and their clients."""

import json
import os
import shlex
import signal
import subprocess
from array import array
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from random import Random

import cohere
import openai
import pytest
import torch
import transformers

from tests.support.encoder_checkpoints import E5, MINILM, MPNET, MS_MARCO, MULTILINGUAL, SST2
from tests.support.stack import BATON, PATIENCE, Stack, clean_environment, wait_for

QUERY = "How many people live in Berlin?"
TEXTS = [
    "New York is famous for its museums, and I hated every one of them.",
    "Berlin has 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Ein wunderschöner Tag in Berlin 🙂",
]
LONG = "The harbour froze over in the winter of that year. " * 80


@pytest.fixture(scope="module")
def embedder():
    with Stack(MINILM, "--engines", "2") as stack:
        yield stack


@pytest.fixture(scope="module")
def reranker():
    with Stack(MS_MARCO) as stack:
        yield stack


@cache
def reference(model, head=""):
    return transformers.AutoTokenizer.from_pretrained(model), getattr(transformers, f"AutoModel{head}").from_pretrained(
        model
    )


@torch.no_grad()
def mean_states(model, texts, max_length=None):
    tokenizer, encoder = reference(model)
    inputs = [tokenizer(text, return_tensors="pt", truncation=True, max_length=max_length) for text in texts]
    return torch.stack([encoder(**each).last_hidden_state[0].mean(0) for each in inputs])


@torch.no_grad()
def logits_of(model, *texts):
    tokenizer, classifier = reference(model, "ForSequenceClassification")
    return classifier(**tokenizer(*texts, return_tensors="pt", padding=True, truncation=True)).logits


def unit(vectors):
    return torch.nn.functional.normalize(vectors, dim=-1)


def embed(stack, given, **options):
    answer = stack.client().embeddings.create(model=stack.model, input=given, **options)
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return torch.tensor([each.embedding for each in answer.data])


def post(stack, path, **body):
    status, answer = stack.request(path, body)
    assert status == 200, answer
    return answer


def printed_example(stack):
    return stack.log.partition("Try:\n")[2].partition("\n")[0]


def assert_close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), expected, atol=1e-4, rtol=1e-4)


def test_the_openai_client_gets_transformers_vectors_in_every_form(embedder):
    expected, token_ids = mean_states(MINILM, TEXTS), reference(MINILM)[0](TEXTS).input_ids
    vectors = embed(embedder, TEXTS)
    assert_close(vectors, unit(expected))
    assert torch.equal(embed(embedder, TEXTS, encoding_format="float"), vectors)
    assert torch.equal(embed(embedder, token_ids), vectors)
    assert torch.equal(embed(embedder, token_ids[1]), embed(embedder, TEXTS[1]))
    assert_close(embed(embedder, TEXTS, dimensions=64), unit(expected[:, :64]))
    assert post(embedder, "/v1/embeddings", input=TEXTS)["usage"]["prompt_tokens"] == sum(map(len, token_ids))


def test_teis_embed_gives_a_bare_array_and_cuts_unless_told_not_to(embedder):
    assert_close(post(embedder, "/embed", inputs=LONG, normalize=False), mean_states(MINILM, [LONG], 256))
    status, error = embedder.request("/embed", {"inputs": LONG, "truncate": False})
    assert (status, error["error_type"]) == (422, "validation")


def test_a_long_input_is_refused_by_its_index_unless_it_is_to_be_cut(embedder):
    with pytest.raises(openai.BadRequestError, match=r"256 tokens, but input\[300\] has 882"):
        embed(embedder, ["a"] * 300 + [LONG] + ["a"] * 300 + [LONG])
    for keep, length in ((-1, 256), (20, 20)):
        found = embed(embedder, LONG, extra_body={"truncate_prompt_tokens": keep})
        assert_close(found, unit(mean_states(MINILM, [LONG], length)))


def test_an_embedding_model_scores_by_cosine(embedder):
    vectors = unit(mean_states(MINILM, [QUERY, *TEXTS]))
    scores = [each["score"] for each in post(embedder, "/score", text_1=QUERY, text_2=TEXTS)["data"]]
    assert_close(scores, vectors[1:] @ vectors[0])


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, "is an embedding model"),
        ("/v1/completions", {"prompt": "Hi", "stream": True}, "Send text to /v1/embeddings"),
        ("/v1/responses", {"input": "Hi"}, "is an embedding model"),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}, "is an embedding model"),
        ("/classify", {"input": "Hi"}, "is an embedding model"),
        ("/v1/embeddings", {"input": []}, "1 to 2048 items"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "1 to 2048 items"),
        ("/v1/embeddings", {"input": ["a", ""]}, "input[1] is empty"),
        ("/v1/embeddings", {"input": ["a", {"text": "b"}]}, "input[1]: Expected"),
        ("/v1/embeddings", {"input": [[5], [5, -1]]}, "input[1][1]"),
        ("/v1/embeddings", {"input": [[5], [99_000]]}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "at most the model's 384"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "no prompt named 'query'"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype is not supported"),
        ("/score", {"queries": ["a", "b"], "documents": TEXTS}, "2 queries for 3 documents"),
        ("/v1/rerank", {"query": "a", "documents": [{"title": "b"}]}, "documents[0] has no text"),
    ],
)
def test_a_request_that_the_model_cannot_serve_is_told_why(embedder, path, body, message):
    status, answer = embedder.request(path, body | {"model": MINILM})
    assert status == 400
    assert message in answer["error"]["message"]


def test_the_example_that_the_server_prints_is_one_that_its_model_answers(embedder, reranker):
    for stack in (embedder, reranker):
        _, url, *_, body = shlex.split(wait_for(partial(printed_example, stack), "the example"))
        assert stack.request(url.removeprefix(stack.url), json.loads(body))[0] == 200


def test_a_chat_model_says_that_it_does_not_embed(tiny_stack):
    with pytest.raises(openai.BadRequestError, match="generates text"):
        embed(tiny_stack, "Hi")


def test_batch_takes_embeddings_and_the_other_routes(embedder, tmp_path):
    pair = {"query": QUERY, "documents": TEXTS}
    bodies = {"/v1/embeddings": {"input": TEXTS}, "/embed": {"inputs": TEXTS}, "/v2/rerank": pair, "/rerank": pair}
    bodies["/score"] = {"text_1": QUERY, "text_2": TEXTS}
    given, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    given.write_text(
        "\n".join(json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in bodies.items())
    )
    command = [*BATON, "batch", "-i", given, "-o", results, "--url", embedder.url]
    subprocess.run(command, env=clean_environment(), check=True, timeout=PATIENCE)
    answers = {
        line["custom_id"]: line["response"]["body"] for line in map(json.loads, results.read_text().splitlines())
    }
    assert [each["embedding"] for each in answers["/v1/embeddings"]["data"]] == answers["/embed"]
    assert answers["/v2/rerank"]["results"][0] == {"index": 1, "relevance_score": answers["/score"]["data"][1]["score"]}


@pytest.mark.parametrize("count", [400, pytest.param(10_000, marks=pytest.mark.full)])
def test_an_engine_that_is_killed_changes_no_bit_of_any_vector(embedder, count):
    rng, words = Random(0), " ".join(TEXTS).split()
    passages = [" ".join(rng.choices(words, k=rng.randint(3, 12))) for _ in range(count)]

    def embed_all(size):
        def some(start):
            answer = post(embedder, "/v1/embeddings", input=passages[start : start + size], encoding_format="base64")
            return [array("f", b64decode(each["embedding"])).tobytes() for each in answer["data"]]

        with ThreadPoolExecutor(2) as pool:
            return [vector for part in pool.map(some, range(0, count, size)) for vector in part]

    wait_for(lambda: len(embedder.replicas("engine")) == 2, "both engines")
    calm, losses = embed_all(37), embedder.log.count("Lost engine")
    with ThreadPoolExecutor(1) as background:
        disturbed = background.submit(embed_all, count // 5)
        busy = wait_for(lambda: [each for each in embedder.replicas("engine") if each["waiting"]], "queued inputs")
        os.kill(busy[0]["pid"], signal.SIGKILL)
        assert disturbed.result() == calm
    assert embedder.log.count("Lost engine") == losses + 1
    assert "calls to resume: 0" not in embedder.log


def test_the_cohere_clients_get_the_cross_encoders_scores(reranker):
    documents = [*TEXTS, LONG]
    expected = logits_of(MS_MARCO, [QUERY] * 4, documents)[:, 0]
    order, address = expected.argsort(descending=True).tolist(), {"api_key": "unused", "base_url": reranker.url}
    results = cohere.ClientV2(**address).rerank(model=MS_MARCO, query=QUERY, documents=documents).results
    assert [each.index for each in results] == order
    assert_close([each.relevance_score for each in results], expected[order])
    objects = [{"text": text} for text in documents]
    (best,) = cohere.Client(**address).rerank(query=QUERY, documents=objects, top_n=1, return_documents=True).results
    assert (best.index, best.relevance_score, best.document.text) == (1, results[0].relevance_score, TEXTS[1])


def test_teis_and_vllms_routes_give_the_same_scores(reranker):
    logits = logits_of(MS_MARCO, [QUERY] * 3, TEXTS)[:, 0]
    best = post(reranker, "/rerank", query=QUERY, texts=TEXTS, return_text=True)[0]
    assert best == {"index": 1, "score": pytest.approx(logits[1].sigmoid().item(), abs=1e-5), "text": TEXTS[1]}
    assert_close(
        [each["score"] for each in post(reranker, "/score", queries=[QUERY] * 3, documents=TEXTS)["data"]], logits
    )
    batch = post(reranker, "/predict", inputs=[[QUERY, text] for text in TEXTS], raw_scores=True)
    assert_close([each[0]["score"] for each in batch], logits)
    assert post(reranker, "/predict", inputs=[QUERY, TEXTS[0]], raw_scores=True) == batch[0]
    (classified,) = post(reranker, "/classify", input=QUERY)["data"]
    assert_close(classified["probs"], logits_of(MS_MARCO, [QUERY])[0].sigmoid())
    assert reranker.request("/score", {"text_1": QUERY, "text_2": LONG})[0] == 400
    assert "is a reranker" in reranker.request("/v1/embeddings", {"input": "a"})[1]["error"]["message"]


@pytest.mark.full
@pytest.mark.parametrize(("model", "limit"), [(MPNET, 384), (E5, 512), (MULTILINGUAL, 128)])
def test_other_embedding_models_give_transformers_vectors(model, limit):
    expected = mean_states(model, [*TEXTS, LONG], limit)
    with Stack(model) as stack:
        found = embed(stack, [*TEXTS, LONG], extra_body={"truncate": True})
    assert_close(found, expected if model == MULTILINGUAL else unit(expected))


@pytest.mark.full
def test_a_classifier_gives_transformers_probabilities():
    expected = logits_of(SST2, TEXTS).softmax(1)
    with Stack(SST2) as stack:
        data, predicted = post(stack, "/classify", input=TEXTS)["data"], post(stack, "/predict", inputs=TEXTS[0])
    assert_close([each["probs"] for each in data], expected)
    assert [each["label"] for each in data] == [("NEGATIVE", "POSITIVE")[index] for index in expected.argmax(1)]
    assert predicted[0] == {"label": data[0]["label"], "score": max(data[0]["probs"])}
