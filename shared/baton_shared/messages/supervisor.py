"""What an API says to the supervisor that loads its models on demand, as lines of JSON on a private Unix socket.

Each command has a connection of its own, and one answer. Closing the connection withdraws the command.
"""

import asyncio
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct

SOCKET_VARIABLE = "BATON_SUPERVISOR_SOCKET"
MAX_LINE_BYTES = 64 << 20


class ListModels(Struct, tag=True):
    """The answer is a `Catalog`."""


class LoadModel(Struct, tag=True):
    """The answer is `ModelWorkers` or a `Refusal`, which also comes later if the workers cannot be kept running.

    The workers run until the API ends its side of the connection. The supervisor ends its own once they have exited.
    """

    name: str


class PullModel(Struct, tag=True):
    """Download a model from the Hub. The answer is an `Offer` or a `Refusal`."""

    name: str


class Offer(Struct, tag=True):
    """A model that the server has."""

    variables: dict[str, str]  # the settings that an API reads for it
    problem: str | None = None  # why it cannot be loaded
    keep_alive: float | None = None  # seconds; None is for ever
    device: str = ""
    num_bytes: int = 0  # that it is given of the device's memory
    device_bytes: int = 0  # that all models on the device may take together
    context: int | None = None  # tokens, before the size of the KV pool has had its say


class Catalog(Struct, tag=True):
    offers: list[Offer]
    max_loaded: int | None = None
    preload: bool = True
    allow_pull: bool = False


class ModelWorkers(Struct, tag=True):
    addresses: dict[str, tuple[str, ...]]  # by service


class Refusal(Struct, tag=True):
    reason: str


ToSupervisor: TypeAlias = ListModels | LoadModel | PullModel
FromSupervisor: TypeAlias = Catalog | Offer | ModelWorkers | Refusal


def write_message(writer: asyncio.StreamWriter, message: ToSupervisor | FromSupervisor) -> None:
    writer.write(msgspec.json.encode(message) + b"\n")


async def read_message(reader: asyncio.StreamReader, kinds: Any) -> Any:
    """None once the other side has ended the connection."""
    try:
        return msgspec.json.decode(await reader.readuntil(), type=kinds)
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
