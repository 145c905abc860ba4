"""The supervisor, driven from Python as `baton batch` drives it."""

import asyncio
import os
import signal
import subprocess

import psutil
import pytest

from baton_cli.client import get_json, open_session
from baton_cli.server_settings import ServerSettings
from baton_cli.supervisor import Supervisor
from baton_shared.errors import StartupError
from baton_shared.settings.api import ApiSettings
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.model import ModelSettings
from tests.support.hub import Hub
from tests.support.ports import free_port
from tests.support.stack import BATON, PATIENCE, have_ended, wait_for


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with Hub(tmp_path / "home") as hub:
        hub.folders["owner/tiny"] = hub.folders["owner/words"] = tiny_model
        for name in os.environ.keys() - hub.environment.keys():
            monkeypatch.delenv(name)
        for name, value in hub.environment.items():
            monkeypatch.setenv(name, value)
        yield hub


async def test_a_hub_model_and_its_tokenizer_stay_as_they_were_at_the_start_and_stopping_leaves_nothing(hub):
    port = free_port()
    model = ModelSettings("owner/tiny", tokenizer="owner/words")
    settings = ServerSettings(model, ApiSettings(port=port), DeviceSettings("cpu"), EngineSettings("reference"))
    async with Supervisor(quiet=True) as supervisor, open_session(()) as http:
        await supervisor.start(settings)

        async def answer():
            body = {"model": "owner/tiny", "prompt": "a", "max_tokens": 4, "seed": 1}
            async with http.post(f"http://127.0.0.1:{port}/v1/completions", json=body) as response:
                return (await response.json())["choices"]

        async def pids():
            replicas = (await get_json(http, f"http://127.0.0.1:{port}/status"))["replicas"]
            return {replica["service"]: replica["pid"] for replica in replicas}

        first = await answer()
        hub.commit = "beef" + "0" * 36
        hub.requests.clear()
        os.kill((await pids())["detok"], signal.SIGKILL)
        assert await answer() == first and not hub.requests
        running, waiting = await pids(), asyncio.create_task(supervisor.wait())
        await supervisor.stop()
        await waiting
        assert not any(map(psutil.pid_exists, running.values()))


async def test_a_model_that_cannot_be_fetched_raises_the_reason(hub):
    async with Supervisor() as supervisor:
        with pytest.raises(StartupError, match="Check the spelling"):
            await supervisor.start(ServerSettings(ModelSettings("owner/tinny")))


def test_ctrl_c_ends_a_download(hub):
    hub.errors = [("/revision/", 429, {"Retry-After": 3600})]
    with subprocess.Popen([*BATON, "serve", "owner/tiny"]) as serve:
        try:
            wait_for(lambda: hub.requests, "the download to start")
            children = psutil.Process(serve.pid).children()
            serve.send_signal(signal.SIGINT)
            assert serve.wait(PATIENCE) == 0 and children and have_ended(children)
        finally:
            serve.kill()
