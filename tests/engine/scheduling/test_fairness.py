"""Who gets the running places and the prompt tokens, counted in the steps of a made-up model."""

import random
from collections import Counter
from itertools import count

import pytest

from baton_shared.messages.engine import Adapter, Sampling
from baton_shared.messages.tenant import Tenant
from tests.support.paper_engine import Rig, ask
from tests.support.paper_executor import VOCAB_SIZE, expected_answer

CONTEXT = 8192
STEP_LOOPS = pytest.mark.parametrize(
    "loop", [{}, {"in_flight": 2, "async_scheduling": True}, {"num_state_pages": 64}], ids=["plain", "async", "hybrid"]
)


def text(seed, count):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def run_until(rig, condition):
    """Returns how many steps and rows that took."""
    first = len(rig.executor.plans)
    for _ in range(20_000):
        if condition():
            plans = rig.executor.plans[first:]
            return len(plans), sum(len(plan.token_ids) for plan in plans)
        rig.step()
    raise AssertionError("it starved")


@STEP_LOOPS
@pytest.mark.parametrize("keys", [("", ""), ("a", "a"), ("a", "b")])
def test_a_short_request_behind_a_long_prompt_waits_for_a_small_part_of_it(loop, keys):
    rig = Rig(num_blocks=512, step=512, interleaved=128, **loop)
    rig.add(ask(0, text(0, 4000), tenant=Tenant(key=keys[0])), CONTEXT)
    rig.step()
    short = rig.add(ask(1, text(1, 5), tenant=Tenant(key=keys[1]))).request
    _, rows = run_until(rig, lambda: 1 in rig.finished)
    assert rows < 0.08 * 4000 and rig.answers[1] == expected_answer(short)


def test_the_later_chunks_of_a_long_prompt_are_halved():
    rig = Rig(step=64, interleaved=16)
    rig.add(ask(0, text(0, 320), max_tokens=1), CONTEXT)
    rig.finish()
    assert [plan.counts for plan in rig.executor.plans] == [[64]] * 4 + [[32]] * 2


def test_prompts_of_one_size_keep_their_order_and_their_full_chunks():
    rig = Rig(num_blocks=512, step=100)
    for number in range(4):
        rig.add(ask(number, text(number, 300), max_tokens=1), CONTEXT)
    rig.finish()
    assert list(rig.finished) == [0, 1, 2, 3] and len(rig.executor.plans) == 12


def test_a_prompt_that_is_mostly_cached_counts_as_short():
    rig = Rig(num_blocks=512, step=64)
    rig.add(ask(0, text(0, 2000), max_tokens=1), CONTEXT)
    rig.finish()
    rig.add(ask(1, text(1, 1000), max_tokens=1), CONTEXT)
    rig.add(ask(2, [*text(0, 2000), 1], max_tokens=1), CONTEXT)
    assert run_until(rig, lambda: 2 in rig.finished)[0] == 1


def test_a_shorter_prompt_does_not_compute_again_what_the_one_that_it_overtakes_is_computing():
    rig, system = Rig(num_blocks=512, step=64), text(0, 640)
    rig.add(ask(0, system + text(1, 2000), max_tokens=1), CONTEXT)
    rig.step()
    rig.add(ask(1, [*system, 7], max_tokens=1), CONTEXT)
    run_until(rig, lambda: 1 in rig.finished)
    assert rig.started[1].cached_tokens == 640 and 0 not in rig.finished


@pytest.mark.parametrize("places", [1, 4, 64])
@pytest.mark.parametrize("flood_key", ["", "other"])
def test_a_flood_of_short_requests_does_not_starve_a_long_one(places, flood_key):
    rig, numbers = Rig(num_blocks=512, max_num_seqs=places, step=32), count(1)

    def flood():
        while rig.scheduler.load.waiting < 8:
            rig.add(ask(number := next(numbers), text(number, 12), max_tokens=2, tenant=Tenant(key=flood_key)))
        return 0 in rig.finished

    flood()
    rig.add(ask(0, text(0, 600), max_tokens=2), CONTEXT)
    assert run_until(rig, flood)[1] < 4 * 600


@STEP_LOOPS
@pytest.mark.parametrize("limit", [{"max_num_seqs": 16, "num_blocks": 512}, {"max_num_seqs": 64, "num_blocks": 48}])
def test_a_request_of_many_choices_makes_way_soon_and_loses_no_token(loop, limit):
    rig = Rig(**limit | loop)
    choices = [rig.add(ask(n, text(0, 20), max_tokens=40, tenant=Tenant(1))).request for n in range(64)]
    run_until(rig, lambda: len(rig.answers[0]) >= 12)
    short = rig.add(ask(99, text(1, 40))).request
    assert run_until(rig, lambda: 99 in rig.finished)[0] <= 20
    rig.finish()
    assert all(rig.answers[request.id] == expected_answer(request) for request in (*choices, short))


def test_two_requests_of_many_choices_split_the_places_and_then_leave_each_other_alone():
    rig = Rig(num_blocks=512, max_num_seqs=8)
    first = [rig.add(ask(n, [1], max_tokens=100, tenant=Tenant(1))) for n in range(16)]
    run_until(rig, lambda: len(rig.answers[0]) == 10)
    for number in range(16, 32):
        rig.add(ask(number, [2], max_tokens=100, tenant=Tenant(2)))
    run_until(rig, lambda: len(rig.answers[0]) == 90)
    assert sum(sequence.is_running for sequence in first) == 4 == rig.scheduler.load.preemptions


