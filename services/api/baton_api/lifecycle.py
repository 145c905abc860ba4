"""Runs an API replica on a listening socket: its start, what it tells the operator, and three ways to stop."""

import asyncio
import json
import logging
import shlex
import socket
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NoReturn

from aiohttp import web

from baton_api.access import hide_malformed_requests
from baton_api.dialects import DIALECTS
from baton_api.dialects.responses.background import Takeover
from baton_api.generation.deployment import Deployment, ServedModel
from baton_api.http.app import App, Trace
from baton_api.http.connections import Connections
from baton_api.replicas.discovery import Resolver, resolve
from baton_api.server import Server
from baton_shared import lifeline
from baton_shared.errors import RequestError
from baton_shared.hosts import host_url
from baton_shared.messages.preprocess import Chat, TextPart, Turn

log = logging.getLogger(__name__)

RETIRE_POLL_SECONDS = 0.1
FLUSH_SECONDS = 1.0  # for the last errors to reach their clients
STATS_SECONDS = 10.0
STATS_LINE = (
    "%(prompt_tokens_per_second).1f prompt tokens/s, %(generated_tokens_per_second).1f generated tokens/s;"
    " %(running)d running, %(waiting)d waiting; KV cache %(kv_cache_percent).1f%% full,"
    " prefix hit rate %(prefix_hit_percent).1f%%"
)


class Lifecycle:
    def __init__(
        self,
        server: Server,
        listener: socket.socket,
        shutdown_grace: float,
        trace: Trace | None = None,
        is_standby: bool = False,
    ) -> None:
        self._server = server
        self._app = App(server, DIALECTS, trace)
        self._listener = listener
        self._grace = shutdown_grace
        self._is_standby = is_standby
        self._accept_requested = asyncio.Event()
        self._retire_requested = asyncio.Event()
        self._drain_requested = asyncio.Event()
        self._stop_requested = asyncio.Event()
        scheme = "https" if server.access.tls else "http"
        if listener.family == socket.AF_UNIX:
            self.url = f"{scheme}://localhost"
        else:
            host, port = listener.getsockname()[:2]
            server.access.note_listening(host, port)
            self.url = host_url(scheme, {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)

    def accept(self) -> None:
        """End the standby."""
        self._accept_requested.set()

    def retire(self) -> None:
        """Leave new connections to another API, and end once the present ones have, however long that takes."""
        self._retire_requested.set()

    def drain(self) -> None:
        """Take no more connections, and end once the requests in flight have, or after the grace period."""
        self._drain_requested.set()

    def stop(self) -> None:
        """End now. The requests in flight are told why."""
        self._drain_requested.set()
        self._stop_requested.set()

    async def run(self, resolver: Resolver = resolve) -> None:
        server = self._server
        logging.getLogger("aiohttp.server").addFilter(hide_malformed_requests)
        connections = Connections(self._listener, server.access.tls, self._app.handle)
        runner = web.ServerRunner(connections.http_server, shutdown_timeout=FLUSH_SECONDS)
        await runner.setup()
        jobs: list[Coroutine[Any, Any, object]] = [self._start(connections), connections.close_overdue()]
        jobs += [self._until_retired(connections), self._until_drained(connections), self._stop_requested.wait()]
        jobs += [server.access.watch_keys_file(), self._watch_deployments(resolver)]
        if server.store:
            jobs += [server.store.run(), Takeover(server, server.store).run()]
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await _wait_for_first(tasks)
        finally:
            for task in tasks:
                task.cancel()
            connections.stop()
            error = RequestError("The server is shutting down.", status=503, code="shutting_down")
            for pool in (pool for deployment in server.deployments for pool in deployment.fleet):
                pool.close(error)
            if server.catalog.loader:
                server.catalog.loader.close(error)
            await runner.cleanup()

    async def _watch_deployments(self, resolver: Resolver) -> NoReturn:
        """Those of the start, and each that is pulled later."""
        server, new = self._server, list(self._server.deployments)
        async with asyncio.TaskGroup() as tasks:
            while True:
                for deployment in new:
                    for pool in deployment.fleet:
                        tasks.create_task(pool.watch(resolver))
                    if not server.settings.disable_log_stats:
                        tasks.create_task(_log_stats(deployment))
                new = [await server.catalog.added.get()]

    async def _start(self, connections: Connections) -> None:
        """It ends only by an error."""
        server = self._server
        if not self._is_standby:
            self._open(connections)
            lifeline.tell_ready()
        for deployment in server.deployments:
            await deployment.training.catch_up()
        await server.catalog.preload()
        server.has_preloaded = True
        if server.catalog.loader is None:
            await asyncio.gather(*map(_check_when_ready, server.deployments))
        if self._is_standby:
            lifeline.tell_ready()
            await self._accept_requested.wait()
            self._open(connections)
        with suppress(RequestError):  # The pools may have been closed meanwhile.
            await self._print_ready_line()
        await asyncio.Event().wait()

    def _open(self, connections: Connections) -> None:
        self._server.is_accepting = not (self._retire_requested.is_set() or self._drain_requested.is_set())
        connections.start()

    async def _until_retired(self, connections: Connections) -> None:
        await self._retire_requested.wait()
        server = self._server
        server.is_accepting = False
        connections.stop()
        for deployment in server.deployments:
            deployment.training.resume()  # A trainer's own call would reach the other API.
        problem = "The model's files have changed, and new processes serve them. Send the request again."
        while connections.close_idle(server.settings.send_timeout) or not server.admission.idle.is_set():
            for pool in (pool for deployment in server.deployments for pool in deployment.fleet):
                if pool.replicas and all(replica.is_refused for replica in pool.replicas.values()):
                    pool.close(RequestError(problem, status=503, code="shutting_down"))
            await asyncio.sleep(RETIRE_POLL_SECONDS)

    async def _until_drained(self, connections: Connections) -> None:
        await self._drain_requested.wait()
        # A proxy tries another replica when its connection is refused, whereas it would pass a 503 on to the client.
        self._server.draining, self._server.is_accepting = True, False
        connections.stop()
        if count := self._server.admission.requests.used:
            log.info("Finishing %d requests, for up to %g s (--shutdown-grace)", count, self._grace)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._server.admission.idle.wait(), self._grace)

    async def _print_ready_line(self) -> None:
        server = self._server
        uds = server.settings.uds
        if server.catalog.loader or len(server.deployments) > 1:
            request = [f"{self.url}/v1/models"]
        else:
            request = await _example_request(server.default_deployment.base_model, self.url)
        command = shlex.join(["curl", *(["--unix-socket", uds] if uds else []), *request])
        if server.access.needs_key:
            command += ' -H "Authorization: Bearer $BATON_API_KEY"'
        print(f"Baton is ready at {f'unix:{uds}' if uds else self.url}. Try:\n  {command}", flush=True)
        if failed := [*server.catalog.problems, *(it.names[0] for it in server.deployments if it.state == "failed")]:
            log.warning("These models could not be loaded, and `baton status` says why: %s", ", ".join(failed))


