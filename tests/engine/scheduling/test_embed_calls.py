"""How the scheduler deals with calls that embed: whole inputs, a fair order, cancelling, and steps that fail."""

from array import array
from random import Random

import pytest

from baton_engine.cache_groups import Transient
from baton_engine.core import EngineCore
from baton_engine.scheduling.plan import OutOfMemory, SchedulerConfig, StepResult
from baton_engine.scheduling.pooling import EmbedCall
from baton_engine.scheduling.scheduler import Scheduler
from baton_shared.errors import RequestError
from baton_shared.messages.engine import Embed
from baton_shared.messages.pooling import EncodedInput
from baton_shared.messages.tenant import Tenant


class SummingExecutor:
    """An input's output is the sum of its tokens. Token 0 makes it NaN."""

    def __init__(self, max_rows):
        self.plans, self.max_rows = [], max_rows

    def submit(self, plan):
        assert not any(plan.starts)
        assert not any(plan.sample_counts)
        if len(plan.token_ids) > self.max_rows:
            raise OutOfMemory
        self.plans.append(plan)
        rows = {each.slot: plan.token_ids[each.start : each.stop] for each in plan.poolings}
        sums = {slot: array("f", [sum(ids) if all(ids) else float("nan")]).tobytes() for slot, ids in rows.items()}
        return type("Step", (), {"result": lambda _: StepResult([], pooled=sums)})()


def start(in_flight=1, max_rows=10_000, num_blocks=200):
    config = SchedulerConfig(num_blocks, 8, 100, 30, (Transient(),), prefix_caching=False, whole_prompts=True)
    return EngineCore(Scheduler(config), SummingExecutor(max_rows), in_flight)


def add(core, *inputs, **options):
    call = EmbedCall(Embed(0, [EncodedInput(token_ids) for token_ids in inputs], **options))
    core.scheduler.embed_queue.add(call)
    return call


def finish(core):
    """The errors."""
    outcomes = []
    while core.has_work:
        outcomes += [outcome for _, outcome in core.step()]
    load = core.scheduler.load
    assert (load.used_blocks, load.queued_tokens, load.waiting) == (0, 0, 0)
    return [outcome for outcome in outcomes if isinstance(outcome, RequestError)]


@pytest.mark.parametrize(("in_flight", "max_rows", "num_blocks"), [(1, 500, 200), (2, 500, 12), (2, 150, 200)])
def test_every_input_is_read_whole_and_answered_in_its_place(in_flight, max_rows, num_blocks):
    core, rng = start(in_flight, max_rows, num_blocks), Random(0)
    inputs = [[[rng.randint(1, 9)] * rng.choice([1, 2, 30, 70, 150]) for _ in range(12)] for _ in range(5)]
    calls = [add(core, *each) for each in inputs]
    assert finish(core) == []
    for call, given in zip(calls, inputs, strict=True):
        assert array("f", b"".join(call.outputs)).tolist() == list(map(sum, given))
    assert all(len(plan.token_ids) <= 100 or len(plan.slots) == 1 for plan in core.executor.plans)


def test_short_calls_share_a_step():
    core = start()
    for _ in range(8):
        add(core, [1] * 10)
    finish(core)
    assert [len(plan.slots) for plan in core.executor.plans] == [8]


def test_a_query_passes_a_bulk_call_in_a_short_step():
    core = start()
    bulk = [add(core, *[[1] * 40] * 50) for _ in range(3)]
    core.step()
    query = add(core, [2] * 5)
    core.step()
    core.step()
    assert not query.num_missing
    assert min(call.num_missing for call in bulk) >= 48


def test_keys_share_by_their_weights_however_many_calls_each_has():
    core = start()
    many = [add(core, *[[1] * 20] * 50, tenant=Tenant(number, "many")) for number in range(1, 9)]
    one = add(core, *[[2] * 20] * 200, tenant=Tenant(9, "one", weight=2))
    while one.num_missing:
        core.step()
    assert sum(50 - call.num_missing for call in many) == pytest.approx(100, rel=0.2)


def test_priority_orders_the_calls_of_a_key_and_takes_nothing_from_another_key():
    core = start()
    late = add(core, *[[1] * 20] * 50, tenant=Tenant(1, "a", priority=1))
    other = add(core, *[[2] * 20] * 100, tenant=Tenant(2, "b", priority=9))
    urgent = add(core, *[[3] * 20] * 50, tenant=Tenant(3, "a", priority=-1))
    while urgent.num_missing:
        core.step()
    assert late.num_missing == 50 and other.num_missing == pytest.approx(50, abs=5)
    assert not finish(core) and late.num_missing == 0


def test_a_stream_of_queries_does_not_starve_a_long_input():
    core = start()
    long = add(core, [1] * 90)
    for _ in range(40):
        for _ in range(8):
            add(core, [2] * 5)
        core.step()
    assert not long.num_missing


def test_a_cancelled_call_leaves_nothing_behind():
    core = start(in_flight=2)
    cancelled, kept = add(core, *[[1] * 40] * 50), add(core, *[[2] * 40] * 5)
    core.step()
    core.scheduler.remove_call(cancelled)
    finish(core)
    assert (cancelled.num_missing, kept.num_missing) == (49, 0)


def test_an_input_that_gives_nan_or_never_fits_fails_alone():
    core = start(max_rows=120)
    nan, huge, sound = add(core, [0, 1]), add(core, [1] * 150), add(core, [1, 2])
    assert sorted(error.code for error in finish(core)) == ["nan_logits", "out_of_memory"]
    assert (nan.num_missing, huge.num_missing, sound.num_missing) == (1, 1, 0)


def test_an_isolated_calls_inputs_have_their_steps_to_themselves():
    core = start()
    add(core, [7], [7, 7], isolate=True)
    add(core, [1], [1, 1])
    finish(core)
    assert [plan.counts for plan in core.executor.plans if 7 in plan.token_ids] == [[1], [2]]
