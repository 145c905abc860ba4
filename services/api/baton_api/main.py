"""`baton api`: reads the settings, takes the port and runs the server until a signal ends it."""

import asyncio
import errno
import gc
import os
import resource
import signal
import socket
from contextlib import suppress
from pathlib import Path

import uvloop

from baton_api.access import Access
from baton_api.catalog import ModelCatalog, OnDemandCatalog, StackCatalog
from baton_api.http.app import Trace
from baton_api.lifecycle import BACKLOG, Lifecycle
from baton_api.replicas.supervisor import SupervisorLink
from baton_api.server import Server
from baton_shared.errors import StartupError
from baton_shared.hosts import socket_family
from baton_shared.messages.supervisor import SOCKET_VARIABLE
from baton_shared.settings.access import AccessSettings, TracingSettings
from baton_shared.settings.api import ApiSettings
from baton_shared.settings.catalog import model_environments
from baton_shared.settings.declare import read
from baton_shared.settings.links import LinkSettings

OPEN_FILES = (65_536, 10_240)  # macOS may refuse the first, whatever hard limit it reports


def run() -> None:
    settings, links = read(ApiSettings), read(LinkSettings)
    access, trace = Access(read(AccessSettings)), _tracer(read(TracingSettings))
    _allow_many_connections()
    # The port comes first, since finding the model may take a while.
    with listen_on_path(settings.uds) if settings.uds else listen(settings.host, settings.port) as listener:
        server = Server(settings, access, _open_catalog(links))
        uvloop.run(_serve(Lifecycle(server, listener, links.shutdown_grace, trace)))


def _open_catalog(links: LinkSettings) -> ModelCatalog:
    if path := os.environ.get(SOCKET_VARIABLE):
        supervisor = SupervisorLink(path)
        return OnDemandCatalog(supervisor, asyncio.run(supervisor.list_models()), links)
    return StackCatalog(model_environments(os.environ), links)


def listen(host: str, port: int) -> socket.socket:
    family = socket_family(host)
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(
                f"Port {port} on {host} is in use: stop what holds it, or pass another --port."
            ) from None
        raise StartupError(f"Cannot listen on {host} port {port} ({error}): check --host and --port.") from None


def listen_on_path(path: str) -> socket.socket:
    """A socket file that nobody listens on was left by a server that was killed, and is replaced."""
    try:
        if Path(path).is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if probe.connect_ex(path) == errno.ECONNREFUSED:
                    Path(path).unlink()
        return socket.create_server(path, family=socket.AF_UNIX, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"--uds {path} is in use, by a running server or as a file. Choose another.") from None
        raise StartupError(
            f"Cannot listen on --uds {path} ({error}). Choose a short path that can be written."
        ) from None


def _tracer(settings: TracingSettings) -> Trace | None:
    if not settings.otlp_traces_endpoint:
        return None
    try:
        from baton_api.tracing import Tracer
    except ImportError:
        raise StartupError("--otlp-traces-endpoint needs the tracing extra: pip install -e '.[tracing]'.") from None
    return Tracer(settings.otlp_traces_endpoint, settings.otlp_service_name)


async def _serve(lifecycle: Lifecycle) -> None:
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, lifecycle.drain)
    loop.add_signal_handler(signal.SIGINT, lifecycle.stop)
    gc.freeze()  # A full collection would otherwise walk every imported module while streams wait.
    await lifecycle.run()


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files, or 256 on macOS, is below what admission allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for count in OPEN_FILES:
        wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
        with suppress(OSError, ValueError):
            if 0 <= soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
