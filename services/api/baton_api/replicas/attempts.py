"""Decides whether work that lost its worker is tried again, and blames only a request that kills workers by itself."""

from baton_shared.errors import RequestError

DEATHS_BEFORE_ISOLATION = 2
MAX_STRIKES_IN_A_ROW = 2
MAX_STRIKES = 4
MAX_DEATHS_IN_A_ROW = 12  # ends a loop of deaths that no announced step explains, and blames nobody


class Lost(Exception):
    """The worker will not finish this work. If it has not `died`, it handed the work back."""

    def __init__(self, *, died: bool, isolated: bool = False) -> None:
        super().__init__()
        self.died = died
        self.isolated = isolated  # the worker had announced that it was working on nothing else


class Attempts:
    """The history of one piece of work with one kind of worker."""

    # Class-level zeros make a new record free, and detok takes one for every job.
    waited = 0.0  # seconds with no ready worker, since the work last advanced
    isolate = False
    _deaths = 0
    _deaths_in_a_row = 0
    _strikes = 0
    _strikes_in_a_row = 0

    def note_progress(self) -> None:
        self.waited = 0.0
        self._deaths_in_a_row = self._strikes_in_a_row = 0

    def note_loss(self, lost: Lost, service: str) -> None:
        """Raises if the work is not to be tried again."""
        self._deaths += lost.died
        self._deaths_in_a_row += lost.died
        self._strikes += lost.isolated
        self._strikes_in_a_row += lost.isolated
        self.isolate = self._deaths >= DEATHS_BEFORE_ISOLATION
        if self._strikes_in_a_row >= MAX_STRIKES_IN_A_ROW or self._strikes >= MAX_STRIKES:
            raise RequestError(
                f"The {service} worker died {self._strikes} times while it worked on this request alone, so the"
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
