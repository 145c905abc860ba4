"""How services reach and watch each other."""

from dataclasses import dataclass

from baton_shared.settings.declare import setting

DEFAULT_PORTS = {"preprocess": 7100, "engine": 7200, "detok": 7300}


@dataclass(frozen=True)
class LinkSettings:
    """Links between services"""

    stall_timeout: float = setting(
        60.0, "Seconds that a worker may hold work without progress before it is replaced.", minimum=1, maximum=86400
    )
    silence_timeout: float = setting(
        5.0,
        "Seconds without a heartbeat after which a process counts as stopped or cut off; at most --stall-timeout.",
        minimum=1,
        maximum=86400,
    )
    shutdown_grace: float = setting(30.0, "Seconds that work in flight may take after SIGTERM.", minimum=0)
    cluster_key: str | None = setting(None, "The secret that encrypts and authenticates TCP links.", secret=True)
    cluster_key_file: str | None = setting(
        None, "Without --cluster-key, the file that holds it. If there is none, it is made with a random key."
    )

    @property
    def silence_seconds(self) -> float:
        return min(self.silence_timeout, self.stall_timeout)


@dataclass(frozen=True)
class WorkerSettings:
    """One worker by itself"""

    listen: str | None = setting(
        None,
        "Where APIs reach this worker, as tcp://HOST:PORT or ipc://PATH. By default it is 127.0.0.1, with port 7100"
        " for preprocess, 7200 for an engine and 7300 for detok.",
    )
    probe_port: int | None = setting(
        None,
        "The HTTP port for /health, /live and /metrics; by default, the port after that of --listen.",
        minimum=1,
        maximum=65535,
    )
    private_network: bool = setting(False, "Listen beyond loopback with no cluster key: every peer is trusted.")
