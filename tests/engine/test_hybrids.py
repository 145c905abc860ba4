"""A hybrid model's engine, sized as it sizes itself, hits its cache and keeps its bits when a step is lost."""

import pytest
from msgspec.structs import replace

from baton_engine.models.recurrent import Recurrent
from baton_shared.messages.tenant import Tenant
from baton_shared.prefix import BLOCK_SIZE
from tests.support.engines import Engine, ask
from tests.support.families import case_params
from tests.support.family_checkpoints import family_checkpoint
from tests.support.models import random_ids

CONTEXT = 16384


@pytest.fixture(scope="module", params=case_params(["qwen3_5_text", "lfm2", "nemotron_h"], quick=["qwen3_5_text"]))
def started(request, tmp_path_factory):
    model = family_checkpoint(tmp_path_factory.mktemp("hybrid"), request.param, max_position_embeddings=CONTEXT)
    return Engine(model, kv_cache_tokens=CONTEXT, max_num_seqs=4)


@pytest.fixture
def engine(started):
    return started.restart()


def uncached(engine, *requests):
    return engine.restart(prefix_caching=False).run(*requests)


@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_each_of_twenty_turns_computes_its_new_tokens_and_at_most_two_blocks_more(engine, drops_reasoning):
    history, new_tokens, opening = [], 0, [7, 8, 9] if drops_reasoning else []
    for turn in range(20):
        message = random_ids(5 + turn, seed=turn)
        history += message
        request = ask(history + opening, max_tokens=20 + turn, seed=turn, logprobs=1)
        (answer,) = engine.run(request)
        assert len(history) - answer.cached_tokens <= new_tokens + len(message) + 2 * BLOCK_SIZE
        kept = answer.token_ids[10:] if drops_reasoning else answer.token_ids
        history += kept
        new_tokens = len(kept) if drops_reasoning else 0
    assert uncached(engine, request) == [answer]


def test_a_shared_system_prompt_is_a_hit_from_the_third_request_on(engine):
    requests = [ask([*random_ids(2000), 5 + at, *random_ids(40, seed=at)], 2, logprobs=1) for at in range(4)]
    answers = [engine.run(request)[0] for request in requests]
    assert [answer.cached_tokens for answer in answers[2:]] == [2000, 2000]
    assert uncached(engine, requests[-1]) == answers[-1:]


def test_the_choices_of_a_request_share_its_prompt_and_not_their_states(engine):
    choices = [replace(ask(random_ids(200), 20, logprobs=1), choice=at, tenant=Tenant(1)) for at in range(3)]
    answers = engine.run(*choices)
    assert [answer.cached_tokens for answer in answers] == [0, 192, 192]
    assert answers == [uncached(engine, choice)[0] for choice in choices] and answers[0] != answers[1]


@pytest.mark.parametrize("limits", [{}, {"in_flight": 2, "async_scheduling": True}, {"prefix_caching": False}], ids=str)
def test_steps_that_run_out_of_memory_after_a_state_has_advanced_change_no_bit(engine, limits, monkeypatch):
    requests = [ask(random_ids(30 + at, seed=at), 30, logprobs=1) for at in range(3)]
    undisturbed, run, calls = engine.run(*requests), Recurrent.run, []

    def run_and_fail(*arguments):
        run(*arguments)
        calls.append(None)
        if len(calls) in (3, 20, 41):
            raise MemoryError

    monkeypatch.setattr(Recurrent, "run", run_and_fail)
    monkeypatch.setattr(engine.core.executor, "buckets", [])  # A replayed step calls no layer.
    assert engine.restart(**limits | {"max_step_tokens": 24}).run(*requests) == undisturbed
    assert len(calls) > 41 and engine.core.scheduler.states.pool.num_used == 0


def test_a_sequence_holds_no_more_pages_after_ten_thousand_tokens_than_after_a_thousand(engine, monkeypatch):
    pool, submit, held = engine.core.scheduler.states.pool, engine.core.executor.submit, {}

    def note_pages(plan):
        held[plan.starts[0]] = pool.num_used
        return submit(plan)

    monkeypatch.setattr(engine.core.executor, "submit", note_pages)
    for context in (1000, 10000):
        engine.run(ask(random_ids(context), 40))
        assert max(held[position] for position in range(context, context + 39)) == 2
