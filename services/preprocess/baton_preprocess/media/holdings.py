"""Bounds the bytes of files and tensors that a worker holds for requests that it has not answered yet.

Decoded pixels and samples are not counted: they live only within a step, so the media threads bound them.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from baton_shared.errors import RequestError

REQUEST_BYTES = 1 << 30


class Holdings:
    """Used on the event loop only. It has room for two of the largest requests."""

    def __init__(self, request_bytes: int = REQUEST_BYTES) -> None:
        self.request_bytes = request_bytes
        self.held = 0

    @contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        try:
            yield share
        finally:
            share.release(share.held)


class Share:
    """What one request holds."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self.held = 0

    def hold(self, size: int) -> None:
        """Count these bytes, or refuse them."""
        limit = self._holdings.request_bytes
        if self.held + size > limit:
            raise RequestError(
                f"the request's media takes more than {limit} bytes. Send fewer or smaller parts.", status=413
            )
        if self._holdings.held + size > 2 * limit:
            raise RequestError("the server holds too much media. Try again shortly.", status=429, code="overloaded")
        self.held += size
        self._holdings.held += size

    def release(self, size: int) -> None:
        self.held -= size
        self._holdings.held -= size
