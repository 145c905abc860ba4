"""How the API listens, admits requests and finds its workers."""

from dataclasses import dataclass

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class ApiSettings:
    """HTTP server"""

    host: str = setting("127.0.0.1", "The address to listen on.", flags=("--hostname",))
    port: int = setting(8000, "The port to listen on.", minimum=0, maximum=65535, variables=("PORT",))


@dataclass(frozen=True)
class WorkerAddresses:
    """Where the workers are"""

    preprocess_addresses: tuple[str, ...] = setting(
        ("tcp://127.0.0.1:7100",), "Each is tcp://NAME:PORT, for every address that NAME has, or ipc://PATH."
    )
    engine_addresses: tuple[str, ...] = setting(("tcp://127.0.0.1:7200",), "The same, for engines.")
    detok_addresses: tuple[str, ...] = setting(("tcp://127.0.0.1:7300",), "The same, for detok.")
