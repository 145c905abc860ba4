"""The step loop, without its sockets: schedule a step, hand it to the executor, and take in what comes back."""

import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from baton_engine.scheduling.plan import Executor, OutOfMemory, PendingStep, SequenceFailed
from baton_engine.scheduling.scheduler import Scheduler, SequenceUpdate
from baton_engine.scheduling.sequence import Sequence
from baton_engine.scheduling.step import ScheduledStep

log = logging.getLogger(__name__)

# When a halved step runs out of memory too, another program may hold that memory for a moment, so the loop pauses.
# The pause must stay below the smallest --stall-timeout.
OOM_PAUSE_SECONDS = 0.5
BLOCKED_SECONDS = 0.001  # the pause while every sequence waits for another thread


class EngineCore:
    """With `max_in_flight` above 1, a step is scheduled and launched while the one before it still runs."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        max_in_flight: int = 1,
        announce_isolation: Callable[[Sequence], AbstractContextManager[None]] = lambda _: nullcontext(),
    ) -> None:
        self.scheduler = scheduler
        self.executor = scheduler.background = executor
        self.announce_isolation = announce_isolation  # tells the API while an isolated sequence has a step to itself
        self._max_in_flight = max_in_flight
        self._in_flight: deque[tuple[ScheduledStep, PendingStep]] = deque()
        self._ooms_in_a_row = 0
        self._paused_until = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._in_flight) or self.scheduler.has_sequences

    def step(self) -> list[SequenceUpdate]:
        """Launch what can be launched, and finish the oldest step."""
        if self._ooms_in_a_row > 1:
            time.sleep(max(0.0, self._paused_until - time.monotonic()))
        # The engine's death can be blamed on an isolated sequence only if no other step was in flight.
        while len(self._in_flight) < (1 if self.scheduler.has_isolated else self._max_in_flight):
            step = self.scheduler.schedule()
            if step is None:
                if not self._in_flight and self.scheduler.has_sequences:
                    time.sleep(BLOCKED_SECONDS)
                break
            # An API hears only of the isolation that it asked for, not of one for running out of memory.
            if step.isolated and step.isolated.request.isolate:
                with self.announce_isolation(step.isolated):
                    return self._launch_or_undo(step) or self._finish()
            if (updates := self._launch_or_undo(step)) is not None:
                return updates
        return self._finish()

    def _launch_or_undo(self, step: ScheduledStep) -> list[SequenceUpdate] | None:
        """None if the step was launched. If it failed, it is undone, and the resulting updates are returned."""
        try:
            self._in_flight.append((step, self.executor.submit(step.plan)))
        except (OutOfMemory, SequenceFailed) as cause:
            updates = self.scheduler.undo(step, cause)
            while self._in_flight:
                updates += self._finish()
            # Finishing the earlier steps resets the count of out-of-memory steps, so this one is counted after them.
            if isinstance(cause, OutOfMemory):
                self._note_out_of_memory(step)
            return updates
        return None

    def _finish(self) -> list[SequenceUpdate]:
        if not self._in_flight:
            return []
        step, pending = self._in_flight.popleft()
        try:
            result = pending.result()
        except OutOfMemory as cause:
            while self._in_flight:  # The later steps may have read KV that the failed one never wrote.
                self.scheduler.undo(self._in_flight.pop()[0], None)
            self._note_out_of_memory(step)
            return self.scheduler.undo(step, cause)
        self._ooms_in_a_row = 0
        return self.scheduler.update(step, result)

    def _note_out_of_memory(self, step: ScheduledStep) -> None:
        log.warning("A step of %d tokens ran out of memory; going on with less", len(step.plan.token_ids))
        self._ooms_in_a_row += 1
        self._paused_until = time.monotonic() + OOM_PAUSE_SECONDS
