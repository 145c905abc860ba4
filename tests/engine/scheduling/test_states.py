"""A hybrid model's checkpoints give it the prefix hits of any other model. test_scheduler.py fuzzes its state pages."""

import os
import random
import subprocess
import sys

import pytest

from baton_engine.scheduling.plan import OutOfMemory, SequenceFailed
from baton_shared.errors import RequestError
from baton_shared.messages.engine import Adapter
from baton_shared.prefix import BLOCK_SIZE, PrefixChain
from tests.support.paper_engine import Rig, ask
from tests.support.paper_executor import VOCAB_SIZE, expected_answer, fold

CONTEXT = 16384
STEP_LOOPS = pytest.mark.parametrize(
    "loop", [{}, {"in_flight": 2, "async_scheduling": True}, {"max_drafts": 4}], ids=["plain", "async", "drafts"]
)


def hybrid(**limits):
    return Rig(**{"num_blocks": 2048, "step": 512, "num_state_pages": 16} | limits)


def text(seed, count):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def answer(rig, *requests):
    """Returns the hit of each."""
    for request in requests:
        rig.add(request, CONTEXT)
    rig.finish()
    assert all(rig.answers[request.id] == expected_answer(request, CONTEXT) for request in requests)
    return [rig.started[request.id].cached_tokens for request in requests]


def rows_computed(rig):
    return sum(len(plan.token_ids) for plan in rig.executor.plans)


def test_the_paper_model_is_the_same_in_every_process(pytestconfig):
    """Otherwise a seed that fails would not fail again."""
    code = "from tests.support.paper_executor import fold; print(fold(fold(0, 1, None), 2, 'adapter'))"
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath, env=environment)
    assert int(printed) == fold(fold(0, 1, None), 2, "adapter")


@STEP_LOOPS
@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_each_of_twenty_turns_computes_its_new_tokens_and_at_most_two_blocks_more(loop, drops_reasoning):
    rig, rng, history, new_tokens = hybrid(num_state_pages=12, **loop), random.Random(0), [], 0
    opening = [7, 8, 9, 8] if drops_reasoning else []  # of the reasoning, which ends the prompt
    for turn in range(20):
        message = text(turn, rng.randint(5, 40))
        history += message
        (hit,) = answer(rig, ask(turn, history + opening, max_tokens=rng.randint(20, 50)))
        assert len(history + opening) - hit <= new_tokens + len(message + opening) + 2 * BLOCK_SIZE
        kept = rig.answers[turn][10:] if drops_reasoning else rig.answers[turn]
        history += kept
        new_tokens = len(kept) if drops_reasoning else 0


@pytest.mark.parametrize("together", [False, True])
def test_a_shared_system_prompt_is_a_hit_from_the_third_request_on(together):
    rig, system = hybrid(), text(0, 2000)
    requests = [ask(number, [*system, 5 + number, *text(number, 60)], max_tokens=2) for number in range(5)]
    hits = answer(rig, *requests) if together else [answer(rig, request)[0] for request in requests]
    assert hits == [0, 0, 2000, 2000, 2000]


@STEP_LOOPS
def test_the_choices_of_one_request_compute_its_prompt_once(loop):
    assert answer(hybrid(**loop), *(ask(number, text(0, 200)) for number in range(4))) == [0, 192, 192, 192]


def test_checkpoints_cost_a_prompt_no_step():
    rig = hybrid(checkpoint_interval=64)
    answer(rig, ask(0, text(0, 300), max_tokens=1))
    assert [plan.counts for plan in rig.executor.plans] == [[300]]
    assert answer(rig, ask(1, [*text(0, 300)[:250], 5], max_tokens=1)) == [192]


def test_a_long_answer_holds_two_pages_and_leaves_one_checkpoint_at_its_end():
    rig, held = hybrid(), []
    rig.executor.fault = lambda plan: held.append(rig.scheduler.states.pool.num_used)
    answer(rig, ask(0, text(0, 28), max_tokens=300))
    assert max(held) == 2
    prompt_end, answer_end = PrefixChain().extend(text(0, 28) + rig.answers[0])[::19]
    assert rig.scheduler.pool.digests.joined() == prompt_end + answer_end


def test_more_requests_than_pages_wait_their_turn_and_none_is_preempted():
    rig = hybrid(num_state_pages=4)
    answer(rig, *(ask(number, text(number, 30), max_tokens=40) for number in range(8)))
    assert max(len(plan.slots) for plan in rig.executor.plans) == 3 and rig.scheduler.load.preemptions == 0


def test_a_step_that_runs_out_of_memory_costs_a_stream_at_most_a_block():
    rig, failures = hybrid(), [OutOfMemory]

    def fault(plan):
        if plan.starts == [90] and failures:
            raise failures.pop()

    rig.executor.fault = fault
    answer(rig, ask(0, text(0, 20), max_tokens=100))
    assert rows_computed(rig) == 119 + 90 - 80


def test_a_request_that_fails_costs_the_others_nothing():
    rig = hybrid(prefix_caching=False)

    def fault(plan):
        for load in plan.adapter_loads:
            raise SequenceFailed(load.slot, RequestError("no such adapter"))

    rig.executor.fault = fault
    request = rig.add(ask(0, text(0, 20), max_tokens=30)).request
    rig.step()
    rig.add(ask(1, [1], adapter=Adapter("bad", "bad")))
    rig.finish()
    assert list(rig.errors) == [1] and rig.answers[0] == expected_answer(request) and rows_computed(rig) == 49


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_only_the_request_that_cannot_fit_alone_fails(prefix_caching):
    rig = hybrid(step=64, prefix_caching=prefix_caching)

    def fault(plan):
        if 99 in plan.token_ids:
            raise OutOfMemory

    rig.executor.fault = fault
    rig.add(ask(9, [1] * 107 + [99, 1]))
    answer(rig, *(ask(number, text(number, 30), max_tokens=40) for number in range(2)))
    assert list(rig.errors) == [9]
