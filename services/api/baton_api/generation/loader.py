"""Decides which models are loaded: loads one when a request needs it, and makes room from those that are idle.

Models take turns in the order of their oldest waiting request. A busy model that has to make room still takes new
requests for as long as one of those that it held at that moment runs, since the wait is no shorter without them. Then
it takes no more, and is unloaded once it is idle. So a request waits for at most two rounds of each model before it.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.supervisor import Offer

log = logging.getLogger(__name__)

RETRY_SECONDS = 10.0  # A model that has failed is refused for this long, or each request would unload another for it.

LoadState: TypeAlias = Literal["unloaded", "loading", "loaded", "unloading"]
# Entering it loads the model, and leaving it waits for the workers to exit. It yields a future that ends, with the
# reason, if they cannot be kept running.
Launcher: TypeAlias = Callable[[], AbstractAsyncContextManager["asyncio.Future[str]"]]


@dataclass(eq=False)
class LoadableModel:
    name: str
    offer: Offer
    launch: Launcher
    state: LoadState = "unloaded"
    problem: str | None = None  # why its last load failed
    loads: int = 0
    users: set["Lease"] = field(default_factory=set)
    waiting: dict["Lease", float] = field(default_factory=dict)  # each with its arrival, the oldest first
    last_used: float = 0.0
    keep_alive: float = math.inf  # seconds, as its last request asked
    retry_at: float = 0.0
    last_round: set["Lease"] | None = None  # while it has to make room: the users whose end closes it to new ones
    unload: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def default_keep_alive(self) -> float:
        return math.inf if self.offer.keep_alive is None else self.offer.keep_alive

    @property
    def expires_at(self) -> float:
        """On the monotonic clock, if no other request comes."""
        return (time.monotonic() if self.users else self.last_used) + self.keep_alive

    @property
    def takes_users(self) -> bool:
        return self.state == "loaded" and (self.last_round is None or not self.last_round.isdisjoint(self.users))

    def failure(self) -> RequestError:
        return RequestError(f"{self.name} cannot be loaded. {self.problem}", status=500, code="model_load_failed")


class Lease:
    """One request's hold on a model. The model is loaded by the first `wait`, and stays loaded until `release`."""

    def __init__(self, loader: "ModelLoader", model: LoadableModel) -> None:
        self.keep_alive = model.default_keep_alive
        self.waited = 0.0  # seconds, for the model's turn and its loading
        self._loader = loader
        self._model = model
        self._has_asked = False
        self._answered = asyncio.Event()
        self._error: RequestError | None = None

    async def wait(self) -> None:
        if not self._has_asked:
            self._has_asked = True
            self._loader.enqueue(self._model, self)
        since = time.monotonic()
        try:
            await self._answered.wait()
        finally:
            self.waited = max(self.waited, time.monotonic() - since)
        if self._error:
            raise self._error

    def answer(self, error: RequestError | None = None) -> None:
        self._error = error
        self._answered.set()

    def release(self) -> None:
        self._loader.dequeue(self._model, self)


