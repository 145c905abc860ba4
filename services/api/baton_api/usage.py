"""What each key has used at this API replica, and its limits on requests and tokens."""

import time
from collections import Counter
from math import ceil

from baton_api.keys import NamedKey
from baton_shared.errors import RequestError

MINUTE = 60.0


class RateLimited(RequestError):
    def __init__(self, key: NamedKey, field: str, seconds: float) -> None:
        self.retry_after = max(1, ceil(seconds))
        message = f"The key {key.name} has reached its limit of {getattr(key, field)} ({field})."
        super().__init__(f"{message} Try again in {self.retry_after} s.", status=429, code="rate_limit_exceeded")


class Allowance:
    """A token bucket that holds a minute's worth. It goes below zero when answers run past the limit."""

    def __init__(self, field: str) -> None:
        self._field = field  # of `NamedKey`
        self._spent = 0.0  # and not yet earned back
        self._time = 0.0

    def limit(self, key: NamedKey) -> int:
        """0 if there is none."""
        return getattr(key, self._field) or 0

    def spend(self, key: NamedKey, amount: int) -> None:
        if limit := self.limit(key):
            now = time.monotonic()
            self._spent = max(0.0, self._spent - (now - self._time) * limit / MINUTE) + amount
            self._time = now

    def check(self, key: NamedKey) -> None:
        self.spend(key, 0)
        if (limit := self.limit(key)) and (missing := self._spent + 1 - limit) > 0:
            raise RateLimited(key, self._field, missing * MINUTE / limit)

    def headers(self, key: NamedKey) -> dict[str, str]:
        """OpenAI's three."""
        if not (limit := self.limit(key)):
            return {}
        self.spend(key, 0)
        unit = self._field.removesuffix("_per_minute")
        return {
            f"x-ratelimit-limit-{unit}": str(limit),
            f"x-ratelimit-remaining-{unit}": str(max(0, int(limit - self._spent))),
            f"x-ratelimit-reset-{unit}": f"{self._spent * MINUTE / limit:.3f}s",
        }


class KeyUsage:
    """It goes by the key's name, so it outlives changes to the key's text and limits."""

    def __init__(self) -> None:
        self.in_flight = 0
        self.prompt_tokens = self.generated_tokens = 0
        self.statuses: Counter[int] = Counter()  # of the requests that have ended
        self.requests = Allowance("requests_per_minute")
        self.tokens = Allowance("tokens_per_minute")

    def admit(self, key: NamedKey) -> None:
        """Count a request against the key's limits, or refuse it. A refused one costs the key nothing."""
        if key.max_concurrent_requests and self.in_flight >= key.max_concurrent_requests:
            raise RateLimited(key, "max_concurrent_requests", 1)
        self.requests.check(key)
        self.tokens.check(key)
        self.requests.spend(key, 1)
