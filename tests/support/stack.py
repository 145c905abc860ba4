"""Runs a real `baton serve` for tests, and asks it things."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import openai
import psutil

from tests.support.ports import free_port

BATON = [sys.executable, "-m", "baton_cli"]
PATIENCE = 240  # seconds; a first start compiles the kernels, and the machine may be busy
DEFAULT_VARIABLES = {"BATON_DEVICE": "cpu"}  # The tests add to these, and the benchmarks do not.


def clean_environment(**variables):
    """Without the settings of whoever runs the tests, and on the processor even if there is a GPU."""
    kept = {k: v for k, v in os.environ.items() if not re.fullmatch("(BATON|VLLM)_.*|PORT|MODEL_ID", k)}
    return kept | DEFAULT_VARIABLES | variables


def wait_for(condition, what, seconds=PATIENCE):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def have_ended(processes):
    def has_ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


class Stack:
    """`with Stack(model, "--engines", "2") as stack:` waits until it is healthy, and stops it afterwards.

    `model` may be a list, of several or of none.
    """

    command = "serve"

    def __init__(self, model, *flags, env=None, host="127.0.0.1", baton=BATON, port=None):
        models = list(map(str, model if isinstance(model, list) else [model]))
        self.model = models[0] if models else None
        self.port = port or free_port()
        self.url = f"http://{host}:{self.port}"
        self._folder = tempfile.TemporaryDirectory(prefix="stack-")
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*baton, self.command, *models, "--port", str(self.port), *map(str, flags)],
                env=clean_environment(**{"XDG_STATE_HOME": self._folder.name} | (env or {})),
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        try:
            self.wait_until_healthy()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """The services end with their supervisor, and much sooner than if they were asked to."""
        services = self.children() if self.process.poll() is None else []
        self.process.kill()
        self.process.wait()
        try:
            wait_for(lambda: have_ended(services), "the services to end", 30)
        finally:
            for service in services:  # One that a failed test left stopped cannot end by itself.
                with suppress(psutil.NoSuchProcess):
                    service.kill()
            sys.stderr.write(self.log[-20_000:])  # pytest shows it if the test fails
            self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_until_healthy(self):
        def healthy():
            assert self.process.poll() is None, f"baton serve ended:\n{self.log}"
            try:
                return self.request("/health")[0] == 200
            except OSError:
                return False

        wait_for(healthy, "/health")

    def request(self, path, body=None, headers=None):
        """(status, the JSON or else the text). A body makes it a POST, and is sent as JSON unless it is bytes."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"} | (headers or {}))
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.headers.get_content_type() else text

    def client(self, **options):
        return openai.OpenAI(**self._client_options | options)

    def async_client(self, **options):
        return openai.AsyncOpenAI(**self._client_options | options)

    @property
    def _client_options(self):
        return {"base_url": f"{self.url}/v1", "api_key": "unused", "max_retries": 0, "timeout": PATIENCE}

    def replicas(self, service, state="ready"):
        replicas = self.request("/status")[1]["replicas"]
        return [replica for replica in replicas if replica["service"] == service and replica["state"] == state]

    def models(self):
        """Their entries in /status, by name."""
        return {model["name"]: model for model in self.request("/status")[1]["models"]}

    def kill(self, service):
        """Returns once the first of its ready replicas is dead."""
        process = psutil.Process(self.replicas(service)[0]["pid"])
        process.kill()
        wait_for(lambda: have_ended([process]), f"the {service} service to die")

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


class LoneApi(Stack):
    command = "api"
