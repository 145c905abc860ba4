"""The server that a batch asks: one of its own or the user's, which must stay reachable and keep its models."""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import aiohttp
import msgspec

from baton_cli.batch.requests import Request
from baton_cli.batch.results import LineError, Model, Response
from baton_cli.client import base_url, error_message, http_error, model_cards, open_session
from baton_cli.server_settings import ServerSettings
from baton_cli.supervisor import Supervisor
from baton_shared.errors import StartupError
from baton_shared.hosts import host_url
from baton_shared.listening import listen
from baton_shared.model.folder import open_model
from baton_shared.settings.access import AccessSettings
from baton_shared.settings.api import ApiSettings
from baton_shared.settings.client import ClientSettings
from baton_shared.settings.declare import read
from baton_shared.settings.model import ModelSettings

RETRY_SECONDS = 1.0
PROBE_SECONDS = 5.0  # the longest wait for /v1/models
TOO_MANY_REQUESTS = 429
UNAVAILABLE = (502, 503, 504)
UNAUTHORIZED = 401  # A 403 is the line's own result: it names a model that the key may not use.
TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10)  # An answer may wait its turn for hours.


@dataclass(frozen=True)
class ServedModel:
    model: Model  # as the results record it
    aliases: list[str]  # the other fingerprints that an earlier run may have recorded for it

    def matches(self, other: Model) -> bool:
        return other.fingerprint in (self.model.fingerprint, *self.aliases)


@dataclass(frozen=True)
class ServedModels:
    first: ServedModel
    by_name: dict[str, ServedModel]  # An adapter's name gives its base model.

    def __getitem__(self, name: str) -> ServedModel:
        """A line that gives no name that the server lists is taken to be for the first."""
        return self.by_name.get(name, self.first)


def identify_models(client: ClientSettings) -> ServedModels:
    """It starts no server and downloads no weights, so a wrong address, key or model is reported at once."""

    async def ask(url: str) -> ServedModels:
        async with open_session(client.api_key) as http:
            return await _ask_for_models(http, url)

    if client.url:
        return asyncio.run(ask(base_url(client.url)))
    folder = open_model(read(ModelSettings))
    return ServedModels(ServedModel(Model(folder.name, folder.fingerprint), folder.fingerprint_aliases), {})


async def _ask_for_models(http: aiohttp.ClientSession, url: str) -> ServedModels:
    cards = await model_cards(http, url)
    by_id = {str(card["id"]): card for card in cards}
    by_name = {name: _read_card(by_id.get(str(card.get("parent")), card)) for name, card in by_id.items()}
    return ServedModels(_read_card(cards[0]), by_name)


def _read_card(card: dict[str, Any]) -> ServedModel:
    name = str(card.get("root") or card["id"])
    model = Model(name, str(card.get("fingerprint") or name))  # Other servers give only a name.
    return ServedModel(model, card.get("fingerprint_aliases") or [])


@asynccontextmanager
async def own_server(tasks: asyncio.TaskGroup, keys: tuple[str, ...]) -> AsyncIterator[tuple[str, tuple[str, ...]]]:
    """Yields its URL and keys once it is ready. If it cannot go on, it fails `tasks` with the reason."""
    # A log line for each request would scroll the progress bar away.
    settings = ServerSettings.read({"BATON_LOG_LEVEL": "warning", **os.environ})
    api, keys = settings[ApiSettings], keys or (secrets.token_hex(),)
    with listen(api.host, api.port if os.environ.get("BATON_PORT") else 0) as listener:  # finds a port that is free
        host, port = listener.getsockname()[:2]
    async with Supervisor(quiet=True) as supervisor:
        await supervisor.start(settings.replace(replace(api, port=port, uds=None), AccessSettings(api_key=keys)))
        watching = tasks.create_task(supervisor.wait())
        try:
            yield host_url("http", host, port), keys
        finally:
            watching.cancel()
            await supervisor.stop()


class BatchClient:
    """Sends requests until each has a result. Trouble that is the server's, not the line's, never becomes one."""

    def __init__(self, http: aiohttp.ClientSession, url: str, models: ServedModels, retry_timeout: float) -> None:
        self._http = http
        self._url = url
        self._models = models
        self._names: set[str] = set()  # that lines have given; the server's other models may change
        self._retry_timeout = retry_timeout
        self._probe_wanted = asyncio.Event()
        self._unconfirmed: list[asyncio.Event] = []  # one for each answer that waits for the next probe

    async def send(self, request: Request) -> tuple[Response, LineError | None]:
        """An answer counts only once a later probe has found the same model, since the server may have restarted."""
        self._names.add(request.model_name if request.model_name in self._models.by_name else "")
        outcome = await self._post(request)
        self._unconfirmed.append(confirmed := asyncio.Event())
        self._probe_wanted.set()
        await confirmed.wait()
        return outcome

    async def monitor(self) -> None:
        """Probe the server for as long as requests are sent. Raises if it stops answering or changes a model."""
        answered_at = time.monotonic()
        while True:
            self._probe_wanted.clear()
            count = len(self._unconfirmed)
            try:
                async with asyncio.timeout(PROBE_SECONDS):
                    served = await _ask_for_models(self._http, self._url)
            except (StartupError, TimeoutError) as error:
                if time.monotonic() - answered_at >= self._retry_timeout:
                    raise self._not_serving(str(error) or "timed out") from None
                await asyncio.sleep(RETRY_SECONDS)
                continue
            self._require_same_models(served)
            for confirmed in self._unconfirmed[:count]:
                confirmed.set()
            del self._unconfirmed[:count]
            with suppress(TimeoutError):
                async with asyncio.timeout(RETRY_SECONDS):
                    await self._probe_wanted.wait()
            answered_at = time.monotonic()

    def _require_same_models(self, served: ServedModels) -> None:
        for name in self._names:
            if not served[name].matches(before := self._models[name].model):
                raise StartupError(
                    f"The model at {self._url} changed from {before} to {served[name].model} during the batch."
                    " Serve the first again, and the same command goes on from here."
                )

    async def _post(self, request: Request) -> tuple[Response, LineError | None]:
        url, headers, failing_since = self._url + request.route, {"Content-Type": "application/json"}, None
        while True:
            try:
                async with self._http.post(url, data=request.body, headers=headers, timeout=TIMEOUT) as response:
                    if response.status not in (TOO_MANY_REQUESTS, *UNAVAILABLE, UNAUTHORIZED):
                        return _outcome(request, response, await response.read())
                    problem, status = await http_error(response), response.status
            except (aiohttp.ClientError, TimeoutError) as error:
                problem, status = str(error) or "timed out", None
            failing_since = None if status == TOO_MANY_REQUESTS else failing_since or time.monotonic()
            if status == UNAUTHORIZED or (failing_since and time.monotonic() - failing_since >= self._retry_timeout):
                raise self._not_serving(problem)
            await asyncio.sleep(RETRY_SECONDS)

    def _not_serving(self, problem: str) -> StartupError:
        return StartupError(f"{self._url} is not serving ({problem}). The same command goes on from here.")


def _outcome(request: Request, response: aiohttp.ClientResponse, content: bytes) -> tuple[Response, LineError | None]:
    try:
        body = msgspec.json.decode(content)
    except ValueError:
        body = content.decode(errors="replace")
    answer = Response(response.status, response.headers.get("X-Request-Id"), body)
    if response.status == 200:
        return answer, None
    return answer, LineError("request_failed", f"Line {request.line}: {error_message(content)}")