def test_single_requests_never_take_each_others_places():
    rig, rng = Rig(num_blocks=512, max_num_seqs=4), random.Random(0)
    for number in range(40):
        rig.add(ask(number, text(number, rng.randint(1, 60)), max_tokens=rng.randint(1, 60)))
        rig.step()
    rig.finish()
    assert rig.scheduler.load.preemptions == 0


@pytest.mark.parametrize(
    ("places", "weight", "prompts"),
    [
        (4, 1, (8, 8)),
        (8, 1, (8, 8)),
        (4, 3, (8, 8)),
        (4, 0.5, (8, 8)),
        (3, 1, (8, 8)),
        (16, 0.25, (8, 8)),
        (4, 1, (60, 2)),
    ],
)
def test_a_key_with_200_requests_and_one_with_4_get_tokens_by_their_weights(places, weight, prompts):
    """The second key comes late, and sends a new request whenever one of its four has ended."""
    rig, rng, numbers, key_of = Rig(num_blocks=512, max_num_seqs=places), random.Random(0), count(), {}

    def send(key):
        key_of[number := next(numbers)] = key
        tenant = Tenant(key=key, weight=weight if key == "few" else 1)
        rig.add(ask(number, text(number, prompts[key == "few"]), max_tokens=rng.randint(20, 60), tenant=tenant))

    def tokens():
        totals = Counter()
        for number, key in key_of.items():
            if rig.answers[number]:
                totals[key] += prompts[key == "few"] + len(rig.answers[number])
        return totals

    for _ in range(200):
        send("many")
    run_until(rig, lambda: len(rig.finished) >= 20)
    before = tokens()
    for step in range(1, 401):
        while sum(key == "few" and number not in rig.finished for number, key in key_of.items()) < 4:
            send("few")
        rig.step()
        if step % 100 == 0:
            since = tokens() - before
            assert since["few"] / since.total() == pytest.approx(weight / (1 + weight), rel=0.2)


def test_a_key_saves_up_nothing_while_it_needs_less_than_its_share():
    rig = Rig(num_blocks=512, max_num_seqs=8)
    rig.add(ask(0, [1], max_tokens=1000, tenant=Tenant(key="calm")), CONTEXT)
    for number in range(1, 200):
        rig.add(ask(number, [2], max_tokens=20, tenant=Tenant(key="busy")))
    run_until(rig, lambda: len(rig.answers[0]) == 300)
    for number in range(200, 300):
        rig.add(ask(number, [3], max_tokens=20, tenant=Tenant(key="calm")))
    run_until(rig, lambda: len(rig.answers[0]) == 400)
    calm_tokens = 100 + sum(len(rig.answers[number]) for number in range(200, 300))
    assert calm_tokens == pytest.approx(8 * 100 / 2, rel=0.2)


def test_long_prompts_of_two_keys_are_read_by_their_weights():
    rig = Rig(num_blocks=512, step=32)
    light, heavy = (rig.add(ask(w, text(w, 2000), tenant=Tenant(key=str(w), weight=w)), CONTEXT) for w in (1, 3))
    run_until(rig, lambda: heavy.num_computed_tokens >= 1800)
    assert light.num_computed_tokens == pytest.approx(600, rel=0.1)


def test_priority_orders_a_keys_requests_and_takes_their_places_but_not_another_keys():
    rig = Rig(max_num_seqs=1)
    rig.add(ask(0, [1], max_tokens=20, tenant=Tenant(priority=5)))
    rig.step()
    for number, priority in ((1, 7), (2, 0), (3, -1)):
        rig.add(ask(number, [1], max_tokens=20, tenant=Tenant(priority=priority)))
    rig.finish()
    assert list(rig.finished) == [3, 2, 0, 1]
    rig.add(ask(4, [1], max_tokens=20, tenant=Tenant(key="a", priority=9)))
    rig.step()
    rig.add(ask(5, [1], tenant=Tenant(key="b", priority=-9)))
    rig.finish()
    assert list(rig.finished)[-2:] == [4, 5]


def test_a_request_that_waits_for_an_adapters_index_holds_up_no_base_request_and_is_not_starved():
    rig, (held, wanted) = Rig(max_loras=1), (Adapter(name, name) for name in "ab")
    rig.executor.has_read = lambda adapter: True
    rig.add(ask(0, [1], max_tokens=60, adapter=held))
    run_until(rig, lambda: rig.answers[0])
    for number, adapter in enumerate([wanted, held, None], 1):
        rig.add(ask(number, [1], max_tokens=80 if adapter else 8, adapter=adapter))
    rig.finish()
    assert list(rig.finished) == [3, 0, 1, 2]


def test_choices_that_sit_out_steps_for_their_masks_still_make_way():
    rig = Rig(num_blocks=512, max_num_seqs=4)
    for number in range(16):
        request = ask(number, [1], max_tokens=100, tenant=Tenant(1))
        request.sampling = Sampling(seed=0, max_tokens=100, grammar="slow")
        grammar = rig.add(request).grammar
        grammar.can_start, grammar.can_sample = lambda answer: True, lambda has_pending_token: False
    run_until(rig, lambda: rig.scheduler.load.running == 4)
    for number in range(16, 24):
        rig.add(ask(number, text(number, 30), max_tokens=30))
        run_until(rig, lambda number=number: number in rig.finished)


def test_no_step_waits_for_an_adapters_files():
    rig = Rig()
    rig.executor.has_read = lambda adapter: 1 in rig.finished
    rig.add(ask(0, [1], adapter=Adapter("a", "a")))
    rig.add(ask(1, [1], max_tokens=20))
    rig.finish()
    assert list(rig.finished) == [1, 0]
