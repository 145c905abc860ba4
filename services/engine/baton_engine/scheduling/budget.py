"""How many tokens a step may hold: fewer after one has run out of memory, and more again as steps succeed."""

STEPS_BEFORE_GROWING = 16


class StepBudget:
    def __init__(self, max_tokens: int) -> None:
        self.tokens = self._max_tokens = max_tokens
        self._successes = 0

    def shrink(self, failed_tokens: int) -> None:
        self.tokens, self._successes = max(1, failed_tokens // 2), 0

    def note_success(self) -> None:
        self._successes += 1
        if self._successes % STEPS_BEFORE_GROWING == 0:
            self.tokens = min(self._max_tokens, 2 * self.tokens)

    def restore(self) -> None:
        self.tokens = self._max_tokens
