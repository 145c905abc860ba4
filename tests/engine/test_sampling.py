"""What the sampling fields do to a whole answer, judged by transformers' own logits processors."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, NoBadWordsLogitsProcessor, RepetitionPenaltyLogitsProcessor

from baton_shared.errors import RequestError
from baton_shared.messages.prompt import ThinkingBudget
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.engines import Engine, ask

PROMPT = [10, 20, 30, 20, 40]


@pytest.fixture(scope="module", params=["cpu", "reference"])
def engine(request, tiny_model):
    return Engine(tiny_model, backend=request.param)


@pytest.fixture(scope="module")
def logits_after(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32).requires_grad_(False)
    return lambda ids: model(torch.tensor([ids])).logits[:, -1]


def test_penalties_and_bias_change_greedy_tokens_as_defined(engine, logits_after):
    bias, expected = {20: 9.0, 50: 8.0, 60: -100.0}, []
    for _ in range(40):
        logits = RepetitionPenaltyLogitsProcessor(1.4)(
            torch.tensor([PROMPT + expected]), logits_after(PROMPT + expected)
        )
        for token, count in Counter(expected).items():
            logits[0, token] -= 0.7 * count - 0.5
        for token, offset in bias.items():
            logits[0, token] += offset
        expected.append(int(logits.argmax()))
    penalties = {"repetition_penalty": 1.4, "frequency_penalty": 0.7, "presence_penalty": -0.5}
    assert engine.run(ask(PROMPT, 40, temperature=0, logit_bias=bias, **penalties))[0].token_ids == expected
    assert len(set(expected)) < len(expected)


def test_draws_follow_the_models_distribution(engine, logits_after):
    draws = 3000
    answers = engine.run(*(ask(PROMPT, 1, seed=n // 4, choice=n % 4, temperature=0.8) for n in range(draws)))
    counts = Counter(answer.token_ids[0] for answer in answers)
    expected = draws * (logits_after(PROMPT)[0] / 0.8).softmax(0)
    common = [token for token in range(VOCAB_SIZE) if expected[token] >= 10]
    chi_square = sum((counts[token] - expected[token]) ** 2 / expected[token] for token in common)
    assert len(common) >= 5 and chi_square < len(common) + 4 * (2 * len(common)) ** 0.5


def test_a_stop_token_cannot_come_before_min_tokens(engine):
    (answer,) = engine.run(ask(PROMPT, 20, logit_bias={9: 100.0}, stop_token_ids=[9], min_tokens=6))
    assert answer.token_ids.index(9) == 6 and answer.finish_reason == "stop"


def test_bad_words_ban_their_last_token_after_their_others_in_the_answer(engine, logits_after):
    allowed, words, expected = (
        [5, 6, 7, 8],
        [[8], [5, 5], [6, 6], [7, 7], [5, 6, 5], [PROMPT[-1], 5], [PROMPT[-1], 6]],
        [],
    )
    for _ in range(20):
        # vLLM matches only the answer, so a token that no word holds stands in for the prompt.
        logits = NoBadWordsLogitsProcessor(words)(torch.tensor([[0, 0, 0, *expected]]), logits_after(PROMPT + expected))
        expected.append(allowed[int(logits[0, allowed].argmax())])
    request = ask(PROMPT, 20, temperature=0, allowed_token_ids=allowed, bad_words_token_ids=words)
    assert engine.run(request)[0].token_ids == expected


@pytest.mark.parametrize(
    ("budget", "so_far", "expected"),
    [
        (ThinkingBudget(3, [8], [9], is_open=True), [], [5, 5, 5, 9, 5]),
        (ThinkingBudget(0, [8], [9], is_open=True), [], [9, 5]),
        (ThinkingBudget(2, [8], [9]), [], [5, 5, 5, 5]),
        (ThinkingBudget(2, [7, 8], [9, 10, 11]), [5, 7, 8], [5, 5, 9, 10, 11, 5]),
        (ThinkingBudget(2, [8], [9, 10, 11]), [8, 5, 9], [10, 11, 5]),
        (ThinkingBudget(9, [8], [9]), [8, 5, 9], [5] * 12),
        (ThinkingBudget(4, [8], [9]), [8, 5, 9, 8], [5, 5, 9, 5]),
    ],
    ids=["opened by the prompt", "none", "never opened", "long markers", "half closed", "closed early", "reopened"],
)
def test_reasoning_is_closed_once_its_budget_is_spent(engine, budget, so_far, expected):
    request = ask(PROMPT, len(so_far + expected), output_ids=so_far, allowed_token_ids=[5], thinking=budget)
    assert engine.run(request)[0].token_ids == so_far + expected


def test_the_logprobs_of_chosen_tokens_come_in_place_of_the_best(engine, logits_after):
    wanted = [300, 4, 17]
    chosen, best = engine.run(ask(PROMPT, 3, logprobs=0, logprob_token_ids=wanted), ask(PROMPT, 3, logprobs=5))
    assert [len(entry.top_ids) for entry in best.logprobs] == [5] * 3
    for index, entry in enumerate(chosen.logprobs):
        expected = logits_after(PROMPT + chosen.token_ids[:index])[0].log_softmax(0)
        assert entry.top_ids == wanted
        assert entry.top_logprobs == pytest.approx(expected[wanted].tolist(), abs=1e-3)


def test_processed_logprobs_are_those_after_edits_temperature_and_filters(engine, logits_after):
    logits = logits_after(PROMPT)[0]
    biased = int(logits.argsort(descending=True)[6])
    logits[biased] += 30.0
    logits[PROMPT[0]] -= 100.0
    best = logits.topk(5)
    options = {"temperature": 7.0, "top_k": 5, "logit_bias": {biased: 30.0, PROMPT[0]: -100.0}, "logprobs": 8}
    processed, raw = engine.run(ask(PROMPT, 1, processed_logprobs=True, **options), ask(PROMPT, 1, **options))
    (position,) = processed.logprobs
    assert position.top_ids[:5] == best.indices.tolist() and max(position.top_logprobs[5:]) < -9999
    assert position.top_logprobs[:5] == pytest.approx((best.values / 7).log_softmax(0).tolist(), abs=1e-3)
    assert processed.token_ids == raw.token_ids and raw.logprobs[0].top_ids[0] != biased


def test_max_logprobs_raises_the_number_of_top_logprobs(tiny_model, logits_after):
    engine = Engine(tiny_model, max_logprobs=100)
    (answer,) = engine.run(ask(PROMPT, 1, logprobs=100, prompt_logprobs=100))
    expected = logits_after(PROMPT)[0].log_softmax(0).topk(100).values.tolist()
    assert answer.logprobs[0].top_logprobs == pytest.approx(expected, abs=1e-3)
    assert [len(entry.top_ids) for entry in answer.prompt_logprobs] == [100] * 4
    with pytest.raises(RequestError, match="At most 100 top logprobs"):
        engine.run(ask(PROMPT, prompt_logprobs=101))


@pytest.mark.parametrize("so_far", [8, 9, 50])
def test_an_answer_that_is_resumed_beyond_this_engines_context_ends_by_length(engine, so_far):
    (answer,) = engine.run(ask([1] * 2040, 100, output_ids=[5] * so_far))
    assert (answer.token_ids, answer.finish_reason) == ([5] * so_far, "length")


def test_a_request_with_no_token_left_fails_alone_and_is_told_why(engine):
    stuck, plain = engine.run(ask(PROMPT, allowed_token_ids=[9], stop_token_ids=[9], min_tokens=3), ask(PROMPT))
    assert "min_tokens" in stuck.error and plain.finish_reason == "length"


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        (ask([]), "empty"),
        (ask([VOCAB_SIZE]), "prompt"),
        (ask([-1]), "prompt"),
        (ask([1], logit_bias={VOCAB_SIZE: 1.0}), "logit_bias"),
        (ask([1], allowed_token_ids=[-1]), "allowed_token_ids"),
        (ask([1], logprobs=21), "logprobs"),
        (ask([1], logprobs=0, logprob_token_ids=[VOCAB_SIZE]), "logprob_token_ids"),
        (ask([1], bad_words_token_ids=[[1], []]), "bad_words"),
        (ask([1], bad_words_token_ids=[[1, VOCAB_SIZE]]), "bad_words"),
        (ask([1], thinking=ThinkingBudget(1, [1], [])), "reasoning"),
        (ask([1] * 2048), "maximum context length is 2048 tokens"),
    ],
)
def test_the_engine_checks_a_request_itself(engine, wrong, named):
    with pytest.raises(RequestError, match=named):
        engine.run(wrong)
