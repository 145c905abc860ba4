"""A web server and a forward proxy on loopback, for media to be fetched from and through."""

import gzip
import os
import select
import socket
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

NO_PROXIES = {name: "" for base in ("http", "https", "no") for name in (f"{base}_proxy", f"{base}_proxy".upper())}

# Run first by each process of a server under test, so that no test's made-up name reaches real DNS.
LOOPBACK_DNS = """
import socket

real = socket.getaddrinfo

def getaddrinfo(host, *arguments, **options):
    if isinstance(host, str) and host.endswith(".test"):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return real(host, *arguments, **options)

socket.getaddrinfo = getaddrinfo
"""


def without_test_names(folder):
    """The variables under which a Python process finds no name that ends in .test."""
    Path(folder, "sitecustomize.py").write_text(LOOPBACK_DNS)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler, tls=None):
        super().__init__(("127.0.0.1", 0), handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.port = self.server_address[1]
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.port}"
        self.requests = []  # (method, target, headers)

    def server_bind(self):
        self.socket.bind(self.server_address)  # without the base class's reverse lookup
        self.server_address = self.socket.getsockname()

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def wait_for_hang_up(self):
        self.connection.recv(1)


class Origin(_Server):
    """Serves `files` at /NAME. A query makes it misbehave: `fault=KIND`, for the first `times` requests or for all."""

    def __init__(self, tls=None):
        super().__init__(_OriginHandler, tls)
        self.files, self.asked = {}, Counter()

    def serve(self, name, content):
        self.files[name] = content
        return f"{self.url}/{name}"


class _OriginHandler(_Handler):
    def do_GET(self):
        origin, url = self.server, urlsplit(self.path)
        target = url.path + "?" * bool(url.query) + url.query
        origin.requests.append(("GET", target, self.headers))
        origin.asked[target] += 1
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        content = origin.files.get(url.path[1:])
        fault = query.get("fault", "") if origin.asked[target] <= float(query.get("times", "inf")) else ""
        if not self.headers.get("User-Agent", "").startswith("Baton/"):
            self.answer(403)
        elif "to" in query or fault == "loop":
            self.answer(302, headers={"Location": query.get("to", target)})
        elif fault.isdigit() or content is None:
            self.answer(int(fault) if fault.isdigit() else 404)
        elif fault in ("half", "stall"):
            self.answer(200, content[: len(content) // 2], {"Content-Length": len(content)})
            if fault == "stall":
                self.wait_for_hang_up()
        elif fault == "hang":
            self.wait_for_hang_up()
        elif fault == "endless":
            self.answer(200, content, {"Content-Length": None})
            while True:
                self.wfile.write(bytes(1 << 16))
        elif fault == "gzip":
            self.answer(200, gzip.compress(content, 1), {"Content-Encoding": "gzip"})
        elif fault != "drop":
            self.answer(200, content)


class Proxy(_Server):
    """Whatever host it is asked for, it connects to one `Origin` and to nothing else."""

    def __init__(self, origin):
        super().__init__(_ProxyHandler)
        self.origin = origin


class _ProxyHandler(_Handler):
    def do_GET(self):
        headers = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        self.relay(f"{self.requestline}\r\n{headers}\r\n".encode())

    def do_CONNECT(self):
        self.answer(200, headers={"Content-Length": None})
        self.relay(b"")

    def relay(self, first):
        self.server.requests.append((self.command, self.path, self.headers))
        with socket.create_connection(("127.0.0.1", self.server.origin.port)) as upstream, suppress(OSError):
            upstream.sendall(first)
            other = {upstream: self.connection, self.connection: upstream}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)
