"""Bounds the bytes of files and tensors that a worker holds for requests that it has not answered yet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from baton_shared.errors import RequestError

REQUEST_BYTES = 1 << 30


class Holdings:
    """Used on the event loop only. It has room for two of the largest requests."""

    def __init__(self, request_bytes: int = REQUEST_BYTES) -> None:
        self._request_bytes = request_bytes
        self._held = 0

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that counts bytes as one request's until the block ends, or refuses them."""
        own = 0

        def hold(size: int) -> None:
            nonlocal own
            if own + size > self._request_bytes:
                raise RequestError(
                    f"the request's media takes more than {self._request_bytes} bytes. Send fewer parts.", status=413
                )
            if self._held + size > 2 * self._request_bytes:
                raise RequestError("the server holds too much media. Try again shortly.", status=429, code="overloaded")
            own += size
            self._held += size

        try:
            yield hold
        finally:
            self._held -= own
