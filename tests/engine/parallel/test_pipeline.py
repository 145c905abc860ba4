"""The scheduler keeps a pipeline's stages busy, and takes back steps that turn out to have failed long after."""

import random
from collections import defaultdict
from types import SimpleNamespace

import pytest

from baton_engine.core import EngineCore
from baton_engine.parallel.executor import PipelineExecutor
from baton_engine.scheduling.plan import OutOfMemory, SchedulerConfig
from baton_engine.scheduling.scheduler import Scheduler
from baton_engine.scheduling.sequence import Sequence
from baton_shared.messages.engine import Adapter, Generate, Sampling
from baton_shared.messages.prompt import Prompt
from tests.support.paper_executor import (
    CACHE_GROUPS,
    CONTEXT,
    SEEDS,
    VOCAB_SIZE,
    PaperExecutor,
    assert_nothing_is_held,
    can_shrink,
    expected_answer,
    random_pool_size,
    random_prompt,
    random_states,
    random_step_size,
)


class LastStage(PaperExecutor):
    """Stands in for the leader's runner. A step that fails writes no KV, so reading what it was to write is caught."""

    def __init__(self, groups):
        super().__init__(groups)
        self.handed_out, self.ahead = [], []

    def forward(self, plan):
        self.spoil_states(self.handed_out.pop(0))

    def launch(self, plan):
        assert self.handed_out.pop(0) == plan
        self.ahead.append(len(self.handed_out))
        return self.submit(plan)


class Rig:
    def __init__(self, stages, num_blocks=256, step=200, **limits):
        config = SchedulerConfig(num_blocks, 16, step, step, stages=stages, **limits)
        self.stage = LastStage(config.cache_groups)
        executor = PipelineExecutor(self.stage, SimpleNamespace(broadcast=self.stage.handed_out.append))
        self.core = EngineCore(Scheduler(config), executor, stages)
        self.answers, self.errors = defaultdict(list), {}

    def add(self, number, prompt, max_tokens, **fields):
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
        sequence = Sequence(Generate(number, prompt, Sampling(seed=number, max_tokens=max_tokens), **fields), CONTEXT)
        self.core.scheduler.add(sequence)
        return sequence

    def run(self, turns=20_000):
        for _ in range(turns):
            if not self.core.has_work:
                return
            for sequence, outcome in self.core.step():
                if isinstance(outcome, Exception):
                    self.errors[sequence] = outcome
                else:
                    self.answers[sequence] += outcome.token_ids


@pytest.mark.parametrize("stages", [2, 4])
def test_streams_that_arrive_together_are_dealt_out_so_that_every_stage_has_a_step(stages):
    rig = Rig(stages)
    for number in range(12):
        rig.add(number, [1, 2], 20)
    rig.run()
    assert {len(plan.slots) for plan in rig.stage.plans[1:-stages]} == {12 // stages}
    assert set(rig.stage.ahead[1:-stages]) == {stages - 1}


def test_the_chunks_of_one_long_prompt_follow_each_other_through_the_stages():
    rig = Rig(3, step=10)
    rig.add(0, [1] * 100, 1)
    rig.run()
    assert rig.stage.ahead == [2] * 8 + [1, 0]


def test_only_the_request_that_never_fits_fails():
    rig = Rig(2)

    def fault(plan):
        if 99 in plan.token_ids:
            raise OutOfMemory

    rig.stage.fault = fault
    mates = [rig.add(number, [number] * 30, 40) for number in range(3)]
    culprit = rig.add(3, [1] * 37 + [99, 1], 8)
    rig.run()
    assert list(rig.errors) == [culprit] and rig.errors[culprit].code == "out_of_memory"
    assert all(rig.answers[mate] == expected_answer(mate.request) for mate in mates)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_mix_of_late_failures_aborts_and_preemptions_keeps_the_answers_and_frees_every_block(seed):
    rng = random.Random(seed)
    groups = CACHE_GROUPS[seed % len(CACHE_GROUPS)]
    step = random_step_size(rng, groups)
    sizes = rng.choice([2, 3, 4]), random_pool_size(rng, groups, step), step
    limits = {"max_drafts": rng.choice([0, 4]), "max_loras": rng.choice([1, 2]), **random_states(rng)}
    rig = Rig(*sizes, cache_groups=groups, **limits)

    def fault(plan):
        if can_shrink(plan, groups) and rng.random() < 0.15:
            rig.stage.adapters.update((load.adapter_index, "half loaded") for load in plan.adapter_loads)
            raise OutOfMemory

    rig.stage.fault = fault
    stems, live = [rng.choices(range(VOCAB_SIZE), k=80) for _ in range(2)], []
    for number in range(14):
        prompt = random_prompt(rng, stems, groups)
        adapter = rng.choice([None, None, *(Adapter(name, name) for name in "abc")])
        live.append(rig.add(number, prompt, rng.choice([0, 1, 5, 40]), adapter=adapter, isolate=rng.random() < 0.1))
        rig.run(rng.choice([0, 1, 1, 9]))
        if rng.random() < 0.3:
            rig.core.scheduler.remove(live.pop(rng.randrange(len(live))))
    rig.run()
    assert not rig.errors and not rig.core.has_work
    assert_nothing_is_held(rig.core.scheduler)
    assert all(rig.answers[sequence] == expected_answer(sequence.request) for sequence in live)
