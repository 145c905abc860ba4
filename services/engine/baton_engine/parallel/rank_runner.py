"""A runner that stays in step with the other ranks, even when a step fails on it alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from baton_engine.kernels.interface import Kernels
from baton_engine.kernels.wrapper import KernelsWrapper
from baton_engine.parallel.collectives import TorchCommunicator
from baton_engine.parallel.leader import Leader
from baton_engine.running.runner import ModelRunner, is_out_of_memory, translate_oom
from baton_engine.running.sampler import LaunchedStep, PromptLogprobs
from baton_engine.scheduling.plan import OutOfMemory, RanksDiverged, SequenceFailed, StepPlan
from baton_shared.errors import RequestError, StartupError


class SequenceFailure(Struct):
    """`SequenceFailed`, on its way to the other ranks."""

    slot: int
    message: str
    param: str | None
    status: int
    code: str | None


def needs_vote(plan: StepPlan) -> bool:
    """Whether the step holds what a request can make fail."""
    return bool(plan.adapter_loads or plan.tower_runs)


class OutOfMemoryGuard(KernelsWrapper):
    """Skips a kernel of the model that finds no memory, so that the rank still takes part in each collective."""

    def __init__(self, inner: Kernels) -> None:
        super().__init__(inner)
        self.has_skipped = False

    def call(self, name: str, operation: Callable[..., None], /, *positional: Any, **named: Any) -> None:
        if name in ("sample", "gather_logprobs"):
            operation(*positional, **named)
        else:
            self.attempt(operation, *positional, **named)

    def attempt(self, operation: Callable[..., None], /, *positional: Any, **named: Any) -> None:
        try:
            operation(*positional, **named)
        except (MemoryError, RuntimeError) as error:
            is_capturing = self._inner.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            if is_capturing or not is_out_of_memory(error):  # A graph would lack this kernel for good.
                raise
            self.has_skipped = True


class RankRunner(ModelRunner):
    """Every rank is given every plan. Only the leader runs the tower, and only the leader draws.

    Adapters and media are dealt with first, and all ranks vote on whether to go on. After that only memory can fail.
    The guard skips a kernel that finds none, and the leader hears of it before it draws.
    """

    def __init__(self, comm: TorchCommunicator, guard: OutOfMemoryGuard, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._member, self._comm, self._guard = comm.member, comm, guard
        self._is_leader = isinstance(comm.member, Leader)

    def prepare(self, plan: StepPlan) -> None:
        self._update_state(plan)
        if needs_vote(plan):
            self._vote(plan)
        for tower_run in plan.tower_runs:
            self._comm.broadcast(self._tower_outputs[tower_run.unit.digest])
        if self._is_leader:
            with self._in_step():
                self._add_to_sampler(plan)
        if plan.cross_stores:
            self._guard.attempt(self._store_cross, plan)

    def forward(self, plan: StepPlan) -> PromptLogprobs:
        if not self._comm.shard.has_head:
            plan = replace(plan, scorings=[])
        with self._in_step():
            prompt_logprobs = super().forward(plan)
        ran_out_of_memory, self._guard.has_skipped = self._guard.has_skipped, False
        if isinstance(self._member, Leader):
            ran_out_of_memory |= any(self._member.gather(bool))
        else:
            self._member.send_to_leader(ran_out_of_memory)
        if ran_out_of_memory:
            raise OutOfMemory
        return prompt_logprobs

    def _sample(self, plan: StepPlan, prompt_logprobs: PromptLogprobs) -> LaunchedStep:
        return super()._sample(plan, prompt_logprobs) if self._is_leader else super()._sample(StepPlan(), [])

    def _fill_last_sampled(self, plan: StepPlan) -> None:
        if self._is_leader:
            super()._fill_last_sampled(plan)
        self._comm.broadcast(self._inputs.token_ids[: len(plan.token_ids)])

    def _capture(self, step: Callable[[], None]) -> Callable[[], None]:
        try:
            return super()._capture(step)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # One rank cannot fall back by itself: the others may have made more of the capture's collectives.
            reason = str(error).strip().partition("\n")[0]
            raise StartupError(f"The group's steps cannot run as graphs ({reason}). Pass --enforce-eager.") from error

    def _vote(self, plan: StepPlan) -> None:
        """Raises the same on every rank."""
        own: SequenceFailure | bool = False  # True if it is out of memory
        num_captured = len(self._captured)
        try:
            with translate_oom():
                self._load_adapters(plan)
                if self._is_leader:
                    self._encode(plan)
                else:
                    self._make_room_for_outputs(plan)
        except OutOfMemory:
            own = True
        except SequenceFailed as failure:
            error, where = failure.error, "" if self._is_leader else f"On rank {self._member.rank_info.rank}: "
            own = SequenceFailure(failure.slot, where + error.message, error.param, error.status, error.code)
        # Capturing makes collectives, so a rank that has failed must capture anew if any other does.
        if plan.adapter_loads and any(self._comm.all_gather_object(len(self._captured) < num_captured, bool)):
            self._forget_captures_with_adapters()
        fault = next(filter(None, self._comm.all_gather_object(own, SequenceFailure | bool)), None)
        if isinstance(fault, SequenceFailure):
            error = RequestError(fault.message, param=fault.param, status=fault.status, code=fault.code)
            raise SequenceFailed(fault.slot, error)
        if fault:
            raise OutOfMemory

    def _make_room_for_outputs(self, plan: StepPlan) -> None:
        for unit in (tower_run.unit for tower_run in plan.tower_runs):
            self._tower_outputs[unit.digest] = self._sampled_hidden.new_empty(unit.rows, self._model.media_width)

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """Nothing that the scheduler would take for a step that can be undone may come out of this block."""
        try:
            with translate_oom():
                yield
        except (OutOfMemory, SequenceFailed) as error:
            raise RanksDiverged from error
