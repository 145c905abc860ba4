"""Runs an API replica on a listening socket: its background tasks, and the two ways to stop."""

import asyncio
import logging
import socket
from contextlib import suppress

from aiohttp import web

from baton_api.access import hide_malformed_requests
from baton_api.announcements import log_stats, print_ready_line
from baton_api.dialects import DIALECTS
from baton_api.http.app import Trace, build_app
from baton_api.replicas.discovery import Resolver, resolve
from baton_api.server import Server
from baton_shared import lifeline
from baton_shared.errors import RequestError
from baton_shared.hosts import host_url

log = logging.getLogger(__name__)

BACKLOG = 2048
LAST_WRITES_SECONDS = 1.0


class Lifecycle:
    def __init__(
        self, server: Server, listener: socket.socket, shutdown_grace: float, trace: Trace | None = None
    ) -> None:
        self._server = server
        self._trace = trace
        host, port = listener.getsockname()[:2]
        server.access.warn_if_open(host)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        scheme = "https" if server.access.tls else "http"
        self.url = host_url(scheme, host, port)
        self._listener = listener
        self._grace = shutdown_grace
        self._leaving = asyncio.Event()
        self._hurrying = asyncio.Event()

    def drain(self) -> None:
        """Take no more connections, and end once the requests in flight have, or after the grace period."""
        self._leaving.set()

    def stop(self) -> None:
        """End now. The requests in flight are told why."""
        self._leaving.set()
        self._hurrying.set()

    async def run(self, resolver: Resolver = resolve) -> None:
        server = self._server
        pools = [pool for deployment in server.deployments for pool in deployment.fleet]
        app = build_app(server, DIALECTS, self._trace)
        logging.getLogger("aiohttp.server").addFilter(hide_malformed_requests)
        # Without `handler_cancellation`, a request would run on after its client has left.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=LAST_WRITES_SECONDS)
        await runner.setup()
        site = web.SockSite(runner, self._listener, backlog=BACKLOG, ssl_context=server.access.tls)
        await site.start()
        lifeline.tell_ready()
        jobs = [self._serve(site), self._hurrying.wait(), *(pool.watch(resolver) for pool in pools)]
        if not server.settings.disable_log_stats:
            jobs += map(log_stats, server.deployments)
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            for ended in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                ended.result()
        finally:
            for task in tasks:
                task.cancel()
            for pool in pools:
                pool.close(RequestError("The server is shutting down.", status=503, code="shutting_down"))
            await runner.cleanup()

    async def _serve(self, site: web.SockSite) -> None:
        starting, leaving = asyncio.create_task(self._start()), asyncio.create_task(self._leaving.wait())
        try:
            for ended in (await asyncio.wait([starting, leaving], return_when=asyncio.FIRST_COMPLETED))[0]:
                ended.result()
            await leaving
        finally:
            starting.cancel()
            leaving.cancel()
        # A proxy tries another replica when its connection is refused, whereas it would pass a 503 on to the client.
        self._server.draining = True
        await site.stop()
        if count := self._server.admission.requests.used:
            log.info("Finishing %d requests, for up to %g s (--shutdown-grace)", count, self._grace)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._server.admission.idle.wait(), self._grace)

    async def _start(self) -> None:
        for deployment in self._server.deployments:
            await deployment.fleet.until_ready()
            await deployment.adapters.check_given()
        await print_ready_line(self._server, self.url)
