"""`baton api`: reads the settings, takes the port and runs the server until a signal ends it."""

import asyncio
import gc
import os
import resource
import signal
import socket
from contextlib import suppress

import uvloop

from baton_api.access import Access
from baton_api.catalog import ModelCatalog, OnDemandCatalog, StackCatalog
from baton_api.http.app import Trace
from baton_api.lifecycle import Lifecycle
from baton_api.replicas.supervisor import SupervisorLink
from baton_api.server import Server
from baton_api.store import open_store
from baton_shared import lifeline, listening
from baton_shared.errors import StartupError
from baton_shared.messages.supervisor import SOCKET_VARIABLE
from baton_shared.settings.access import AccessSettings, TracingSettings
from baton_shared.settings.api import ApiSettings
from baton_shared.settings.catalog import model_environments
from baton_shared.settings.declare import read
from baton_shared.settings.links import LinkSettings
from baton_shared.settings.store import StoreSettings

OPEN_FILES = (65_536, 10_240)  # macOS may refuse the first, whatever hard limit it reports


def run() -> None:
    settings, links = read(ApiSettings), read(LinkSettings)
    access, trace = Access(read(AccessSettings)), _tracer(read(TracingSettings))
    _allow_many_connections()
    # The port comes first, since finding the model may take a while.
    descriptor, standby = os.environ.get(listening.DESCRIPTOR), os.environ.get(listening.STANDBY)
    with socket.socket(fileno=int(descriptor)) if descriptor else listening.open_listener(settings) as listener:
        server = Server(settings, access, _open_catalog(links), open_store(read(StoreSettings)))
        if standby == "check":
            lifeline.tell_ready()
            signal.pause()
        uvloop.run(_serve(Lifecycle(server, listener, links.shutdown_grace, trace, is_standby=bool(standby))))


def _open_catalog(links: LinkSettings) -> ModelCatalog:
    if path := os.environ.get(SOCKET_VARIABLE):
        supervisor = SupervisorLink(path)
        return OnDemandCatalog(supervisor, asyncio.run(supervisor.list_models()), links)
    return StackCatalog(model_environments(os.environ), links)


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
    loop.add_signal_handler(listening.ACCEPT_SIGNAL, lifecycle.accept)
    loop.add_signal_handler(listening.RETIRE_SIGNAL, lifecycle.retire)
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
