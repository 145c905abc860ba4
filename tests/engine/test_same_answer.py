"""A request's tokens and logprobs are the same, bit for bit, whatever else the engine does."""

import random

import pytest
import torch
from msgspec.structs import replace

from baton_engine.kernels.quantize import QUANTIZERS
from baton_shared.messages.prompt import ThinkingBudget
from tests.support.checkpoints import SMOL, tiny_checkpoint
from tests.support.encoded_weights import FORMS, encoded_weight
from tests.support.engines import Engine, ask
from tests.support.families import FAMILY_CASES, case_params, write_case

SAMPLINGS = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.9, "top_p": 0.95, "top_k": 50, "seed": 7},
    "penalised": {"seed": 8, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_tokens": 5},
    "restricted": {
        "allowed_token_ids": [5, 6, 7],
        "bad_words_token_ids": [[5, 5], [6, 7, 6]],
        "thinking": ThinkingBudget(8, [8], [9, 10], is_open=True),
        "logprob_token_ids": [5, 9],
    },
}
WINDOWED = {"family": "mistral", "sliding_window": 36, "layer_types": ["sliding_attention", "full_attention"]}
TINY = {"tiny": {}, "tiny-int8": {}, "tiny-windows": WINDOWED}


def ids(seed, count):
    return random.Random(seed).choices(range(3, 300), k=count)


def engine_with_encoded_weights(path, form):
    """Every matrix, the embedding table too, is replaced at load by a random one in that in-memory layout."""
    generator = torch.Generator().manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(QUANTIZERS, "int8", lambda x: encoded_weight(form, x.outputs, x.inputs, generator, x.bias)[0])
        return Engine(tiny_checkpoint(path, dtype="bfloat16"), speculative_ngram=4, quantization="int8")


@pytest.fixture(
    scope="module",
    params=case_params([*TINY, "real", *FORMS, *FAMILY_CASES], quick=[*TINY, "q4_k", "gemma4", "qwen3_5_text"]),
)
def engine(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("same")
    if request.param in FORMS:
        return engine_with_encoded_weights(path, request.param)
    if request.param == "real":
        model = SMOL
    elif request.param in TINY:
        model = tiny_checkpoint(path, dtype="bfloat16", **TINY[request.param])
    else:
        model = write_case(path, request.param)
    return Engine(model, speculative_ngram=4, quantization="int8" if request.param == "tiny-int8" else None)


@pytest.fixture(scope="module")
def requests():
    return [ask(ids(0, 41), max_tokens=14, logprobs=3, **sampling) for sampling in SAMPLINGS.values()]


@pytest.fixture(scope="module")
def alone(engine, requests):
    answers = [engine.restart().run(request)[0] for request in requests]
    assert all(len(answer.logprobs) == 14 for answer in answers)
    return answers


def test_among_fifteen_others(engine, requests, alone):
    others = [ask(ids(seed, 3 * seed), max_tokens=seed + 4, seed=seed, top_p=0.5) for seed in range(1, 14)]
    assert engine.restart(prefix_caching=False).run(*others[:6], *requests, *others[6:])[6:10] == alone


@pytest.mark.parametrize("chunk", [1, 7, 16, 33])
def test_with_any_prefill_chunk_size(engine, requests, alone, chunk):
    assert engine.restart(max_step_tokens=chunk).run(*requests) == alone


def test_from_a_warm_prefix_cache(engine, requests, alone):
    engine.restart().run(ask(ids(0, 41)[:35], max_tokens=1))
    answers = engine.run(*requests)
    assert answers == alone and all(answer.cached_tokens == 32 for answer in answers)


def test_after_preemption(engine):
    """The prompts are short, since a sequence that has filled its window needs no more blocks."""
    growing = [ask(ids(0, 14), max_tokens=26, logprobs=3, **sampling) for sampling in SAMPLINGS.values()]
    undisturbed = engine.restart().run(*growing)
    assert engine.restart(num_blocks=6 * len(engine.cache_groups), prefix_caching=False).run(*growing) == undisturbed
    assert engine.load.preemptions > 0


def test_when_resumed_from_its_tokens_on_a_new_engine(engine, requests, alone):
    resumed = [
        replace(request, output_ids=answer.token_ids[:9]) for request, answer in zip(requests, alone, strict=True)
    ]
    for answer, whole in zip(engine.restart().run(*resumed), alone, strict=True):
        assert (answer.token_ids, answer.logprobs) == (whole.token_ids, whole.logprobs[9:])


@pytest.mark.parametrize("num_blocks", [64, 11])
def test_with_the_next_step_launched_before_this_one_is_read(engine, requests, alone, num_blocks):
    num_blocks *= len(engine.cache_groups)
    engine.restart(in_flight=2, async_scheduling=True, num_blocks=num_blocks, prefix_caching=False)
    stopping = replace(requests[1].sampling, stop_token_ids=[alone[1].token_ids[4]])
    *answers, stopped = engine.run(*requests, replace(requests[1], sampling=stopping))
    assert answers == alone
    assert stopped.finish_reason == "stop" and stopped.token_ids == alone[1].token_ids[: len(stopped.token_ids)]


def test_with_padded_steps(engine, requests, alone, monkeypatch):
    monkeypatch.setattr(engine.core.executor, "buckets", [8])
    assert engine.restart().run(*requests) == alone


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_with_guessed_tokens(engine, temperature):
    # Few tokens are allowed, so even a random model repeats itself.
    request = ask([5, 6, 7] * 8, max_tokens=40, logprobs=2, temperature=temperature, allowed_token_ids=[5, 6, 7])
    plain = engine.restart().run(request)
    assert engine.restart(max_drafts=4).run(request) == plain
    assert engine.load.accepted_tokens > 0


def test_prompt_logprobs_whole_chunked_and_behind_a_cached_prefix(engine):
    request = ask(ids(3, 90), max_tokens=0, prompt_logprobs=2)
    (whole,) = engine.restart().run(request)
    assert len(whole.prompt_logprobs) == 89 and not whole.token_ids
    assert engine.run(request) == [whole]
    assert engine.restart(max_step_tokens=13).run(request) == [whole]


def test_choices_that_are_scored_behind_one_context(engine):
    choices = [ask(ids(3, 80) + ids(seed, 4), max_tokens=1, prompt_logprobs=2) for seed in range(4, 8)]
    cold = [engine.restart().run(choice)[0] for choice in choices]
    together = engine.restart().run(*choices)
    assert together == cold and together[-1].cached_tokens == 64
