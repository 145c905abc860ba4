"""Bounds the bytes of files and tensors that a worker holds for requests that it has not answered yet.

Decoded pixels and samples are not counted: they live only within a step, so the media threads bound them.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from baton_shared.errors import RequestError

REQUEST_BYTES = 1 << 30


class ByteBudget:
    """A worker's budget, which has room for two of the largest requests. It is used on the event loop only."""

    def __init__(self, request_bytes: int = REQUEST_BYTES) -> None:
        self.request_bytes = request_bytes
        self.used = 0

    @contextmanager
    def reserve(self) -> Iterator["Reservation"]:
        """An empty reservation for one request. Whatever is added to it is released when the block ends."""
        reservation = Reservation(self)
        try:
            yield reservation
        finally:
            reservation.release(reservation.used)


class Reservation:
    """The part of the budget that one request uses."""

    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        self.used = 0

    def add(self, size: int) -> None:
        """Count these bytes, or refuse them."""
        limit = self._budget.request_bytes
        if self.used + size > limit:
            raise RequestError(
                f"the request's media takes more than {limit} bytes. Send fewer or smaller parts.", status=413
            )
        if self._budget.used + size > 2 * limit:
            raise RequestError("the server holds too much media. Try again shortly.", status=429, code="overloaded")
        self.used += size
        self._budget.used += size

    def release(self, size: int) -> None:
        self.used -= size
        self._budget.used -= size
