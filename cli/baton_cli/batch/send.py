"""Sends one request until it has a result. Trouble that is the server's, not the line's, never becomes one."""

import asyncio
import time

import aiohttp
import msgspec

from baton_cli.batch.requests import Request
from baton_cli.batch.results import LineError, Response
from baton_cli.client import reason_in, refusal
from baton_shared.errors import StartupError

RETRY_SECONDS = 1.0
BUSY = 429
AWAY = (502, 503, 504)
SHUT_OUT = (401, 403)
TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10)  # An answer may wait its turn for hours.


async def send(
    http: aiohttp.ClientSession, url: str, request: Request, retry_timeout: float
) -> tuple[Response, LineError | None]:
    away_since = None
    while True:
        try:
            async with http.post(
                url + request.route, data=request.body, headers={"Content-Type": "application/json"}, timeout=TIMEOUT
            ) as response:
                if response.status not in (BUSY, *AWAY, *SHUT_OUT):
                    return _outcome(request, response, await response.read())
                problem, status = await refusal(response), response.status
        except (aiohttp.ClientError, TimeoutError) as error:
            problem, status = str(error) or "timed out", None
        away_since = None if status == BUSY else away_since or time.monotonic()
        if status in SHUT_OUT or (away_since and time.monotonic() - away_since >= retry_timeout):
            raise StartupError(f"{url} is not serving ({problem}). The same command goes on from here.")
        await asyncio.sleep(RETRY_SECONDS)


def _outcome(request: Request, response: aiohttp.ClientResponse, content: bytes) -> tuple[Response, LineError | None]:
    try:
        body = msgspec.json.decode(content)
    except ValueError:
        body = content.decode(errors="replace")
    answer = Response(response.status, response.headers.get("X-Request-Id"), body)
    if response.status == 200:
        return answer, None
    return answer, LineError("request_failed", f"Line {request.line}: {reason_in(content)}")
