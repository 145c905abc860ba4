"""An engine that a trainer can give new weights, or put to sleep. Both replace its process."""

import asyncio
import signal

from msgspec.structs import replace

from baton_cli.replica import Replica, ReplicaContext
from baton_shared.engine_orders import CHECK_VARIABLE, POLL_SECONDS, EngineOrder, EngineOrders
from baton_shared.errors import StartupError

LEAVE_SECONDS = 5.0  # for an engine with no work to exit by itself


class OrderedEngine(Replica):
    """Runs one plain `Replica` for each order, so no KV block, graph or byte of memory outlives its weights."""

    def __init__(self, environment: dict[str, str], context: ReplicaContext, orders: EngineOrders, index: int) -> None:
        super().__init__("engine", environment, context)
        self._orders = orders
        self._index = index
        self._current: Replica | None = None

    @property
    def is_ready(self) -> bool:
        return self._current is not None and self._current.is_ready

    async def run(self) -> None:
        while not self._is_stopping:
            order = self._orders.read()
            if order.is_asleep:
                self._orders.confirm(order, self._index)
                while self._holds(order):
                    await asyncio.sleep(POLL_SECONDS)
            else:
                await self._serve(order)

    def stop(self, signal_number: int) -> None:
        self._is_stopping = True
        if self._current:
            self._current.stop(signal_number)

    def _holds(self, order: EngineOrder) -> bool:
        return not self._is_stopping and self._orders.read().number == order.number

    async def _serve(self, order: EngineOrder) -> None:
        """Return once the order has been replaced and its process has ended."""
        environment = self._environment.copy()
        if order.weights:
            environment |= {"BATON_MODEL_FOLDER": order.weights, CHECK_VARIABLE: "1"}
        replica = self._current = Replica("engine", environment, self._context)
        running, is_confirmed = asyncio.create_task(replica.run()), False
        try:
            while self._holds(order) and not running.done():
                if replica.has_served.is_set() and not is_confirmed:
                    is_confirmed = True
                    self.has_served.set()
                    self._orders.confirm(order, self._index)
                await asyncio.wait([running], timeout=POLL_SECONDS)
            if running.done():
                running.result()
            elif not self._is_stopping:
                replica.stop(signal.SIGTERM)
            await asyncio.wait([running], timeout=LEAVE_SECONDS)
        except StartupError as error:
            if is_confirmed or order.fallback is None:
                raise
            if self._holds(order):  # Another engine may have failed first.
                self._orders.write(replace(order.fallback, number=order.number + 1, failure=str(error)))
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