class ModelLoader:
    """One model is loaded at a time, since an engine sizes its KV pool by the memory that it finds free."""

    def __init__(self, max_loaded: int | None) -> None:
        self.models: dict[str, LoadableModel] = {}
        self._max_loaded = max_loaded or math.inf
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._closed: RequestError | None = None

    def enqueue(self, model: LoadableModel, lease: Lease) -> None:
        if self._closed or time.monotonic() < model.retry_at:
            lease.answer(self._closed or model.failure())
        else:
            model.waiting[lease] = time.monotonic()
            self._advance()

    def dequeue(self, model: LoadableModel, lease: Lease) -> None:
        model.waiting.pop(lease, None)
        if lease in model.users:
            model.users.remove(lease)
            model.last_used, model.keep_alive = time.monotonic(), lease.keep_alive
        self._advance()

    def expire(self, model: LoadableModel) -> None:
        """Unload it as soon as it is idle."""
        model.keep_alive = 0.0
        for lease in model.users:
            lease.keep_alive = 0.0
        self._advance()

    async def preload(self) -> None:
        """Load the models in their order, as far as they fit beside each other."""
        for model in list(self.models.values()):
            if model.offer.keep_alive != 0 and self._fits(model, self._resident()):
                lease = Lease(self, model)
                try:
                    await lease.wait()
                except RequestError:
                    continue  # It has been logged.
                finally:
                    lease.release()

    def close(self, error: RequestError) -> None:
        self._closed = error
        for model in self.models.values():
            _answer_all(model, error)
        for task in self._tasks:
            task.cancel()

    def _advance(self) -> None:
        """Act on any change of the requests, the models' states or the time."""
        if self._closed:
            return
        resident = self._resident()
        wanted = (model for model in self.models.values() if model.waiting and model.state == "unloaded")
        first = min(wanted, key=lambda model: next(iter(model.waiting.values())), default=None)
        in_the_way = self._in_the_way(first, resident) if first else []
        for model in resident:
            if model not in in_the_way:
                model.last_round = None
            elif model.last_round is None:
                model.last_round = set(model.users)
            if model.takes_users:
                _answer_all(model)
            is_due = model in in_the_way or model.expires_at <= time.monotonic()
            if model.state == "loaded" and not model.users and is_due:
                model.state = "unloading"
                model.unload.set()
        if first and all(model.state == "loaded" for model in resident) and not in_the_way:
            first.state, first.last_round = "loading", None
            first.unload.clear()
            self._spawn(self._run(first))
        self._set_timer(resident)

    def _resident(self) -> list[LoadableModel]:
        return [model for model in self.models.values() if model.state != "unloaded"]

    def _fits(self, model: LoadableModel, others: list[LoadableModel]) -> bool:
        """A model that is alone on its device is always tried, since its engine knows better than an estimate."""
        beside = sum(each.offer.num_bytes for each in others if each.offer.device == model.offer.device)
        has_memory = not beside or beside + model.offer.num_bytes <= model.offer.device_bytes
        return has_memory and len(others) < self._max_loaded

    def _in_the_way(self, model: LoadableModel, resident: list[LoadableModel]) -> list[LoadableModel]:
        """Those that must go. Busy ones are kept before idle ones, and recently used ones before the others."""

        def claim_to_stay(each: LoadableModel) -> tuple[bool, bool, bool, float]:
            # One that is already making room stays the choice, or busy models could pass that duty around for ever.
            is_busy = bool(each.users) or each.state == "loading"
            return each.state != "unloading", is_busy, each.last_round is None, each.last_used

        kept: list[LoadableModel] = []
        for each in sorted(resident, key=claim_to_stay, reverse=True):
            if self._fits(model, [*kept, each]):
                kept.append(each)
        return [each for each in resident if each not in kept]

    def _set_timer(self, resident: list[LoadableModel]) -> None:
        if self._timer:
            self._timer.cancel()
        idle = (model.expires_at for model in resident if model.state == "loaded" and not model.users)
        if math.isfinite(soonest := min(idle, default=math.inf)):
            self._timer = asyncio.get_running_loop().call_later(soonest - time.monotonic(), self._advance)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _run(self, model: LoadableModel) -> None:
        """One stay in memory."""
        since, model.problem = time.monotonic(), None
        log.info("Loading %s", model.name)
        try:
            async with model.launch() as failed:
                log.info("Loaded %s in %.1f s", model.name, time.monotonic() - since)
                model.state, model.last_used, model.last_round = "loaded", time.monotonic(), None
                model.keep_alive = model.default_keep_alive
                model.loads += 1
                _answer_all(model)  # Those that it was loaded for get their turn, whoever waits for its room.
                self._advance()
                await _until_either(model.unload, failed)
                if not model.unload.is_set():
                    raise StartupError(failed.result())
            log.info("Unloaded %s", model.name)
        except Exception as error:
            is_expected = isinstance(error, StartupError)
            log.error("%s cannot be loaded. %s", model.name, error, exc_info=not is_expected)
            model.problem = str(error) if is_expected else "The server's log has the internal error."
            model.retry_at = time.monotonic() + RETRY_SECONDS
            _answer_all(model, model.failure())
        model.state = "unloaded"
        self._advance()


def _answer_all(model: LoadableModel, error: RequestError | None = None) -> None:
    waiting, model.waiting = model.waiting, {}
    for lease in waiting:
        lease.answer(error)
    if error is None:
        model.users.update(waiting)


async def _until_either(event: asyncio.Event, future: "asyncio.Future[Any]") -> None:
    waiting = asyncio.create_task(event.wait())
    try:
        await asyncio.wait([waiting, future], return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
