"""Runs an API replica on a listening socket: its background tasks, and the two ways to stop."""

import asyncio
import logging
import socket
from contextlib import suppress

from aiohttp import web

from baton_api.announcements import log_stats, print_ready_line
from baton_api.core import Core
from baton_api.http.access import Access, hide_malformed_requests
from baton_api.http.app import Trace, build_app
from baton_api.replicas.discovery import Resolver, resolve
from baton_shared import lifeline
from baton_shared.errors import RequestError
from baton_shared.hosts import host_url
from baton_shared.settings.access import AccessSettings

log = logging.getLogger(__name__)

BACKLOG = 2048
LAST_WRITES_SECONDS = 1.0


class Server:
    def __init__(
        self,
        core: Core,
        listener: socket.socket,
        shutdown_grace: float,
        access: Access | None = None,
        trace: Trace | None = None,
    ) -> None:
        self.core = core
        self._access = access or Access(AccessSettings())
        self._trace = trace
        host, port = listener.getsockname()[:2]
        self._access.warn_if_open(host)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        scheme = "https" if self._access.tls else "http"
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
        core = self.core
        app = build_app(core, self._access, self._trace)
        logging.getLogger("aiohttp.server").addFilter(hide_malformed_requests)
        # Without `handler_cancellation`, a request would run on after its client has left.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=LAST_WRITES_SECONDS)
        await runner.setup()
        site = web.SockSite(runner, self._listener, backlog=BACKLOG, ssl_context=self._access.tls)
        await site.start()
        lifeline.tell_ready()
        jobs = [self._serve(site), self._hurrying.wait(), *(pool.watch(resolver) for pool in core.fleet)]
        if not core.settings.disable_log_stats:
            jobs.append(log_stats(core))
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            for ended in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                ended.result()
        finally:
            for task in tasks:
                task.cancel()
            for pool in core.fleet:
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
        self.core.draining = True
        await site.stop()
        if count := self.core.admission.requests.used:
            log.info("Finishing %d requests, for up to %g s (--shutdown-grace)", count, self._grace)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.core.admission.idle.wait(), self._grace)

    async def _start(self) -> None:
        await self.core.fleet.until_ready()
        await self.core.adapters.check_given()
        await print_ready_line(self.core, self.url, self._access.needs_key)