async def _wait_for_first(tasks: list[asyncio.Task[Any]]) -> None:
    """Raises what the first task to end has raised."""
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()


async def _check_when_ready(deployment: Deployment) -> None:
    await deployment.fleet.until_ready()
    await deployment.adapters.check_given()


async def _example_request(model: ServedModel, url: str) -> list[str]:
    """curl's arguments for a request that this model can answer."""
    body: dict[str, Any] = {"model": model.name, "max_tokens": 64}
    if pooling := model.deployment.folder.pooling:
        path, body = "/v1/embeddings" if pooling.task == "embed" else "/classify", {"input": "Hello!"}
        if pooling.is_reranker:
            path, body = "/v1/rerank", {"query": "Where is Berlin?", "documents": ["A cake.", "In Germany."]}
        return _json_request(url + path, {"model": model.name} | body)
    try:
        await model.tokenize(Chat([Turn("user", [TextPart("Hello!")])]))
    except RequestError as error:  # A base model has no chat template.
        if error.code == "transcription_only":
            return [f"{url}/v1/audio/transcriptions", "-F", "file=@speech.wav"]
        path, body["prompt"] = "/v1/completions", "Once upon a time"
    else:
        path, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": "Hello!"}]
    return _json_request(url + path, body)


def _json_request(url: str, body: dict[str, Any]) -> list[str]:
    return [url, "-H", "Content-Type: application/json", "-d", json.dumps(body)]


async def _log_stats(deployment: Deployment) -> NoReturn:
    """One line for each period in which there was work."""
    engines = deployment.fleet.engines
    while True:
        since, prompt_tokens, generated_tokens = time.monotonic(), engines.prompt_tokens, engines.generated_tokens
        await asyncio.sleep(STATS_SECONDS)
        seconds, loads = time.monotonic() - since, engines.loads.values()
        blocks = sum(info.num_blocks for info in engines.infos.values())
        queries = sum(load.prefix_queries for load in loads)
        fields = {
            "prompt_tokens_per_second": (engines.prompt_tokens - prompt_tokens) / seconds,
            "generated_tokens_per_second": (engines.generated_tokens - generated_tokens) / seconds,
            "running": sum(load.running for load in loads),
            "waiting": engines.num_waiting,
        }
        if any(fields.values()):
            fields["kv_cache_percent"] = 100 * sum(load.used_blocks for load in loads) / max(1, blocks)
            fields["prefix_hit_percent"] = 100 * sum(load.prefix_hits for load in loads) / max(1, queries)
            named = fields | {"model": deployment.names[0]}
            line = f"%(model)s: {STATS_LINE}" if engines.log_name else STATS_LINE
            log.info(line, named, extra={"fields": named})
