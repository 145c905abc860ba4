"""Each sampling field and limit has its effect, through the real stack on a tiny random model."""

import pytest

from tests.support.checkpoints import END_TOKEN_ID, VOCAB_SIZE

CONTEXT = 2048


@pytest.fixture
def post(tiny_stack):
    def post(**fields):
        body = {"prompt": [5, 6, 7], "seed": 1, "ignore_eos": True, "return_token_ids": True} | fields
        return tiny_stack.request("/v1/completions", body)

    return post


@pytest.fixture
def answer(post):
    def answer(**fields):
        status, body = post(**fields)
        assert status == 200, body
        return body["choices"][0] | body["usage"]

    return answer


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.3},
        {"top_p": 0.3},
        {"top_k": 3},
        {"min_p": 0.5},
        {"typical_p": 0.2},
        {"seed": 2},
        {"seed": -2},
        {"seed": 2**64 - 1},
    ],
)
def test_a_sampling_field_changes_the_answer_and_repeatably(answer, fields):
    assert answer()["token_ids"] != answer(**fields)["token_ids"] == answer(**fields)["token_ids"]


def test_neutral_values_and_nulls_change_nothing(answer):
    neutral = {"top_p": 1, "top_k": -1, "min_p": 0, "typical_p": 1, "repetition_penalty": 1, "best_of": 1, "stop": ""}
    harmless = {"user": "me", "metadata": {"a": "b"}, "n": None, "stream": None, "some_future_field": None}
    assert answer(**neutral, **harmless)["token_ids"] == answer(top_k=10**30)["token_ids"] == answer()["token_ids"]


@pytest.mark.parametrize("seed", [None, -1])
def test_with_no_seed_each_prompt_draws_its_own(post, seed):
    first, second = post(seed=seed, prompt=[[5], [5]], temperature=5)[1]["choices"]
    assert first["token_ids"] != second["token_ids"]


@pytest.mark.parametrize("fields", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 10}])
def test_a_penalty_makes_tokens_repeat_less(answer, fields):
    plain, penalised = (answer(temperature=0, max_tokens=100, **more)["token_ids"] for more in ({}, fields))
    assert len(set(penalised)) > len(set(plain))


def test_logit_bias_and_allowed_token_ids_steer_the_draw(answer):
    assert set(answer(logit_bias={"40": 100})["token_ids"]) == {40}
    assert set(answer(allowed_token_ids=[40, 41], temperature=100)["token_ids"]) == {40, 41}


def test_the_end_token_stops_an_answer_unless_it_is_early_or_ignored(answer):
    ending = {"logit_bias": {END_TOKEN_ID: 100}, "ignore_eos": False}
    stopped = answer(**ending)
    assert (stopped["text"], stopped["finish_reason"], stopped["completion_tokens"]) == ("", "stop", 1)
    assert answer(**ending, min_tokens=20, max_tokens=30)["completion_tokens"] == 21
    ignoring = ending | {"ignore_eos": True, "max_tokens": 3}
    assert answer(**ignoring)["text"] == ""
    assert answer(**ignoring, skip_special_tokens=False)["text"] == "<|im_end|>" * 3


def test_cached_tokens_are_reported_and_a_salt_keeps_caches_apart(answer):
    def cached(salt):
        return answer(prompt=list(range(100, 140)), cache_salt=salt)["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("one", "one", "other")] == [0, 32, 0]


def test_a_prompt_may_fill_the_context_but_for_one_token_or_wholly_if_it_is_only_scored(answer, post):
    for fields in ({}, {"max_tokens": 10**30}):
        last = answer(prompt=[9] * (CONTEXT - 1), **fields)
        assert (last["completion_tokens"], last["finish_reason"]) == (1, "length")
    assert len(answer(prompt=[9] * CONTEXT, max_tokens=0, echo=True, logprobs=0)["logprobs"]["tokens"]) == CONTEXT
    for length in (CONTEXT, CONTEXT + 1):
        status, body = post(prompt=[[9], [9] * length], stream=True)
        assert (status, body["error"]["param"]) == (400, "prompt[1]")
        assert f"maximum context length is {CONTEXT} tokens" in body["error"]["message"]
        assert f"resulted in {length} tokens" in body["error"]["message"]


def test_truncation_keeps_either_end_of_the_prompt(answer):
    assert answer(prompt=[3, 4, 5, 6, 7], truncate_prompt_tokens=3) == answer()
    assert answer(prompt=[5, 6, 7, 8, 9], truncate_prompt_tokens=3, truncation_side="right") == answer()
    assert answer(prompt=[9] * 3000, truncate_prompt_tokens=-1)["total_tokens"] == CONTEXT


@pytest.mark.parametrize("param", ["logit_bias", "stop_token_ids", "allowed_token_ids", "prompt"])
@pytest.mark.parametrize("token", [VOCAB_SIZE, -1, 10**30])
def test_a_token_outside_the_vocabulary_is_refused_by_field(post, param, token):
    status, body = post(**{param: {token: 1} if param == "logit_bias" else [token]})
    assert status == 400 and body["error"]["param"].startswith(param)


def test_tokenize_and_models_say_what_vllm_says(tiny_stack):
    status, body = tiny_stack.request("/tokenize", {"prompt": "x a", "return_token_strs": True})
    assert (status, body["count"], body["max_model_len"], body["token_strs"]) == (200, 2, CONTEXT, ["x", "Ġa"])
    with tiny_stack.client() as client:
        [card] = client.models.list()
        assert (card.id, card.max_model_len) == (tiny_stack.model, CONTEXT)
        assert client.models.retrieve(card.id) == card


def test_tokenize_and_detokenize_take_llama_cpps_fields(tiny_stack):
    ids = tiny_stack.request("/tokenize", {"content": "x 🦊"})[1]["tokens"]
    assert tiny_stack.request("/detokenize", {"tokens": ids})[1]["content"] == "x 🦊"
    tokens = tiny_stack.request("/tokenize", {"content": "x 🦊", "with_pieces": True})[1]["tokens"]
    assert [token["id"] for token in tokens] == ids and (tokens[0]["piece"], tokens[-1]["piece"]) == ("x", [0x8A])
