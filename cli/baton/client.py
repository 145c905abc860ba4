"""Sends a private server its requests, and turns its refusals into exceptions."""

import asyncio
import os
import resource
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path
from random import Random
from typing import Any, TypeVar

import aiohttp
import msgspec
from tqdm.auto import tqdm

from baton.inputs import Json, LoRARequest, SamplingParams, sampling_fields
from baton.server import PrivateServer
from baton_shared.model.folder import open_model
from baton_shared.settings.api import ApiSettings
from baton_shared.settings.declare import read
from baton_shared.settings.model import ModelSettings

Result = TypeVar("Result")

RETRY_SECONDS = 0.2
MAX_LOST_CONNECTIONS = 3  # for one request, each of which means that the API process died under it
OVERLOADED = 429


class Client:
    def __init__(self, model: str, options: Mapping[str, Any]) -> None:
        options = dict(options)
        self._seeds = Random(options.pop("seed", None))
        self._takes_adapters = bool(options.pop("enable_lora", False))
        if self._takes_adapters:
            options["allow_runtime_lora"] = True
        options.pop("enable_sleep_mode", None)  # Sleeping needs no switch.
        self.server = PrivateServer(model, options | {"enable_training_routes": True})
        self.is_asleep = False
        self._adapter_names: dict[LoRARequest, str] = {}  # as the server knows them
        self._adapter_numbers = count()

    def sampling_fields(self, params: SamplingParams | None) -> Json:
        """A request with no seed gets one here, so that sending it again gives the same answer."""
        self._require_awake()
        return {"seed": self._seeds.getrandbits(63)} | sampling_fields(params)

    def _require_awake(self) -> None:
        """A request that needs an engine would otherwise wait for a `wake_up` that may never come."""
        if self.is_asleep:
            raise RuntimeError("The model is asleep. Call wake_up() first.")

    def session(self) -> aiohttp.ClientSession:
        """It belongs to the running loop, so each call has its own."""
        self.server.check_running()
        return aiohttp.ClientSession(
            "http://localhost",
            connector=aiohttp.UnixConnector(self.server.socket_path, limit=0),
            headers={"Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(total=None),
        )

    async def call(self, path: str, body: Json | None = None, method: str = "POST") -> Any:
        async with self.session() as http:
            return await self.send(http, path, body, method)

    async def send(self, http: aiohttp.ClientSession, path: str, body: Json | None, method: str = "POST") -> Any:
        for _ in range(MAX_LOST_CONNECTIONS):
            with suppress(aiohttp.ClientError):
                async with self._request(http, method, path, body) as response:
                    content = await response.read()
                    return msgspec.json.decode(content) if response.content_type == "application/json" else content
        raise RuntimeError(f"Baton's API process died {MAX_LOST_CONNECTIONS} times during one request.")

    async def stream(self, path: str, body: Json, on_message: Callable[[Json], None]) -> None:
        try:
            async with self.session() as http, self._request(http, "POST", path, body) as response:
                unfinished = b""
                async for chunk in response.content.iter_any():
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    for message in map(msgspec.json.decode, filter(None, lines)):
                        if "error" in message:
                            raise _exception(message["status"], message["error"]["message"])
                        on_message(message)
        except aiohttp.ClientError as error:
            raise RuntimeError(f"Baton's API process ended during the stream ({error}).") from None

    @asynccontextmanager
    async def _request(
        self, http: aiohttp.ClientSession, method: str, path: str, body: Json | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Waits while the server is full, or while its API process is being restarted."""
        data = None if body is None else msgspec.json.encode(body, enc_hook=_plain)
        while True:
            self.server.check_running()
            with suppress(aiohttp.ClientConnectorError):
                response = await http.request(method, path, data=data)
                if response.status != OVERLOADED:
                    break
                response.close()
            await asyncio.sleep(RETRY_SECONDS)
        async with response:
            if response.status != 200:
                raise _exception(response.status, (await response.json())["error"]["message"])
            yield response

    async def adapter_fields(self, adapter: LoRARequest | None) -> Json:
        if adapter is None:
            return {}
        if not self._takes_adapters:
            raise ValueError("A lora_request needs a model that was made with enable_lora=True.")
        if adapter not in self._adapter_names:
            self._require_awake()
            name = f"{adapter.lora_name[:200]}#{next(self._adapter_numbers)}"
            path = str(adapter.lora_path)  # The caller may have changed its directory since the server started.
            path = os.path.realpath(path) if os.path.lexists(path) else path
            await self.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path, "load_inplace": True})
            self._adapter_names[adapter] = name
        return {"model": self._adapter_names[adapter]}

    async def set_asleep(self, is_asleep: bool, level: int = 1) -> None:
        await self.call(f"/sleep?level={level}" if is_asleep else "/wake_up")
        self.is_asleep = is_asleep

    async def update_weights(self, folder: str | os.PathLike[str]) -> None:
        await self.call("/update_weights", {"weight_dir": str(Path(folder).expanduser().absolute())})
        self.is_asleep = False

    async def send_all(
        self,
        path: str,
        sizes: list[int],
        make_body: Callable[[int], Json],
        make_result: Callable[[int, Json, Json], Result],
        *,
        choices: int = 1,
        use_tqdm: bool | Callable[..., Any],
    ) -> list[Result]:
        """One request for each of `sizes`, which count its prompts. A body exists only while its request is in flight.

        The first error cancels all the others.
        """
        results: dict[int, Result] = {}
        unsent = iter(range(len(sizes)))
        make_bar = use_tqdm if callable(use_tqdm) else tqdm

        async def work(http: aiohttp.ClientSession, bar: Any) -> None:
            for index in unsent:
                try:
                    body = make_body(index)
                    results[index] = make_result(index, body, await self.send(http, path, body))
                except Exception as error:
                    if len(sizes) > 1:
                        error.add_note(f"In the request that starts at prompt {sum(sizes[:index])} of the call.")
                    raise
                bar.update(sizes[index])

        with make_bar(total=sum(sizes), desc="Processed prompts", dynamic_ncols=True, disable=not use_tqdm) as bar:
            async with self.session() as http:
                in_flight = min(len(sizes), self._max_in_flight(choices * max(sizes, default=1)))
                workers = [asyncio.create_task(work(http, bar)) for _ in range(in_flight)]
                try:
                    await asyncio.gather(*workers)
                finally:
                    for worker in workers:
                        worker.cancel()
                    await asyncio.gather(*workers, return_exceptions=True)
        return [results[index] for index in range(len(sizes))]

    def _max_in_flight(self, sequences_each: int) -> int:
        """As many as the server admits. Each takes a socket, and half the limit on open files is the caller's."""
        limits = read(ApiSettings, self.server.environment)
        admitted = min(limits.max_concurrent_requests, limits.max_concurrent_sequences // max(1, sequences_each))
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return max(1, min(admitted, open_files // 2) if open_files > 0 else admitted)

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        folder = open_model(read(ModelSettings, self.server.environment))
        options = {"gguf_file": folder.tokenizer_gguf.files[0]} if folder.tokenizer_gguf else {}
        return AutoTokenizer.from_pretrained(folder.tokenizer_path, **options)


def _exception(status: int, message: str) -> Exception:
    return ValueError(message) if status < 500 else RuntimeError(message)


def _plain(value: Any) -> Any:
    """Token ids and numbers often come as NumPy's or torch's."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"A {type(value).__name__} cannot be sent to the server.")
