"""A stand-in for the Hugging Face Hub on loopback, which serves folders and notes what it was asked."""

import json
import re
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.stack import clean_environment

COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folders, self.gated, self.requests, self.downloads = {}, set(), [], []
        self.commit = COMMIT  # of every repository's main branch
        self.errors = []  # (a pattern of paths, status, headers): each is the answer to one request
        # For a client process: it has a cache of its own, no token, and no other place to connect to.
        kept = {k: v for k, v in clean_environment().items() if not re.search("^HF_|^HUGGING|_PROXY$", k.upper())}
        self.environment = kept | {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(home)}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(?:revision|resolve|tree)/([^/]+))?(?:/(.+))?", path)
        name, revision, file = route.groups() if route else (None, None, None)
        if error := next((each for each in hub.errors if re.search(each[0], path)), None):
            hub.errors.remove(error)
            self.answer(error[1], b"{}", error[2])
        elif name not in hub.folders:
            self.refuse(401, "RepoNotFound")
        elif revision not in (None, "main", COMMIT, hub.commit):
            self.refuse(404, "RevisionNotFound")
        elif "/tree/" in path:
            sizes = {each.name: each.stat().st_size for each in hub.folders[name].iterdir()}
            tree = [{"type": "file", "path": file, "size": size, "oid": "0" * 40} for file, size in sizes.items()]
            self.answer(200, json.dumps(tree).encode(), {})
        elif file is None:
            siblings = [{"rfilename": each.name} for each in hub.folders[name].iterdir()]
            self.answer(200, json.dumps({"id": name, "sha": hub.commit, "siblings": siblings}).encode(), {})
        elif name in hub.gated:
            self.refuse(401, "GatedRepo")
        else:
            self.send_file(hub.folders[name] / file, hub.commit if revision == "main" else revision)

    do_HEAD = do_GET

    def send_file(self, path, commit):
        data = path.read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{sha256(data).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.answer(206, data[int(span[1]) : int(span[2]) + 1], headers)
            return
        if self.command == "GET":
            self.server.downloads.append(path.name)
        self.answer(200, data, headers)

    def refuse(self, status, code):
        self.answer(status, b"{}", {"X-Error-Code": code})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
