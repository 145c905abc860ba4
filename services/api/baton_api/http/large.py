"""Sends a large unstreamed answer while its request still counts, so that admission and a drain both see it."""

import asyncio
from contextlib import suppress

from aiohttp import web

SLICE_BYTES = 1 << 16


async def send_if_large(http: web.Request, response: web.StreamResponse, patience: float) -> web.StreamResponse:
    """Left to aiohttp, it would be written after the handler's end, and wait in memory for ever if nobody read it."""
    body, transport = getattr(response, "body", None), http.transport
    if not isinstance(body, bytes) or len(body) <= SLICE_BYTES or http.method == "HEAD" or transport is None:
        return response
    sent = web.StreamResponse(status=response.status, headers=response.headers)
    sent.content_length = len(body)
    if response.keep_alive is False:
        sent.force_close()
    # The last write must not return before the kernel has all of it, since a drained process then exits.
    transport.set_write_buffer_limits(high=1, low=0)
    try:
        with suppress(ConnectionError):  # The client has left.
            await sent.prepare(http)
            for start in range(0, len(body), SLICE_BYTES):
                async with asyncio.timeout(patience):
                    await sent.write(body[start : start + SLICE_BYTES])
            async with asyncio.timeout(patience):
                await sent.write_eof()
    except TimeoutError:
        transport.abort()
    if not transport.is_closing():
        transport.set_write_buffer_limits()
    return sent
