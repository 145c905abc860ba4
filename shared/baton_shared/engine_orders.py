"""How an API tells its supervisor which weights the engines are to have, and hears that they have them.

The order is a file in the supervisor's private folder, so it outlives any restart of an engine or of the API.
"""

import os
from pathlib import Path

import msgspec
from msgspec import Struct

FOLDER_VARIABLE = "BATON_ENGINE_ORDERS"
CHECK_VARIABLE = "BATON_CHECK_WEIGHTS"  # set for an engine whose weights a trainer has given
POLL_SECONDS = 0.05


class EngineOrder(Struct, frozen=True):
    number: int = 0  # Every engine is replaced when it changes.
    weights: str = ""  # a model folder; empty for the one that the server started with
    is_asleep: bool = False  # No engine runs.
    fallback: "EngineOrder | None" = None  # takes this order's place if an engine cannot start under it
    failure: str = ""  # why this order has taken another's place


class EngineOrders:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = folder / "order.json"

    def read(self) -> EngineOrder:
        return msgspec.json.decode(self._file.read_bytes(), type=EngineOrder) if self._file.exists() else EngineOrder()

    def write(self, order: EngineOrder) -> None:
        draft = self.folder / f"order-{os.getpid()}"
        draft.write_bytes(msgspec.json.encode(order))
        draft.replace(self._file)

    def confirm(self, order: EngineOrder, engine: int) -> None:
        """This engine's earlier process has ended, and no later one starts under an older order."""
        (self.folder / f"confirmed-{order.number}-{engine}").touch()

    def count_confirmed(self, order: EngineOrder) -> int:
        return len(list(self.folder.glob(f"confirmed-{order.number}-*")))
