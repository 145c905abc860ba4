"""Which models are loaded and when, with workers that are only noted."""

import asyncio
import math
import random
from contextlib import asynccontextmanager

import pytest

from baton_api.generation import loader as loader_module
from baton_api.generation.loader import Lease, LoadableModel, ModelLoader
from baton_shared.durations import keep_alive_seconds
from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.supervisor import Offer
from tests.api.stand_ins import until


class Machine:
    """It has room for 10 bytes."""

    def __init__(self, max_loaded=None, keep_alive=None, **sizes):
        self.loader, self.sizes = ModelLoader(max_loaded), sizes
        self.loads, self.running, self.broken, self.breaches = [], {}, set(), []
        for name, size in sizes.items():
            offer = Offer({}, keep_alive=keep_alive, num_bytes=size, device_bytes=10)
            self.loader.models[name] = LoadableModel(name, offer, lambda name=name: self._launch(name))

    @asynccontextmanager
    async def _launch(self, name):
        self.loads.append(name)
        if self.running and sum(self.sizes[each] for each in [*self.running, name]) > 10:
            self.breaches.append(f"{name} was loaded beside {list(self.running)}")
        await asyncio.sleep(0)
        if name in self.broken:
            raise StartupError("It lacks a tensor.")
        self.running[name] = asyncio.get_running_loop().create_future()
        try:
            yield self.running[name]
            await asyncio.sleep(0)
        finally:
            del self.running[name]

    def ask(self, name):
        lease = Lease(self.loader, self.loader.models[name])
        return lease, asyncio.create_task(lease.wait())

    async def hold(self, name):
        lease, granted = self.ask(name)
        await granted
        return lease

    async def use(self, *names):
        for name in names:
            (await self.hold(name)).release()


async def settle():
    for _ in range(30):
        await asyncio.sleep(0)


async def test_what_fits_stays_and_the_least_recently_used_makes_room():
    machine = Machine(a=4, b=4, c=4, d=2)
    await machine.loader.preload()
    assert machine.loads == ["a", "b", "d"]
    await machine.use("d", "b", "a", "c")
    assert machine.running.keys() == {"a", "c", "d"}  # d is the oldest, but its room alone would not have done.


async def test_an_idle_model_goes_before_a_busy_one_and_one_too_large_for_company_runs_alone():
    machine = Machine(2, a=1, b=1, c=1, huge=11)
    busy = await machine.hold("a")
    await machine.use("b", "c")
    assert machine.running.keys() == {"a", "c"}
    busy.release()
    await machine.use("huge")
    assert machine.running.keys() == {"huge"}


async def test_a_model_that_is_always_busy_gives_way_after_two_rounds_and_comes_back():
    machine = Machine(1, a=1, b=1)
    first = await machine.hold("a")
    other, others_turn = machine.ask("b")
    await settle()
    second = await machine.hold("a")  # The wait for b is no shorter without it.
    first.release()
    _, thirds_turn = machine.ask("a")
    await settle()
    assert not (others_turn.done() or thirds_turn.done()) and machine.running.keys() == {"a"}
    second.release()
    await others_turn
    other.release()
    await thirds_turn
    assert machine.loads == ["a", "b", "a"]


async def test_a_request_that_leaves_while_it_waits_unloads_nothing():
    machine = Machine(1, a=1, b=1)
    first = await machine.hold("a")
    other, waiting = machine.ask("b")
    await settle()
    waiting.cancel()
    other.release()
    first.release()
    await machine.use("a")
    assert machine.loads == ["a"]


async def test_an_idle_model_is_unloaded_when_its_last_request_said():
    machine = Machine(keep_alive=0.01, a=1, b=1)
    lease = await machine.hold("b")
    lease.keep_alive = math.inf
    lease.release()
    await machine.use("a")
    await until(lambda: machine.running.keys() == {"b"})
    lease = await machine.hold("b")
    machine.loader.expire(machine.loader.models["b"])
    await settle()
    assert machine.running
    lease.release()
    await until(lambda: not machine.running)


async def test_a_failed_load_gives_its_reason_and_is_not_tried_again_at_once(monkeypatch):
    machine = Machine(1, a=1, b=1)
    machine.broken.add("b")
    for _ in range(3):
        with pytest.raises(RequestError, match=r"b cannot be loaded\. It lacks a tensor"):
            await machine.hold("b")
        await machine.use("a")
    assert machine.loads == ["b", "a"]
    monkeypatch.setattr(loader_module, "RETRY_SECONDS", 0)
    machine.running["a"].set_result("Its engine keeps dying.")
    await until(lambda: machine.loader.models["a"].problem == "Its engine keeps dying.")
    await machine.use("a")
    assert machine.loader.models["a"].problem is None


@pytest.mark.parametrize("seed", range(20))
async def test_under_any_traffic_every_request_is_served_by_a_loaded_model_within_the_memory(seed):
    rng = random.Random(seed)
    machine = Machine(rng.choice([None, 1, 2]), rng.choice([None, 0]), **{name: rng.randint(1, 11) for name in "abcd"})

    async def pause():
        for _ in range(rng.randrange(20)):
            await asyncio.sleep(0)

    async def client():
        for _ in range(15):
            lease, granted = machine.ask(name := rng.choice("aabcd"))
            if rng.random() < 0.2:
                await pause()
                granted.cancel()
            else:
                await granted
                workers = machine.running[name]
                await pause()
                assert machine.running[name] is workers and machine.loader.models[name].state == "loaded"
            lease.release()

    async with asyncio.timeout(60):
        await asyncio.gather(*(client() for _ in range(6)))
    assert not machine.breaches


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(0, 0), ("0", 0), (2.5, 2.5), ("300", 300), ("1h30m", 5400), ("1.5s", 1.5), ("250ms", 0.25), ("-0s", 0)]
    + [(forever, math.inf) for forever in (-1, "-1", "-1s", "-5m", 1e300)],
)
def test_keep_alive_is_seconds_or_a_duration(given, seconds):
    assert keep_alive_seconds(given) == seconds


@pytest.mark.parametrize("given", ["", "soon", "5 m", "1d", "m", "nan", "1m5"])
def test_any_other_keep_alive_is_refused(given):
    with pytest.raises(ValueError, match="such as 90s"):
        keep_alive_seconds(given)
