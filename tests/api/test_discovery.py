"""Workers that join and leave a running API."""

import asyncio
import logging
import socket

import numpy as np
import pytest
from safetensors.numpy import save_file

from baton_api.replicas import discovery, replica
from baton_shared.messages.engine import Generate
from baton_shared.messages.session import Profile
from tests.api.stand_ins import Detok, Engine, read_events, stand_in_api, stand_in_model, until
from tests.support.ports import free_port


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(discovery, "RESOLVE_SECONDS", 0.02)
    monkeypatch.setattr(replica, "REFUSED_RETRY_SECONDS", 0.02)


class Dns:
    def __init__(self):
        self.hosts, self.lookups = [], 0

    async def __call__(self, name):
        self.lookups += 1
        if self.hosts is None:
            raise socket.gaierror("no answer")
        return self.hosts

    async def change(self, hosts):
        self.hosts, before = hosts, self.lookups
        await until(lambda: self.lookups > before + 1)


async def test_replicas_come_and_go_with_dns_and_no_stream_is_dropped():
    dns, port = Dns(), free_port()
    async with stand_in_api(engines=0, engine_addresses=(f"tcp://engines:{port}",), resolver=dns) as api:
        engine = Engine(f"tcp://127.0.0.1:{port}", api.model).start()
        api.workers.append(engine)
        await dns.change(["127.0.0.1"])
        async with api.post(stream=True, max_tokens=200) as response:
            engine.working.clear()
            await dns.change(None)
            await dns.change([])
            engine.working.set()
            assert len(await read_events(response)) == 200
        assert len(engine.messages(Generate)) == 1

        await asyncio.to_thread(engine.stop)
        await until(lambda: not api.fleet.engines.replicas)
        assert await api.replicas("engine") == []


@pytest.mark.parametrize("stranger", ["model", "service", "protocol"])
async def test_a_stranger_is_refused_with_one_log_line(stranger, tmp_path, caplog, monkeypatch):
    async with stand_in_api(start=False) as api:
        model = stand_in_model(tmp_path, hidden_size=1) if stranger == "model" else api.model
        worker = (Detok if stranger == "service" else Engine)(api.engine.address, model)
        if stranger == "protocol":
            monkeypatch.setattr(replica, "PROTOCOL_VERSION", 0)
        sessions = []
        worker.on_session_start = sessions.append
        api.workers.append(worker.start())
        await until(lambda: len(sessions) >= 3)
        [line] = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
        assert {"model": "config or vocabulary", "service": "detok worker", "protocol": "speaks protocol"}[
            stranger
        ] in line
        [entry] = await api.replicas("engine")
        assert entry["state"] == "down" and entry["problem"] in line


async def test_only_an_engine_needs_the_same_weights_as_the_api(tmp_path, caplog):
    async with stand_in_api(start=False) as api:
        tuned = stand_in_model(tmp_path)
        save_file({"weight": np.ones(4)}, tmp_path / "model.safetensors")
        for worker in api.workers:
            worker.model = tuned
            worker.start()
        await until(lambda: api.fleet.missing == ["engine"] and "Refusing engine" in caplog.text)
        [entry] = await api.replicas("engine")
        assert f"its weights ({tuned.fingerprint})" in entry["problem"] and not api.engine.heard


async def test_a_preprocess_worker_with_another_template_is_warned_of(caplog):
    async with stand_in_api(preprocessors=2, start=False) as api:
        for worker, digest in zip(api.preprocessors, "ab", strict=True):
            worker.profile = Profile({"--chat-template": digest})
            worker.start()
        await until(lambda: len(api.fleet.preprocess.ready) == 2)
        assert caplog.text.count("differs from preprocess") == 1 and "in --chat-template" in caplog.text
        assert {each["settings"]["--chat-template"] for each in await api.replicas("preprocess")} == {"a", "b"}


async def test_an_engine_that_joins_takes_work_at_once():
    async with stand_in_api(engines=2) as api:
        old, new = api.engines
        await asyncio.to_thread(new.stop)
        async with api.post(stream=True, max_tokens=50_000):
            new.start()
            await until(lambda: len(api.fleet.engines.ready) == 2)
            await api.text()
        assert len(old.messages(Generate)) == len(new.messages(Generate)) == 1
