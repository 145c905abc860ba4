"""A real Valkey or Redis server, which keeps its data when it is killed."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import redis

from tests.support.stack import wait_for

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")


class Valkey:
    def __init__(self, *flags):
        if PROGRAM is None:
            pytest.skip("needs valkey-server or redis-server")
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")
        self._socket = str(Path(self._folder.name, "socket"))
        self._flags = ["--port", "0", "--unixsocket", self._socket, "--appendonly", "yes", "--save", "", *flags]
        self.url = f"unix://{self._socket}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def start(self):
        def answers():
            try:
                return self.command("DBSIZE") is not None
            except redis.RedisError:
                assert self.process.poll() is None
                return False

        self.process = subprocess.Popen([PROGRAM, *self._flags], cwd=self._folder.name, stdout=subprocess.DEVNULL)
        wait_for(answers, "Valkey")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def command(self, *words):
        with redis.Redis.from_url(self.url) as client:
            return client.execute_command(*words)
