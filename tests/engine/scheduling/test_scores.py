"""Prompt logprobs of a shared prefix are computed once, and only for those who may share its blocks."""

import pytest
from msgspec.structs import replace

from baton_engine.scheduling.scores import ScoreCache
from baton_engine.scheduling.sequence import Sequence
from baton_shared.messages.engine import Adapter, Logprobs
from tests.support.paper_engine import Rig, ask

CONTEXT = [position % 5 for position in range(96)]


def scored(number, prompt, top=0, **fields):
    request = ask(number, prompt, max_tokens=0, **fields)
    return replace(request, sampling=replace(request.sampling, prompt_logprobs=top))


def cached_tokens(rig, *requests):
    for request in requests:
        rig.add(request)
    rig.finish()
    for request in requests:
        assert [-each.logprob for each in rig.started[request.id].prompt_logprobs] == request.prompt.token_ids[1:]
    return [rig.started[request.id].cached_tokens for request in requests]


@pytest.mark.parametrize("limits", [{"step": 40}, {"step": 512}, {"in_flight": 2, "async_scheduling": True}], ids=str)
def test_choices_that_arrive_together_compute_only_the_last_block_of_their_context_again(limits):
    choices = [scored(number, [*CONTEXT, number, 1]) for number in range(4)]
    assert cached_tokens(Rig(**limits), *choices) == [0, 80, 80, 80]


@pytest.mark.parametrize("other", [{"top": 1}, {"cache_salt": "other"}, {"adapter": Adapter("a", "a")}], ids=str)
def test_scores_are_not_shared_between_requests_that_differ(other):
    rig = Rig()
    assert cached_tokens(rig, scored(0, CONTEXT)) == cached_tokens(rig, scored(1, CONTEXT, **other)) == [0]


def test_a_choice_goes_on_when_the_one_that_it_waited_for_is_cancelled():
    rig = Rig(step=40)
    first, second = rig.add(scored(0, CONTEXT)), rig.add(scored(1, CONTEXT))
    rig.step()
    assert not second.is_running
    rig.scheduler.remove(first)
    rig.finish()
    assert len(rig.started[1].prompt_logprobs) == 95 and rig.started[1].cached_tokens == 16


def test_the_oldest_scores_make_way():
    cache = ScoreCache(max_bytes=6000)
    for salt in "abc":
        sequence = Sequence(scored(0, CONTEXT, cache_salt=salt), 128)
        sequence.prompt_logprobs = [Logprobs(-1.0, 1, [], [])] * 95
        cache.store(sequence, 0, 95)
    found = [Sequence(scored(0, CONTEXT, cache_salt=salt), 128) for salt in "ac"]
    for sequence in found:
        cache.fill(sequence)
    assert [len(sequence.prompt_logprobs) for sequence in found] == [0, 95]
