"""What the sampling fields do to a whole answer, judged by transformers' own logits processors."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor

from baton_shared.errors import RequestError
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
        (ask([1] * 2048), "maximum context length is 2048 tokens"),
    ],
)
def test_the_engine_checks_a_request_itself(engine, wrong, named):
    with pytest.raises(RequestError, match=named):
        engine.run(wrong)
