"""The shapes of load: four by name, each of which flags can change."""

from dataclasses import dataclass, replace

from baton_shared.errors import StartupError
from baton_shared.settings.client import BenchSettings


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    input_tokens: int
    output_tokens: int
    prefix_tokens: int = 0
    request_rate: float | None = None


WARM_UP = Workload(clients=2, requests=2, input_tokens=32, output_tokens=8)
WORKLOADS = {
    "solo": Workload(clients=1, requests=3, input_tokens=128, output_tokens=128),
    "chat": Workload(clients=16, requests=32, input_tokens=128, output_tokens=128),
    "long": Workload(clients=4, requests=4, input_tokens=2000, output_tokens=128),
    "prefix": Workload(clients=8, requests=24, input_tokens=32, output_tokens=32, prefix_tokens=1024),
}


def chosen_workloads(settings: BenchSettings) -> dict[str, Workload]:
    """Lengths or counts with no name make one workload, which is `chat` in all else."""
    if unknown := [name for name in settings.workloads if name not in WORKLOADS]:
        raise StartupError(f"There is no workload {unknown[0]!r}: choose from {', '.join(WORKLOADS)}.")
    changes = {name: value for name in vars(WARM_UP) if (value := getattr(settings, name)) is not None}
    named = {name: WORKLOADS[name] for name in settings.workloads}
    if not changes:
        return named or WORKLOADS
    workloads = {}
    for name, base in (named or {"custom": WORKLOADS["chat"]}).items():
        requests = settings.requests or max(base.requests, 2 * (settings.clients or 0))
        # Arrivals at a rate do not wait for each other, unless a client count says so.
        clients = requests if settings.request_rate else base.clients
        workloads[name] = replace(replace(base, clients=clients, requests=requests), **changes)
    return workloads
