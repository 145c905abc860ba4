"""The scheduler and the step loop, with a made-up model behind them."""

import random
from contextlib import contextmanager

import pytest

from baton_engine.cache_groups import Full, Window
from baton_engine.scheduling.plan import OutOfMemory, SequenceFailed
from baton_shared.errors import RequestError
from baton_shared.messages.engine import Adapter, Generate, Sampling
from baton_shared.messages.prompt import MediaUnit
from baton_shared.messages.tenant import Tenant
from baton_shared.prefix import BLOCK_SIZE
from tests.support.paper_engine import Rig, ask
from tests.support.paper_executor import (
    CACHE_GROUPS,
    SEEDS,
    VOCAB_SIZE,
    can_shrink,
    expected_answer,
    random_pool_size,
    random_prompt,
    random_states,
    random_step_size,
)

TENANTS = [
    Tenant(),
    Tenant(1),
    Tenant(1),
    Tenant(2, priority=-1),
    Tenant(0, "a", 3),
    Tenant(3, "a", 3),
    Tenant(4, "b", 0.1),
]


def random_request(rng, number, prompt):
    sampling = Sampling(
        seed=number,
        max_tokens=rng.choice([0, 1, 5, 40, 500]),
        stop_token_ids=rng.choice([[], [], [3]]),
        prompt_logprobs=rng.choice([None, None, 0]),
        grammar=rng.choice([None, None, None, "any"]),
    )
    adapter = rng.choice([None, None, *(Adapter(name, name) for name in "abc")])
    request = Generate(
        number, prompt, sampling, adapter=adapter, tenant=rng.choice(TENANTS), isolate=rng.random() < 0.1
    )
    if rng.random() < 0.2:
        answer = expected_answer(request)
        request.output_ids = answer[: len(answer) // 2]
    return request


@pytest.mark.parametrize("seed", SEEDS)
def test_any_mix_of_limits_aborts_and_failed_steps_keeps_the_answers_and_frees_every_block(seed):
    rng = random.Random(seed)
    in_flight = rng.choice([1, 2, 3])
    groups = CACHE_GROUPS[seed % len(CACHE_GROUPS)]
    step = random_step_size(rng, groups)
    rig = Rig(
        num_blocks=random_pool_size(rng, groups, step),
        cache_groups=groups,
        cached_media_rows=rng.choice([0, 30, 1000]),
        max_num_seqs=rng.choice([1, 3, 16]),
        step=step,
        interleaved=rng.choice([1, 5, 200]),
        in_flight=in_flight,
        async_scheduling=in_flight == 2,
        max_drafts=rng.choice([0, 4]) * (in_flight != 2),
        max_loras=rng.choice([1, 2]),
        prefix_caching=rng.random() < 0.9,
        **random_states(rng),
    )
    failure_rate = rng.choice([0, 0.1])

    def fault(plan):
        if can_shrink(plan, groups) and rng.random() < failure_rate:
            raise OutOfMemory

    rig.executor.fault = fault
    stems = [rng.choices(range(VOCAB_SIZE), k=80) for _ in range(2)]
    live = []
    for number in range(14):
        live.append(rig.add(random_request(rng, number, random_prompt(rng, stems, groups))))
        for _ in range(rng.choice([0, 0, 1, 9])):
            rig.step()
        if rng.random() < 0.15:
            rig.scheduler.remove(live.pop(rng.randrange(len(live))))
    rig.finish()
    assert not rig.errors
    for request in (sequence.request for sequence in live):
        assert request.id in rig.finished
        assert rig.answers[request.id] == expected_answer(request)
        if request.sampling.prompt_logprobs is not None:
            assert [-x.logprob for x in rig.started[request.id].prompt_logprobs] == request.prompt.token_ids[1:]


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    rig = Rig(step=40)
    for number in range(4):
        rig.add(ask(number, [1] * 96 + [number], max_tokens=1))
    rig.finish()
    assert sum(len(plan.token_ids) for plan in rig.executor.plans) == 96 + 4
    assert [rig.started[number].cached_tokens for number in range(4)] == [0, 96, 96, 96]


@pytest.mark.parametrize(
    "config", [{}, {"in_flight": 2, "async_scheduling": True}, {"max_drafts": 4}], ids=["plain", "async", "drafts"]
)
@pytest.mark.parametrize("prompt_windows", [1, 19])
def test_a_sequence_of_twenty_windows_holds_no_more_than_two_and_a_steps_worth(config, prompt_windows):
    window, step = 32, 24
    rig = Rig(step=step, cache_groups=(Window(window),), **config)
    held = []
    rig.executor.fault = lambda plan: held.append(rig.scheduler.load.used_blocks * BLOCK_SIZE)
    prompt = random.Random(0).choices(range(VOCAB_SIZE), k=prompt_windows * window)
    request = rig.add(ask(0, prompt, max_tokens=20 * window), context=20 * window).request
    rig.finish()
    assert rig.answers[0] == expected_answer(request, 20 * window)
    assert window < max(held) <= 2 * window + step


def test_a_prefix_hit_ends_where_every_group_can_resume():
    rig, prompt = Rig(cache_groups=(Window(32), Full())), [1] * 100
    first = rig.add(ask(0, prompt, max_tokens=1))
    rig.finish()
    window_blocks = [rig.scheduler.pool.cached[0][digest] for digest in first.prefix_chain.digests]
    # Without its first blocks a window can still resume at the end. Without the fifth too, only after the fourth.
    for number, (evicted, cached_tokens) in enumerate([([0, 1], 96), ([4], 64)], 1):
        rig.scheduler.pool.evict(window_blocks[index] for index in evicted)
        request = rig.add(ask(number, prompt, max_tokens=1)).request
        rig.finish()
        assert rig.started[number].cached_tokens == cached_tokens
        assert rig.answers[number] == expected_answer(request)


def test_no_prompt_is_admitted_into_the_blocks_that_a_longer_one_has_yet_to_take():
    rig = Rig(num_blocks=9, step=32)
    rig.add(ask(0, [1] * 120, max_tokens=1, media=tiles(b"1", b"2", b"3")))
    rig.add(ask(1, [2] * 60, max_tokens=40))
    rig.finish()
    assert rig.scheduler.load.preemptions == 0


def test_a_cache_salt_keeps_prefixes_apart():
    rig = Rig()
    for number, salt in enumerate(["a", "b", "a"]):
        rig.add(ask(number, [1] * 40, cache_salt=salt))
    rig.finish()
    assert [rig.started[number].cached_tokens for number in range(3)] == [0, 0, 32]


def test_a_stream_gets_a_token_in_every_step_while_a_long_prompt_is_read():
    rig = Rig(interleaved=10)
    rig.add(ask(0, [1], max_tokens=50))
    rig.step()
    rig.add(ask(1, [2] * 100))
    for count in range(2, 12):
        rig.step()
        assert len(rig.answers[0]) == count and rig.executor.plans[-1].counts == [1, 10]


def test_a_preempted_sequence_resumes_with_the_same_tokens():
    rig = Rig(num_blocks=8)
    requests = [rig.add(ask(number, [number] * 20, max_tokens=100)).request for number in range(3)]
    rig.finish()
    assert rig.scheduler.load.preemptions > 0
    assert all(rig.answers[request.id] == expected_answer(request) for request in requests)


def test_a_step_shrinks_when_memory_runs_out_and_grows_back():
    rig = Rig(step=64)

    def fault(plan):
        if len(plan.token_ids) > 10:
            raise OutOfMemory

    rig.executor.fault = fault
    rig.add(ask(0, [1] * 60, max_tokens=60))
    rig.finish()
    rig.executor.fault = lambda plan: None
    rig.add(ask(1, [2] * 60))
    rig.finish()
    assert not rig.errors and [60] in [plan.counts for plan in rig.executor.plans]


@pytest.mark.parametrize("limits", [{}, {"in_flight": 2, "async_scheduling": True}], ids=str)
@pytest.mark.parametrize("streams", [1, 6])
@pytest.mark.parametrize("seconds", [1.1, 10, 55])
def test_a_shortage_from_outside_fails_no_request(clock, seconds, streams, limits):
    rig = Rig(**limits)

    def fault(plan):
        if clock.now < seconds:
            raise OutOfMemory

    requests = [rig.add(ask(number, [number] * 5, max_tokens=20)).request for number in range(streams)]
    rig.step()
    rig.executor.fault = fault
    rig.finish()
    assert all(rig.answers[request.id] == expected_answer(request) for request in requests)


def test_a_step_that_fits_once_halved_is_not_waited_for(clock):
    rig = Rig(step=64)

    def fault(plan):
        if len(plan.token_ids) > 40:
            raise OutOfMemory

    rig.executor.fault = fault
    rig.add(ask(0, [1] * 100))
    rig.finish()
    assert rig.finished and not clock.now


def test_only_the_request_that_cannot_fit_alone_fails_and_it_holds_nobody_up_for_long(clock):
    rig = Rig()

    def fault(plan):
        if 99 in plan.token_ids:
            raise OutOfMemory

    rig.executor.fault = fault
    mates = [rig.add(ask(number, [number] * 30, max_tokens=40)).request for number in (0, 1)]
    rig.add(ask(2, [1] * 37 + [99, 1]))
    mates.append(rig.add(ask(3, [3] * 30, max_tokens=40)).request)
    while len(rig.finished) < len(mates):
        rig.step()
    assert clock.now < 10
    rig.finish()
    assert list(rig.errors) == [2] and "out of memory" in rig.errors[2].message
    assert all(rig.answers[mate.id] == expected_answer(mate) for mate in mates)


def test_an_adapter_that_does_not_load_fails_only_its_own_requests():
    rig = Rig(max_loras=2)

    def fault(plan):
        for load in plan.adapter_loads:
            if load.adapter.path == "bad":
                raise SequenceFailed(load.slot, RequestError("no such adapter"))

    rig.executor.fault = fault
    for number, name in enumerate(["good", "bad", "bad", "good"]):
        rig.add(ask(number, [1] * 5, adapter=Adapter(name, name)))
    rig.finish()
    assert sorted(rig.errors) == [1, 2] and sorted(rig.finished) == [0, 3]


def test_an_isolated_sequence_runs_in_announced_steps_of_its_own_while_the_others_go_on():
    rig, announced = Rig(in_flight=2, async_scheduling=True), []

    @contextmanager
    def announce(sequence):
        before = len(rig.executor.plans)
        yield
        announced.extend((sequence.request.id, plan.slots) for plan in rig.executor.plans[before:])

    rig.core.announce_isolation = announce
    rig.add(ask(0, [1] * 5, max_tokens=30))
    rig.step()
    rig.add(ask(1, [2] * 5, max_tokens=30, isolate=True))
    rig.finish()
    assert announced == [(1, [1])] * 4
    assert [plan.slots for plan in rig.executor.plans[2:10]] == [[1], [0]] * 3 + [[1], [0, 1]]


def test_drafts_save_steps_on_text_that_repeats():
    rig = Rig(max_drafts=8)
    request = rig.add(ask(0, list(range(VOCAB_SIZE)) * 4, max_tokens=100)).request
    rig.finish()
    assert rig.answers[0] == expected_answer(request)
    assert len(rig.executor.plans) < 80 and rig.scheduler.load.accepted_tokens > 20


def tiles(*names):
    return [MediaUnit(name, [(2 + 20 * at, 20 + 20 * at)], cost=60, tensors={}) for at, name in enumerate(names)]


def test_a_step_encodes_one_costly_tile_and_a_later_request_encodes_none_again():
    rig = Rig()
    rig.add(ask(0, [1] * 70, media=tiles(b"1", b"2", b"3")))
    rig.finish()
    assert [[x.unit.digest for x in plan.tower_runs] for plan in rig.executor.plans[:3]] == [[b"1"], [b"2"], [b"3"]]
    rig.executor.plans.clear()
    rig.add(ask(1, [1] * 70, media=tiles(b"1", b"3", b"2")))
    rig.finish()
    assert rig.started[1].cached_tokens == 16
    assert not any(plan.tower_runs for plan in rig.executor.plans)
    embedded = [(x.row, x.digest, x.offset, x.count) for x in rig.executor.plans[0].embeddings]
    assert embedded == [(0, b"1", 14, 4), (6, b"3", 0, 18), (26, b"2", 0, 18)]


def test_a_picture_that_is_read_in_both_directions_overruns_the_share_for_prompts_and_holds_up_no_stream():
    rig = Rig(interleaved=10, cache_groups=(Full(bidirectional=True),))
    rig.add(ask(0, [1], max_tokens=50))
    rig.step()
    rig.add(ask(1, [2] * 30, media=tiles(b"1")))
    rig.finish()
    assert [plan.counts for plan in rig.executor.plans[1:4]] == [[1, 2], [1, 18], [1, 10]]


def test_such_a_picture_fails_alone_if_it_never_fits():
    rig = Rig(cache_groups=(Full(bidirectional=True),))

    def fault(plan):
        if len(plan.token_ids) > 12:
            raise OutOfMemory

    rig.executor.fault = fault
    rig.add(ask(0, [2] * 30, media=tiles(b"1")))
    rig.add(ask(1, [1] * 30))
    rig.finish()
    assert list(rig.errors) == [0] and list(rig.finished) == [1]


def test_tower_outputs_are_dropped_oldest_first_beyond_their_limit():
    rig = Rig(cached_media_rows=40)
    rig.add(ask(0, [1] * 70, media=tiles(b"1", b"2", b"3")))
    rig.finish()
    assert [digest for plan in rig.executor.plans for digest in plan.freed_tower_outputs] == [b"1"]
