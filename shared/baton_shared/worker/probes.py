"""Serves /live, /health and /metrics for a worker that runs by itself."""

import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import TypeAlias

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from baton_shared.errors import StartupError
from baton_shared.hosts import socket_family
from baton_shared.messages.session import VERSION

ReadGauges: TypeAlias = Callable[[], tuple[str, dict[str, float]]]  # returns the worker's state and its gauges


class _Gauges(Collector):
    def __init__(self, service: str, read_gauges: ReadGauges) -> None:
        self._service = service
        self._read_gauges = read_gauges

    def collect(self) -> Iterator[GaugeMetricFamily]:
        state, gauges = self._read_gauges()
        for name, value in (gauges | {"ready": state == "ready"}).items():
            family = GaugeMetricFamily(f"baton_worker_{name}", name.replace("_", " "), labels=["service"])
            family.add_metric([self._service], value)
            yield family
        build = GaugeMetricFamily("baton_worker_build_info", "The worker's version.", labels=["service", "version"])
        build.add_metric([self._service, VERSION], 1)
        yield build


def serve_probes(host: str, port: int, service: str, read_gauges: ReadGauges) -> ThreadingTCPServer:
    registry = CollectorRegistry()
    registry.register(_Gauges(service, read_gauges))
    ProcessCollector(registry=registry)

    class Probe(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            state, path = read_gauges()[0], self.path.partition("?")[0]
            status, kind, body = 404, "text/plain", b"Try /live, /health or /metrics.\n"
            if path == "/metrics":
                status, kind, body = 200, CONTENT_TYPE_LATEST, generate_latest(registry)
            elif path in ("/live", "/health"):
                status, body = 200 if path == "/live" or state == "ready" else 503, f"{state}\n".encode()
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """Probes come every few seconds, and are not worth a line each."""

    class Server(ThreadingTCPServer):
        """http.server's own looks its address up in DNS, which would hold up the start where DNS is silent."""

        address_family = socket_family(host)
        allow_reuse_address = daemon_threads = True

    try:
        server = Server(("" if host == "*" else host, port), Probe)
    except OSError as error:
        raise StartupError(f"Cannot serve probes on port {port}: {error.strerror}. Set --probe-port.") from None
    threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
    return server
