"""Accepts connections, and bounds what they hold before any key is checked: open files, memory and time."""

import asyncio
import logging
import resource
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import NoReturn, cast

from aiohttp import StreamReader, web
from aiohttp.streams import EMPTY_PAYLOAD

log = logging.getLogger(__name__)

HEAD_SECONDS = 30.0  # for a request's line and headers, from the connection's start or else from their first byte
MAX_HEADER_BYTES = 64 << 10  # for each header and for the URL; a sign-on proxy's cookies pass aiohttp's 8 kB
MAX_HEAD_BYTES = 512 << 10
MAX_UNFINISHED_BYTES = 32 << 20  # of all heads that are still arriving
MAX_CONNECTIONS = 60_000
SPARE_FILES = 128  # for the links to the workers, and whatever else the process opens
ACCEPTS_PER_TURN = 64
GRACE_SECONDS = 0.5  # A connection that was active this recently is not closed to make room for another.
RETRY_SECONDS = 0.05
IDLE_SECONDS = 6.0  # OpenAI's client reuses a connection for 5 s, and fails if that is closed just then.
TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class ClientConnection(web.RequestHandler):
    """aiohttp has no hook for a request's head, so this watches the count of requests that its parser has finished."""

    def __init__(self, owner: "Connections") -> None:
        super().__init__(
            owner.http_server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        self.active_at = time.monotonic()
        self.head_since: float | None = self.active_at  # set while a head is awaited
        self.head_bytes = 0
        self.is_handling = False
        self.handshake: asyncio.Task[None] | None = None
        self._owner = owner
        self._body: StreamReader = EMPTY_PAYLOAD

    @property
    def waits_for_client(self) -> bool:
        return not (self.is_handling and self._body.is_eof())

    def data_received(self, data: bytes) -> None:
        num_requests, is_body = self._request_count, not self._body.is_eof()
        super().data_received(data)
        if self._request_count > num_requests:
            self._body = self._messages[-1][1]
            self._owner.end_head(self)
        elif is_body:
            self._owner.note_activity(self)
        elif data:
            self._owner.add_to_head(self, len(data))

    def connection_lost(self, exc: BaseException | None) -> None:
        self._owner.forget(self)
        super().connection_lost(exc)

    def abort(self) -> None:
        self._owner.forget(self)
        if self.transport:
            self.transport.abort()
        elif self.handshake:
            self.handshake.cancel()


class Connections:
    """It accepts them itself, since the loop's own server would tell of one only after its TLS handshake."""

    def __init__(
        self,
        listener: socket.socket,
        tls: ssl.SSLContext | None,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
    ) -> None:
        # Without the cancellation, a request would run on after its client has left.
        self.http_server = web.Server(self._handle, handler_cancellation=True)
        self._listener, self._tls, self._handler = listener, tls, handler
        self._loop = asyncio.get_running_loop()
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._limit = MAX_CONNECTIONS if files < 0 else min(MAX_CONNECTIONS, max(files - SPARE_FILES, files // 2))
        self._all: OrderedDict[ClientConnection, None] = OrderedDict()  # the least recently active first
        self._unfinished_bytes = 0
        self._num_closed = 0  # since the last log line

    def start(self) -> None:
        if self._listener.fileno() >= 0:
            self._listener.setblocking(False)
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def stop(self) -> None:
        """New connections are refused from now on, unless a supervisor holds the socket too."""
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()

    def close_idle(self, send_timeout: float) -> int:
        """Close those that their clients are unlikely to use again. Returns how many are left."""
        for connection in [each for each in self._all if not (each.is_handling or each.head_bytes)]:
            has_unsent = connection.transport and connection.transport.get_write_buffer_size()
            if time.monotonic() - connection.active_at > (send_timeout if has_unsent else IDLE_SECONDS):
                connection.abort()
        return len(self._all)

    async def close_overdue(self) -> NoReturn:
        while True:
            await asyncio.sleep(HEAD_SECONDS / 10)
            oldest = time.monotonic() - HEAD_SECONDS
            for connection in [each for each in self._all if each.head_since and each.head_since < oldest]:
                if not connection.is_handling:  # A client may send its next request while it reads an answer.
                    connection.abort()
            if count := self._num_closed:
                log.warning("Closed %d connections that had no whole request, to make room for others", count)
                self._num_closed = 0

    def note_activity(self, connection: ClientConnection) -> None:
        if connection in self._all:
            connection.active_at = time.monotonic()
            self._all.move_to_end(connection)

    def add_to_head(self, connection: ClientConnection, count: int) -> None:
        if connection not in self._all:
            return
        connection.head_since = connection.head_since or time.monotonic()
        connection.head_bytes += count
        self._unfinished_bytes += count
        if connection.head_bytes > MAX_HEAD_BYTES:
            if connection.transport and not connection.is_handling:
                connection.transport.write(TOO_LARGE)
            connection.abort()
        if self._unfinished_bytes > MAX_UNFINISHED_BYTES:
            for largest in sorted(self._all, key=lambda each: each.head_bytes, reverse=True):
                if self._unfinished_bytes <= MAX_UNFINISHED_BYTES // 2:
                    break
                self._num_closed += 1
                largest.abort()

    def end_head(self, connection: ClientConnection) -> None:
        self._unfinished_bytes -= connection.head_bytes
        connection.head_bytes, connection.head_since = 0, None
        self.note_activity(connection)

    def forget(self, connection: ClientConnection) -> None:
        self._all.pop(connection, None)
        self.end_head(connection)

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        connection = cast(ClientConnection, http.protocol)
        connection.is_handling = True
        try:
            response = await self._handler(http)
            if response.headers.get("Connection") == "close":
                response.force_close()
            return response
        finally:
            connection.is_handling = False
            self.note_activity(connection)

    def _accept(self) -> None:
        for turn in range(ACCEPTS_PER_TURN):
            # Only on the first turn is it known that a connection waits, for which it is worth closing another.
            if len(self._all) >= self._limit and (turn or not self._make_room()):
                if not turn:
                    self._pause()
                return
            try:
                client, _ = self._listener.accept()
            except BlockingIOError:
                return
            except OSError:  # The process is out of files or memory, or the client has already left.
                self._pause()
                return
            connection = ClientConnection(self)
            self._all[connection] = None
            connection.handshake = self._loop.create_task(self._open(connection, client))

    def _pause(self) -> None:
        """New connections wait in the kernel's queue meanwhile."""
        self._loop.remove_reader(self._listener.fileno())
        self._loop.call_later(RETRY_SECONDS, self.start)

    def _make_room(self) -> bool:
        """Close the connection that has kept the server waiting for longest."""
        idlest = next((each for each in self._all if each.waits_for_client), None)
        if idlest is None or time.monotonic() - idlest.active_at < GRACE_SECONDS:
            return False
        self._num_closed += 1
        idlest.abort()
        return True

    async def _open(self, connection: ClientConnection, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: connection, client, ssl=self._tls)
        except OSError:  # The handshake failed.
            self.forget(connection)
        finally:
            connection.handshake = None
