"""The cores and memory that this process may really use: affinity and container limits included."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> int:
    """Two hardware threads of one core share its arithmetic, so they count once."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topologies = (root / f"sys/devices/system/cpu/cpu{cpu}/topology" for cpu in allowed)
    cores = {tuple(_read_fields(each / "thread_siblings_list")) or each for each in topologies}
    limits = [len(cores), psutil.cpu_count(logical=False) or len(cores)]
    for group in _cgroups(root, "cpu"):
        fields = _read_fields(group / "cpu.max") or _read_fields(group / "cpu.cfs_quota_us") + _read_fields(
            group / "cpu.cfs_period_us"
        )
        if len(fields) == 2 and fields[0].isdigit():
            limits.append(int(fields[0]) // int(fields[1]))
    return max(1, min(limits))


def free_memory(root: Path = ROOT) -> int:
    """In bytes. Cached files count as free, since the kernel drops them before it kills anything."""
    limits = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        limit = _read_fields(group / "memory.max") or _read_fields(group / "memory.limit_in_bytes")
        used = _read_fields(group / "memory.current") or _read_fields(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            fields = _read_fields(group / "memory.stat")
            stats = dict(zip(fields[::2], fields[1::2], strict=False))
            cached = sum(int(stats.get(f"total_{x}", stats.get(x, 0))) for x in ("active_file", "inactive_file"))
            limits.append(int(limit[0]) - int(used[0]) + cached)
    return max(0, min(limits))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, in either version of cgroups; none outside Linux."""
    for line in _read_fields(root / "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")  # Version 2 has a single hierarchy.
            yield from (mount / part for part in (own, *own.parents))


def _read_fields(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
