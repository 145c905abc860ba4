"""What a trainer may do to a model's engines: pause them, put them to sleep, and give them new weights."""

import asyncio
import os
import secrets
import shutil
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from baton_api.generation.weights import stage_weights, with_weights
from baton_api.replicas.engines import EnginePool
from baton_api.replicas.gate import PauseMode
from baton_api.replicas.retries import WorkerLost
from baton_shared.engine_orders import FOLDER_VARIABLE, POLL_SECONDS, EngineOrder, EngineOrders
from baton_shared.errors import RequestError, StartupError
from baton_shared.model.folder import ModelFolder


class TrainingControl:
    def __init__(self, base: ModelFolder, engines: EnginePool) -> None:
        self._base = base
        self._engines = engines
        self._gate = engines.gate
        self._lock = asyncio.Lock()
        self._changes: set[asyncio.Task[None]] = set()
        folder = os.environ.get(FOLDER_VARIABLE)
        self._orders = EngineOrders(Path(folder)) if folder else None
        if self._orders and (order := self._orders.read()).number:  # This API has been restarted.
            self._gate.is_changing = True
            engines.model = with_weights(base, order.weights)

    async def catch_up(self) -> None:
        """After a restart, see the order through that the earlier API process gave."""
        if self._orders and self._gate.is_changing:
            async with self._lock:
                await self._until_carried_out(self._orders)

    async def pause(self, mode: PauseMode) -> None:
        """With `keep`, the sequences leave their engines, and later resume as they would after an engine's death."""
        async with self._lock:
            self._gate.pause_mode = mode
            self._gate.announce_change()
            if mode == "wait":
                await self._gate.until_all_have_ended()
                return
            aborted = RequestError("This request was aborted by POST /pause.", status=503, code="paused")
            for replica in self._engines.replicas.values():
                for work_id, work in list(replica.work.items()):
                    if work in self._gate.begun:
                        replica.cancel(work_id)
                        work.fail(aborted if mode == "abort" else WorkerLost(died=False))

    def resume(self) -> None:
        self._gate.pause_mode = None
        self._gate.announce_change()

    def reset_prefix_cache(self) -> None:
        self._gate.cache_epoch = f"\0{secrets.token_hex(8)}"

    async def set_asleep(self, is_asleep: bool) -> None:
        await self._see_through(self._set_asleep(self._require_orders(), is_asleep))

    async def update_weights(self, source: str) -> None:
        await self._see_through(self._update_weights(self._require_orders(), source))

    def _require_orders(self) -> EngineOrders:
        if self._orders is None:
            raise RequestError(
                "Sleeping and new weights need `baton serve` with one model on one host, since it restarts the engines."
            )
        return self._orders

    async def _see_through(self, change: Coroutine[Any, Any, None]) -> None:
        """A change goes on to its end even if the client leaves."""
        task = asyncio.create_task(change)
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        await asyncio.shield(task)

    async def _set_asleep(self, orders: EngineOrders, is_asleep: bool) -> None:
        async with self._lock:
            current = orders.read()
            if current.is_asleep != is_asleep:
                done = await self._give(orders, EngineOrder(weights=current.weights, is_asleep=is_asleep))
                if done.failure:
                    raise RequestError(f"The engines could not wake up, and sleep on. {done.failure}", status=500)

    async def _update_weights(self, orders: EngineOrders, source: str) -> None:
        async with self._lock:
            target = orders.folder / f"weights-{secrets.token_hex(4)}"
            try:
                await asyncio.to_thread(stage_weights, self._base, Path(source).expanduser(), target)
                failure = (await self._give(orders, EngineOrder(weights=str(target)))).failure
            except (StartupError, ValueError, RuntimeError) as error:  # A path may hold a null or name no user.
                failure = str(error)
            await asyncio.to_thread(_remove_unused_weights, orders)
        if failure:
            problem = f"The weights in {source} were refused, and the old ones stay. {failure}"
            raise RequestError(problem.replace(str(target), source), param="weight_dir")

    async def _give(self, orders: EngineOrders, order: EngineOrder) -> EngineOrder:
        """Returns the order that the engines have followed in the end, which is the old one if they could not."""
        self._gate.is_changing = True
        self._gate.announce_change()
        try:
            await self._gate.until_all_have_ended()
            current = orders.read()
            orders.write(replace(order, number=current.number + 1, fallback=replace(current, fallback=None)))
        finally:
            done = await self._until_carried_out(orders)
        return done

    async def _until_carried_out(self, orders: EngineOrders) -> EngineOrder:
        """The gate stays shut until every engine has confirmed, so no request meets two versions."""
        engines, followed = self._engines, None
        while True:
            order = orders.read()
            if order != followed:  # The pool refuses an engine whose weights are not those of `model`.
                engines.model, followed = await asyncio.to_thread(with_weights, self._base, order.weights), order
            wanted = 0 if order.is_asleep else len(engines.replicas)
            if 0 < len(engines.replicas) == orders.count_confirmed(order) and len(engines.ready) == wanted:
                break
            await asyncio.sleep(POLL_SECONDS)
        self._gate.is_changing, self._gate.is_asleep = False, order.is_asleep
        self._gate.announce_change()
        return order


def _remove_unused_weights(orders: EngineOrders) -> None:
    in_use = orders.read().weights
    for folder in orders.folder.glob("weights-*"):
        if str(folder) != in_use:
            shutil.rmtree(folder, ignore_errors=True)
