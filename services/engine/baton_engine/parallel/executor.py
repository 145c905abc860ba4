"""Runs the scheduler's plans on every rank: the leader hands each out, and then does its own part."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from baton_engine.parallel.follower import Follower
from baton_engine.parallel.leader import Leader
from baton_engine.parallel.rank_runner import needs_vote
from baton_engine.running.runner import ModelRunner
from baton_engine.scheduling.plan import Executor, GrammarState, OutOfMemory, PendingStep, StepPlan, StepResult
from baton_shared.messages.engine import Adapter
from baton_shared.messages.tenant import Tenant


def executor_for(runner: ModelRunner, member: Leader | Follower) -> Executor:
    if isinstance(member, Follower):
        return runner
    return (PipelineExecutor if member.rank_info.pp_size > 1 else TensorParallelExecutor)(runner, member)


class TensorParallelExecutor:
    """The executor of a group with one stage, whose ranks all run a step at the same time."""

    def __init__(self, runner: ModelRunner, leader: Leader) -> None:
        self._runner, self._leader = runner, leader

    def submit(self, plan: StepPlan) -> PendingStep:
        self._broadcast_plan(plan)
        return self._runner.submit(plan)

    def open_grammar(self, grammar: str, tenant: Tenant) -> GrammarState:
        return self._runner.open_grammar(grammar, tenant)

    def has_read(self, adapter: Adapter) -> bool:
        """The other ranks read it in the step that loads it: on this host, from the page cache."""
        return self._runner.has_read(adapter)

    def check_adapter(self, path: str) -> None:
        self._runner.check_adapter(path)

    def _broadcast_plan(self, plan: StepPlan) -> None:
        if plan.tower_runs:  # Pixels and samples are for the tower alone.
            wanted = {new.positions.frame for new in plan.new_sequences if new.positions}
            plan = replace(plan, frames=[frame if at in wanted else b"" for at, frame in enumerate(plan.frames)])
        self._leader.broadcast(plan)


@dataclass
class PipelinedStep:
    plan: StepPlan
    finish: Callable[["PipelinedStep"], StepResult]
    outcome: StepResult | None = None

    def result(self) -> StepResult:
        return self.finish(self)


class PipelineExecutor(TensorParallelExecutor):
    """The executor of a group with several stages, the last of which is the leader's.

    `submit` only starts a step on the earlier stages. The leader does its part when the result is asked for, and
    meanwhile the earlier stages work on the steps that were submitted since.
    """

    def __init__(self, runner: ModelRunner, leader: Leader) -> None:
        super().__init__(runner, leader)
        self._pending: deque[PipelinedStep] = deque()
        self._has_failed = False  # A step ran out of memory, and the scheduler has yet to hear of it.

    def submit(self, plan: StepPlan) -> PendingStep:
        if needs_vote(plan):
            self._run_all()  # Every rank votes, and only once it has run the earlier steps.
        self._broadcast_plan(plan)
        if needs_vote(plan):
            self._runner.prepare(plan)
        self._pending.append(PipelinedStep(plan, self._finish))
        return self._pending[-1]

    def _finish(self, step: PipelinedStep) -> StepResult:
        if self._pending and self._pending[0] is step:
            self._run_next()
        if step.outcome is None:
            self._run_all()
            self._has_failed = False
            raise OutOfMemory
        return step.outcome

    def _run_all(self) -> None:
        while self._pending:
            self._run_next()

    def _run_next(self) -> None:
        step = self._pending.popleft()
        if not needs_vote(step.plan):
            self._runner.prepare(step.plan)
        try:
            if self._has_failed:
                self._runner.forward(step.plan)  # It will be undone, but the other ranks are already running it.
            else:
                step.outcome = self._runner.launch(step.plan).result()
        except OutOfMemory:
            self._has_failed = True
