"""A worker's probe port."""

import socket
from contextlib import closing
from http.client import HTTPConnection

import pytest

from baton_shared.worker.probes import serve_probes


def test_probes_need_no_dns_and_ignore_a_query(monkeypatch):
    monkeypatch.setattr(socket, "gethostbyaddr", lambda _: pytest.fail("the address was looked up"))

    def status(path):
        with closing(HTTPConnection(*server.server_address)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status

    with serve_probes("127.0.0.1", 0, "detok", lambda: ("loading", {})) as server:
        try:
            assert [status(path) for path in ("/live", "/health?a=1", "/metrics?a=1", "/")] == [200, 503, 200, 404]
        finally:
            server.shutdown()
