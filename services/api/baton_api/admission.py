"""Bounds the requests, sequences and bytes that an API replica holds, and refuses more at once."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from baton_api.access import Caller
from baton_shared.errors import RequestError

# Roughly what Python takes to hold a prompt's token id, and an answer's token or one of its candidates.
ID_BYTES = 40
TOKEN_BYTES = 200


@dataclass(eq=False)
class Budget:
    unit: str
    flag: str
    limit: int
    used: int = 0


class Ticket:
    """Who sent one request, and how much of each budget it holds until its response has been sent."""

    def __init__(self, admission: "Admission", caller: Caller) -> None:
        self.caller = caller
        self.amounts: dict[Budget, int] = {}
        self._admission = admission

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
        total = self.amounts.get(budget, 0) + amount
        if total > budget.limit:
            raise RequestError(
                f"This request needs {total} {budget.unit} or more, and the server holds at most {budget.limit}"
                f" ({budget.flag}). Split it into smaller ones.",
                code="request_too_large",
            )
        if budget.used + amount > budget.limit:
            raise RequestError(
                f"The server is overloaded: it holds at most {budget.limit} {budget.unit} ({budget.flag})."
                " Try again shortly.",
                status=429,
                code="overloaded",
            )
        budget.used += amount
        self.amounts[budget] = total


class Admission:
    def __init__(self, max_requests: int, max_sequences: int, max_bytes: int) -> None:
        self.requests = Budget("requests", "--max-concurrent-requests", max_requests)
        self.sequences = Budget("sequences", "--max-concurrent-sequences", max_sequences)
        self.bytes = Budget("bytes", "--max-held-bytes", max_bytes)
        self.idle = asyncio.Event()  # set while no ticket is out
        self.idle.set()
        self._tickets = 0

    @contextmanager
    def ticket(self, caller: Caller) -> Iterator[Ticket]:
        ticket = Ticket(self, caller)
        self._tickets += 1
        self.idle.clear()
        try:
            yield ticket
        finally:
            for budget, amount in ticket.amounts.items():
                budget.used -= amount
            self._tickets -= 1
            if not self._tickets:
                self.idle.set()
