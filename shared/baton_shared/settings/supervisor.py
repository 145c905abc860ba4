"""How many replicas `baton serve` runs, and how long each may take to start."""

from dataclasses import dataclass

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class ReplicaCounts:
    """Replicas"""

    engines: int = setting(1, "How many engines to run.", minimum=1, maximum=64, flags=("--data-parallel-size",))
    preprocessors: int = setting(1, "How many preprocess workers to run.", minimum=1, maximum=64)
    detokenizers: int = setting(1, "How many detok workers to run.", minimum=1, maximum=64)
    load_timeout: float = setting(
        3600.0, "Seconds that a process may take to be ready, after the download, before it is replaced.", minimum=1
    )
