"""Stand-in workers on the real `Worker` and real sockets, around a real API server in the test's own event loop.

A token is a byte, and token 0 ends an answer. The engine's tokens depend only on the seed, choice and position.
"""

import asyncio
import json
import queue
import threading
import time
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import openai

from baton_api.access import Access
from baton_api.catalog import ModelCatalog
from baton_api.generation.deployment import Deployment
from baton_api.lifecycle import Lifecycle
from baton_api.replicas.discovery import resolve
from baton_api.replicas.fleet import Fleet
from baton_api.server import Server
from baton_api.store import open_store
from baton_shared.listening import listen
from baton_shared.messages import detok, engine, preprocess
from baton_shared.messages.pooling import EncodedInput, PoolingInputs
from baton_shared.messages.prompt import Prompt
from baton_shared.messages.session import Cancel, GiveUp, Profile, WeightsVersion
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.access import AccessSettings
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.api import ApiSettings, WorkerAddresses
from baton_shared.settings.links import LinkSettings, WorkerSettings
from baton_shared.settings.store import StoreSettings
from baton_shared.worker import Worker
from tests.support.ports import free_port

CONTEXT = 100_000
PATIENT = LinkSettings(stall_timeout=600)


class Death(Exception):
    pass


class StandIn:
    """Does its work on one thread, and comes back after a death unless it is told not to."""

    def __init__(self, address, model, links=PATIENT):
        self.address, self.model, self.links = address, model, links
        self.heard = []  # (message, frames), over all its lives
        self.deaths = 0
        self.dies_on = lambda message: False
        self.working = threading.Event()  # clear it to hold all work
        self.working.set()
        self.held = {}
        self.profile = Profile({})
        self._thread = None

    def start(self):
        self._inbox, self._restart = queue.SimpleQueue(), True
        self._thread = threading.Thread(target=self._live, daemon=True)
        self._thread.start()
        return self

    def kill(self, restart=True):
        self._restart = restart
        self._inbox.put(Death())

    def stop(self):
        if self._thread and self._thread.is_alive():
            self.kill(restart=False)
            self._thread.join()

    def messages(self, kind):
        return [message for message, _ in self.heard if isinstance(message, kind)]

    @property
    def pending(self):
        return len(self.held)

    def on_session_start(self, session):
        pass

    def on_message(self, session, message, frames):
        self.heard.append((message, frames))
        self._inbox.put((session, message))

    def on_session_end(self, session):
        self._inbox.put((session, None))

    def _live(self):
        while True:
            settings = WorkerSettings(listen=self.address, probe_port=free_port())
            self.worker = Worker(self.service, self.inbound, self.model, settings, self.links)
            try:
                with self.worker.serving(self, owns_process=False):
                    self.worker._watchdog.give_up = lambda: self.heard.append((GiveUp(), []))
                    self.worker.add_description(self.profile)
                    self.worker.ready()
                    while True:
                        self._take_messages()
                        if self.held and self.working.is_set():
                            self.step()
                            self.worker.note_progress()
            except Death:
                self.deaths += 1
                self.held = {}
            if not self._restart:
                return
            self._inbox = queue.SimpleQueue()

    def _take_messages(self):
        while not self._inbox.empty() or not (self.held and self.working.is_set()):
            try:
                item = self._inbox.get(timeout=0.02)
            except queue.Empty:
                continue
            if isinstance(item, Death):
                raise item
            session, message = item
            if message is None:
                self.held = {key: held for key, held in self.held.items() if key[0] != session}
            elif isinstance(message, Cancel):
                for each in message.ids:
                    self.held.pop((session, each), None)
            else:
                self.held[session, message.id] = message

    def attempt(self, session, message):
        with self.worker.isolating(session, message.id) if getattr(message, "isolate", False) else nullcontext():
            if self.dies_on(message):
                raise Death

    def step(self):
        key, message = next(iter(self.held.items()))
        session = key[0]
        self.attempt(session, message)
        self.worker.send(session, *self.answer(message))
        del self.held[key]


class Preprocess(StandIn):
    service, inbound = "preprocess", preprocess.ToPreprocess

    def on_session_start(self, session):
        self.worker.send(session, preprocess.TokenizerInfo({}))

    def answer(self, message):
        given = message.input
        if isinstance(given, PoolingInputs):
            texts = [each.text for each in given.inputs]
            encoded = [EncodedInput(list(text.encode()) if isinstance(text, str) else text) for text in texts]
            return (preprocess.Prepared(message.id, Prompt([]), encoded_inputs=encoded),)
        parts = [part for turn in given.turns for part in turn.parts] if hasattr(given, "turns") else [given]
        text = "".join(getattr(part, "text", "@") for part in parts)
        frames = [part.url.encode() for part in parts if hasattr(part, "url")]
        return preprocess.Prepared(message.id, Prompt(list(text.encode()))), frames


class Detok(StandIn):
    service, inbound = "detok", detok.ToDetok

    def answer(self, message):
        return (detok.Detokenized(message.id, [self._run(job) for job in message.jobs]),)

    def _run(self, job):
        deltas = [detok.TextDelta(chr(token) if token >= 32 else "") for token in job.token_ids]
        for delta, token, top in zip(deltas, job.token_ids, job.top_ids, strict=False):
            delta.token_bytes = [detok.TokenBytes(bytes([each]), each < 32) for each in (token, *top)]
        return detok.Result(deltas or [detok.TextDelta("(held back)")], b"")


