"""Whole models, and a whole server, are right on the triton back end under Triton's interpreter."""

import pytest

from tests.support.families import CASES, build_case, case_params
from tests.support.models import Sequence, load, random_ids
from tests.support.stack import Stack

pytest.importorskip("triton")

IDS = random_ids(34)


@pytest.mark.parametrize("case", case_params(CASES, quick=["llama", "mpt", "gemma4"]))
def test_each_family_matches_its_reference_in_a_mixed_batch(case, tmp_path):
    expected, driver = build_case(tmp_path, case, IDS), load(tmp_path, "triton")
    for logits in driver.together([Sequence(IDS), Sequence(IDS[:2])], [33, 1]):
        driver.assert_close(logits, expected[: len(logits)])


@pytest.mark.full
def test_a_server_answers_with_the_cpu_back_ends_tokens(tiny_model, tiny_stack):
    def answers(stack):
        create = stack.client().completions.create
        request = {"model": stack.model, "prompt": "one, two, three, four, five, six,", "max_tokens": 4, "logprobs": 1}
        choices = create(**request, temperature=0).choices + create(**request, seed=7, top_p=0.9, n=3).choices
        return [choice.logprobs.tokens for choice in choices]

    with Stack(tiny_model, "--backend", "triton", "--device", "cpu") as stack:
        [engine] = stack.replicas("engine")
        assert (engine["backend"], engine["fallbacks"]) == ("triton", [])
        assert answers(stack) == answers(tiny_stack)
