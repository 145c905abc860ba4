"""Reaches a running server, for the commands that are its clients."""

import json
import re
from collections.abc import AsyncIterator, Sequence
from typing import Any

import aiohttp
import msgspec

from baton_shared.errors import StartupError

TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=1800)
TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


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
                raise StartupError(f"{url} answered {await http_error(response)}")
            return await response.json(content_type=None)
    except aiohttp.ClientConnectorCertificateError as error:
        problem = getattr(error.certificate_error, "verify_message", "it is not trusted")
        raise StartupError(
            f"The certificate of {url} was refused ({problem}). Set SSL_CERT_FILE to that of its authority."
        ) from None
    except aiohttp.ServerDisconnectedError:
        raise StartupError(f"{url} closed the connection. If the server has a certificate, use https://.") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise StartupError(f"No answer from {url} ({str(error) or 'timed out'}). Is the server running?") from None
    except ValueError:
        raise StartupError(f"{url} did not answer in JSON. Is that the server's address?") from None


async def first_model(http: aiohttp.ClientSession, url: str) -> str:
    """The first that generates text, if the server says which do."""
    cards = await model_cards(http, url)
    return str(next((card for card in cards if card.get("task", "generate") == "generate"), cards[0])["id"])


async def model_cards(http: aiohttp.ClientSession, url: str) -> list[dict[str, Any]]:
    match await get_json(http, f"{url}/v1/models"):
        case {"data": [{"id": _}, *_] as cards}:
            return [card for card in cards if isinstance(card, dict) and "id" in card]
    raise StartupError(f"{url}/v1/models lists no model. A key sees only those that its `models` names.")


async def http_error(response: aiohttp.ClientResponse) -> str:
    advice = " Pass --api-key." if response.status == 401 else ""
    return f"HTTP {response.status}: {error_message(await response.read())}{advice}"


async def read_events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    """The JSON objects of a stream of server-sent events. Raises `msgspec.DecodeError` on any other data."""
    async for line in response.content:
        if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()) not in (b"", b"[DONE]"):
            yield msgspec.json.decode(data)


def error_message(body: bytes) -> str:
    """What an error's body says, whether it comes from the server or from a proxy before it."""
    try:
        return printable(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return printable(body.decode(errors="replace")[:300])


def printable(text: str) -> str:
    """Without the characters by which a model's or a server's words could command the terminal."""
    return TERMINAL_CONTROLS.sub("", text)
