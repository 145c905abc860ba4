"""Estimates what a draft token costs and what it gains, from what recent steps took and what they accepted."""

from bisect import bisect_right
from collections import defaultdict, deque

MIN_TIMINGS, MAX_TIMINGS = 3, 8  # of one size of step; the first one includes its capture
TIMING_STEPS = 512  # A timing is forgotten after so many steps, so that a size which did not pay is tried again.
# The draft model's own probabilities fall into bins, each with a first guess at how often such a token is accepted.
CONFIDENCE_EDGES = (0.3, 0.5, 0.7, 0.9)
FIRST_GUESSES = (0.3, 0.5, 0.65, 0.8, 0.95)
MEMORY_STEPS = 128  # Outcomes fade over about so many steps, so that a draft model that has failed is tried again.


class StepTimes:
    """The seconds that a step takes, by its size.

    It goes by the quickest recent step, since whatever else happened during one only made it longer.
    """

    def __init__(self) -> None:
        self._timings: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=MAX_TIMINGS))
        self._last_noted: dict[int, int] = {}
        self._seconds: dict[int, float] = {}
        self._num_steps = 0

    def note(self, size: int, seconds: float) -> None:
        self._num_steps += 1
        self._timings[size].append(seconds)
        self._last_noted[size] = self._num_steps
        if len(self._timings[size]) >= MIN_TIMINGS:
            self._seconds[size] = min(self._timings[size])
        for stale in [each for each, step in self._last_noted.items() if step < self._num_steps - TIMING_STEPS]:
            del self._last_noted[stale], self._timings[stale]
            self._seconds.pop(stale, None)

    def __contains__(self, size: int) -> bool:
        return size in self._seconds

    def __getitem__(self, size: int) -> float:
        """A size that has not been timed counts as the next smaller one that has, so that it gets tried."""
        timed = max((each for each in self._seconds if each <= size), default=None)
        return 0.0 if timed is None else min(seconds for each, seconds in self._seconds.items() if each >= timed)


class Acceptance:
    """How often the model agrees with a draft token, given that it agreed with those before it."""

    def __init__(self) -> None:
        self._accepted = [0.0] * len(FIRST_GUESSES)
        self._tried = [0.0] * len(FIRST_GUESSES)

    def note(self, confidence: float, is_accepted: bool) -> None:
        index = bisect_right(CONFIDENCE_EDGES, confidence)
        self._tried[index] += 1
        if is_accepted:
            self._accepted[index] += 1

    def fade(self) -> None:
        """Once a step."""
        for counts in (self._accepted, self._tried):
            counts[:] = [count * (1 - 1 / MEMORY_STEPS) for count in counts]

    def chance(self, confidence: float) -> float:
        index = bisect_right(CONFIDENCE_EDGES, confidence)
        return (self._accepted[index] + FIRST_GUESSES[index]) / (self._tried[index] + 1)

    @property
    def mean(self) -> float:
        """The chance of a token that has yet to be drafted."""
        return (sum(self._accepted) + sum(FIRST_GUESSES)) / (sum(self._tried) + len(FIRST_GUESSES))


class Payoff:
    """One step's expected tokens and seconds, as drafts are added to it. A draft pays if it raises their ratio."""

    def __init__(self, model_times: StepTimes, draft_times: StepTimes, num_sequences: int) -> None:
        """The model's steps are timed by their rows, and the draft model's by their sequences."""
        self._model_times, self._draft_times = model_times, draft_times
        self.rows = num_sequences
        self._tokens = float(num_sequences)
        self._draft_seconds = 0.0

    def add_pass(self, chances: list[float]) -> bool:
        """Whether to run the draft model for one more token of some sequences, each accepted with such a chance."""
        seconds = self._draft_times[len(chances)]
        if not chances or not self._pays(sum(chances), len(chances), seconds):
            return False
        self._draft_seconds += seconds
        return True

    def add_token(self, chance: float) -> bool:
        """Whether a token that has been drafted is worth its row in the model's step."""
        if not self.is_worth_a_row(chance):
            return False
        self.rows += 1
        self._tokens += chance
        return True

    def is_worth_a_row(self, chance: float) -> bool:
        return self._pays(chance, 1, 0.0)

    def _pays(self, tokens: float, rows: int, draft_seconds: float) -> bool:
        step_seconds = self._model_times[self.rows]
        more_seconds = draft_seconds + self._model_times[self.rows + rows] - step_seconds
        return tokens * (step_seconds + self._draft_seconds) >= more_seconds * self._tokens
