"""Bounds the requests, sequences and bytes that an API replica holds, shares them fairly, and refuses more at once."""

import asyncio
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from baton_api.access import Caller
from baton_api.request_log import RequestRecord
from baton_api.usage import KeyUsage
from baton_shared.errors import RequestError
from baton_shared.messages.tenant import Tenant

# Nothing that was admitted is dropped. So when some have filled a budget, the others get this much on top of it.
RESERVE = 0.25
NO_KEY = "(none)"  # in the metrics; no key can have this name
# Roughly what Python takes to hold a prompt's token id, and an answer's token or one of its candidates.
ID_BYTES = 40
TOKEN_BYTES = 200


@dataclass(eq=False)
class Budget:
    unit: str
    flag: str
    limit: int
    used: int = 0


@dataclass
class KeyHoldings:
    """What the requests in flight of one named key hold, or those of all other callers."""

    weight: float
    requests: int = 0
    amounts: Counter[Budget] = field(default_factory=Counter)


class Ticket:
    """Who sent one request, what it has used, and how much of each budget it holds until its response has been sent."""

    def __init__(self, admission: "Admission", caller: Caller) -> None:
        self.caller = caller
        key, number = caller.key, secrets.randbits(63) + 1  # Workers get these numbers from every API replica.
        self.tenant = Tenant(number, key.name, key.weight) if key else Tenant(number)
        self.record = RequestRecord()
        self.usage = admission.usage[caller.name or NO_KEY]
        self.num_holders = 0
        self._amounts: dict[Budget, int] = {}
        self._admission = admission
        self._holdings: KeyHoldings | None = None  # set once the request counts as in flight

    @property
    def rate_limit_headers(self) -> dict[str, str]:
        key = self.caller.key
        return self.usage.requests.headers(key) | self.usage.tokens.headers(key) if key else {}

    def begin(self, *, is_limited: bool = True) -> KeyHoldings:
        """Count the request as one of its key's, or refuse it for the key's limits. Holding anything does this too."""
        if self._holdings is None:
            if self.caller.key and is_limited:
                self.usage.admit(self.caller.key)
            self._holdings = self._admission.holdings.setdefault(self.tenant.key, KeyHoldings(self.tenant.weight))
            self._holdings.weight = self.tenant.weight
            self._holdings.requests += 1
            self.usage.in_flight += 1
        return self._holdings

    def release(self) -> None:
        if holdings := self._holdings:
            for budget, amount in self._amounts.items():
                budget.used -= amount
                holdings.amounts[budget] -= amount
            self.usage.in_flight -= 1
            holdings.requests -= 1
            if not holdings.requests:
                del self._admission.holdings[self.tenant.key]

    def count_prompt_tokens(self, count: int) -> None:
        """The limit is checked again, since a burst of requests all arrive before the first of them is counted."""
        if key := self.caller.key:
            if not self.record.prompt_tokens:
                self.usage.tokens.check(key)
            self.usage.tokens.spend(key, count)
        self.usage.prompt_tokens += count
        self.record.prompt_tokens += count

    def count_generated_tokens(self, count: int) -> None:
        if key := self.caller.key:
            self.usage.tokens.spend(key, count)
        self.usage.generated_tokens += count

    def hold_request(self) -> None:
        self._take(self._admission.requests, 1)

    def hold_sequences(self, count: int) -> None:
        self._take(self._admission.sequences, count)

    def hold_bytes(self, count: int) -> None:
        self._take(self._admission.bytes, count)

    def hold_tokens(self, count: int, logprobs: int | None = None) -> None:
        """`logprobs` is how many of the best candidates each token has beside its own logprob."""
        candidates = 0 if logprobs is None else 1 + logprobs
        self.hold_bytes(TOKEN_BYTES * count * (1 + candidates))

    def _take(self, budget: Budget, amount: int) -> None:
        holdings, total = self.begin(), self._amounts.get(budget, 0) + amount
        if total > budget.limit:
            raise RequestError(
                f"This request needs {total} {budget.unit} or more, and the server holds at most {budget.limit}"
                f" ({budget.flag}). Split it into smaller ones.",
                code="request_too_large",
            )
        if budget.used + amount > budget.limit and not self._may_use_reserve(holdings, budget, amount, total):
            raise RequestError(
                f"The server is overloaded: it holds at most {budget.limit} {budget.unit} ({budget.flag})."
                " Try again shortly.",
                status=429,
                code="overloaded",
            )
        budget.used += amount
        holdings.amounts[budget] += amount
        self._amounts[budget] = total

    def _may_use_reserve(self, holdings: KeyHoldings, budget: Budget, amount: int, total: int) -> bool:
        """Only within its key's fair share or its own, and only if it leaves as much of the reserve as it holds."""
        if budget.used + amount + total > (1 + RESERVE) * budget.limit:
            return False
        share = budget.limit * holdings.weight / sum(each.weight for each in self._admission.holdings.values())
        return holdings.amounts[budget] + amount <= share or total <= share / holdings.requests


class Admission:
    def __init__(self, max_requests: int, max_sequences: int, max_bytes: int) -> None:
        self.requests = Budget("requests", "--max-concurrent-requests", max_requests)
        self.sequences = Budget("sequences", "--max-concurrent-sequences", max_sequences)
        self.bytes = Budget("bytes", "--max-held-bytes", max_bytes)
        self.holdings: dict[str, KeyHoldings] = {}  # by `Tenant.key`
        self.usage: defaultdict[str, KeyUsage] = defaultdict(KeyUsage)  # by the key's name
        self.idle = asyncio.Event()  # set while no ticket is out
        self.idle.set()
        self._tickets = 0

    def ticket(self, caller: Caller) -> AbstractContextManager[Ticket]:
        return self.holding(Ticket(self, caller))

    @contextmanager
    def holding(self, ticket: Ticket) -> Iterator[Ticket]:
        """A ticket is released when the last block that holds it ends."""
        ticket.num_holders += 1
        self._tickets += 1
        self.idle.clear()
        try:
            yield ticket
        finally:
            ticket.num_holders -= 1
            if not ticket.num_holders:
                ticket.release()
            self._tickets -= 1
            if not self._tickets:
                self.idle.set()
