"""Reaches a running server, for the commands that are its clients."""

from collections.abc import Sequence
from typing import Any

import aiohttp

from baton_shared.errors import StartupError

TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=1800)


def base_url(typed: str) -> str:
    """People also write it with no scheme, or with the /v1 that OpenAI's clients want."""
    return (typed if "://" in typed else f"http://{typed}").rstrip("/").removesuffix("/v1")


def open_session(api_keys: Sequence[str]) -> aiohttp.ClientSession:
    headers = {"Authorization": f"Bearer {api_keys[0]}"} if api_keys else None
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers, timeout=TIMEOUT)


async def get_json(http: aiohttp.ClientSession, url: str) -> Any:
    try:
        async with http.get(url) as response:
            if response.status != 200:
                raise StartupError(f"{url} answered {await refusal(response)}")
            return await response.json(content_type=None)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise StartupError(f"No answer from {url} ({error or 'timed out'}). Is the server running?") from None
    except ValueError:
        raise StartupError(f"{url} did not answer in JSON. Is that the server's address?") from None


async def first_model(http: aiohttp.ClientSession, url: str) -> str:
    listing = await get_json(http, f"{url}/v1/models")
    try:
        return str(listing["data"][0]["id"])
    except (LookupError, TypeError):
        raise StartupError(f"{url}/v1/models lists no model.") from None


async def refusal(response: aiohttp.ClientResponse) -> str:
    try:
        reason = (await response.json(content_type=None))["error"]["message"]
    except (ValueError, LookupError, TypeError):
        reason = (await response.text(errors="replace"))[:300]
    return f"HTTP {response.status}: {reason}" + " Pass --api-key." * (response.status == 401)