class Engine(StandIn):
    service, inbound = "engine", engine.ToEngine
    step_seconds = 0.002
    context, vocab_size, max_logprobs = CONTEXT, 256, 20

    def on_session_start(self, session):
        self.worker.send(session, WeightsVersion([self.model.fingerprint]))
        limits = self.context, self.vocab_size, 1000, 256
        self.worker.send(session, engine.EngineInfo("stand-in", [], *limits, max_logprobs=self.max_logprobs))

    def step(self):
        time.sleep(self.step_seconds)
        outputs = {}
        for (session, _), message in list(self.held.items()):
            self.attempt(session, message)
            if isinstance(message, engine.CheckAdapter):
                self.worker.send(session, engine.AdapterFits(self.held.pop((session, message.id)).id))
                continue
            if isinstance(message, engine.Embed):
                del self.held[session, message.id]
                self.worker.send(session, engine.Embedded(message.id), [b"\0\0\x80?"] * len(message.inputs))
                continue
            outputs.setdefault(session, []).append(self._advance(session, message))
        for session, own in outputs.items():
            load = engine.EngineLoad(running=len(self.held))
            self.worker.send(session, engine.Step(load, own, last_id=max(output.id for output in own)))

    def _advance(self, session, message):
        sampling, position = message.sampling, len(message.output_ids)
        choices = sampling.allowed_token_ids or range(ord("a"), ord("z") + 1)
        token = choices[hash((sampling.seed, message.choice, position)) % len(choices)]
        output = engine.Output(message.id, position, [token], started=engine.Started(0, 0.0))
        if sampling.logprobs is not None:
            top = list(choices[: sampling.logprobs])
            output.logprobs = [engine.Logprobs(-position / 8, 1, top, [-1.0] * len(top))]
        message.output_ids.append(token)
        if token in sampling.stop_token_ids or position + 1 == sampling.max_tokens:
            output.finish_reason = "stop" if token in sampling.stop_token_ids else "length"
            del self.held[session, message.id]
        return output


def stand_in_model(path, **config):
    path = Path(path)
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": 0} | config))
    return ModelFolder("stand-in", path)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


class Api:
    """The server, its stand-ins and clients for it."""

    def __init__(self, folder, preprocessors, engines, links, engine_addresses, adapters, access, store, settings):
        self.model = model = stand_in_model(folder)
        self.preprocessors = [Preprocess(f"ipc://{folder}/p{index}", model) for index in range(preprocessors)]
        self.preprocess = self.preprocessors[0]
        self.detok = Detok(f"ipc://{folder}/d", model)
        self.engines = [Engine(f"ipc://{folder}/e{index}", model) for index in range(engines)]
        self.engine = self.engines[0] if engines else None
        self.workers = [*self.preprocessors, self.detok, *self.engines]
        engine_addresses = engine_addresses or tuple(each.address for each in self.engines)
        preprocess_addresses = tuple(each.address for each in self.preprocessors)
        addresses = WorkerAddresses(preprocess_addresses, engine_addresses, (self.detok.address,))
        self.fleet = Fleet(addresses, model, links, settings.failover_timeout)
        self.server = Server(
            settings,
            Access(access),
            ModelCatalog([Deployment(model, self.fleet, settings, adapters)]),
            open_store(store),
        )
        self.lifecycle = Lifecycle(self.server, listen("127.0.0.1", 0), links.shutdown_grace)
        self.http = aiohttp.ClientSession(self.lifecycle.url, connector=aiohttp.TCPConnector(limit=0))
        self.client = openai.AsyncOpenAI(base_url=f"{self.lifecycle.url}/v1", api_key="none", max_retries=0)

    def post(self, path="/v1/completions", key=None, **fields):
        body = {"prompt": "hi", "seed": 1} | fields if path == "/v1/completions" else fields
        return self.http.post(path, json=body, headers={"x-api-key": key} if key else None)

    async def complete(self, **fields):
        """(status, body)"""
        async with self.post(**fields) as response:
            return response.status, await response.json()

    async def text(self, **fields):
        status, body = await self.complete(**fields)
        assert status == 200, body
        return body["choices"][0]["text"]

    async def replicas(self, service):
        async with self.http.get("/status") as response:
            return [each for each in (await response.json())["replicas"] if each["service"] == service]


async def read_events(response):
    """The rest of a stream's events, less the final [DONE], which must be there."""
    lines = [line[6:].strip() async for line in response.content if line.startswith(b"data: ")]
    assert lines.pop() == b"[DONE]"
    return [json.loads(line) for line in lines]


@asynccontextmanager
async def stand_in_api(
    engines=1,
    links=PATIENT,
    engine_addresses=(),
    resolver=resolve,
    start=True,
    adapters=None,
    access=None,
    preprocessors=1,
    store=None,
    **settings,
):
    with TemporaryDirectory(dir="/tmp") as folder:
        adapters, access, store = adapters or AdapterSettings(), access or AccessSettings(), store or StoreSettings()
        api = Api(
            folder, preprocessors, engines, links, engine_addresses, adapters, access, store, ApiSettings(**settings)
        )
        api.running = asyncio.create_task(api.lifecycle.run(resolver))
        try:
            if start:
                for worker in api.workers:
                    worker.start()
                fleet = api.fleet
                await until(
                    lambda: fleet.preprocess.ready and fleet.detok.ready and len(fleet.engines.ready) == engines
                )
                if engines and not api.model.pooling:  # The ready line's own call must not be taken for a test's.
                    await until(lambda: api.preprocess.heard and not fleet.preprocess.ready[0].work)
            yield api
        finally:
            await api.http.close()
            await api.client.close()
            api.lifecycle.stop()
            await api.running
            await asyncio.gather(*(asyncio.to_thread(worker.stop) for worker in api.workers))
