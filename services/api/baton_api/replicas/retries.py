"""Decides whether work that lost its worker is tried again. A request is given up only if it kills workers alone."""

import time

from baton_shared.errors import RequestError

DEATHS_BEFORE_ISOLATION = 2
# An isolated death is one during a step in which the worker had only this piece of work.
MAX_ISOLATED_DEATHS_IN_A_ROW = 2
MAX_ISOLATED_DEATHS = 4
MAX_DEATHS_IN_A_ROW = 12  # This ends a loop of deaths that are no request's fault.


class WorkerLost(Exception):
    """The worker will not finish this work. If it has not `died`, it handed the work back."""

    def __init__(self, *, died: bool, isolated: bool = False) -> None:
        super().__init__()
        self.died = died
        self.isolated = isolated  # the worker had announced that it was working on nothing else


class RetryState:
    """The history of one piece of work with one kind of worker."""

    # These defaults are on the class, since every detok job makes an instance and that must cost next to nothing.
    waited = 0.0  # seconds with no ready worker, since the work last advanced
    isolate = False
    tried: tuple[str, ...] = ()  # the names of the replicas that a call was sent to, in order
    sent_at = 0.0  # to the last of them
    _deaths = 0
    _deaths_in_a_row = 0
    _isolated_deaths = 0
    _isolated_deaths_in_a_row = 0

    def note_sent(self, replica_name: str) -> None:
        self.tried += (replica_name,)
        self.sent_at = time.monotonic()

    def note_progress(self) -> None:
        self.waited = 0.0
        self._deaths_in_a_row = self._isolated_deaths_in_a_row = 0

    def note_loss(self, lost: WorkerLost, service: str) -> None:
        """Raises if the work is not to be tried again."""
        if lost.died:
            self._deaths += 1
            self._deaths_in_a_row += 1
        if lost.isolated:
            self._isolated_deaths += 1
            self._isolated_deaths_in_a_row += 1
        self.isolate = self._deaths >= DEATHS_BEFORE_ISOLATION
        if (
            self._isolated_deaths_in_a_row >= MAX_ISOLATED_DEATHS_IN_A_ROW
            or self._isolated_deaths >= MAX_ISOLATED_DEATHS
        ):
            raise RequestError(
                f"The {service} worker died {self._isolated_deaths} times while it worked on this request alone, so the"
                " request was given up. The server's log has the cause; sending it again would do the same.",
                status=500,
                code="poison_request",
            )
        if self._deaths_in_a_row >= MAX_DEATHS_IN_A_ROW:
            raise RequestError(
                f"{self._deaths_in_a_row} {service} workers in a row died before this request could advance."
                " The server's log has the cause.",
                status=503,
                code="no_worker",
            )
