"""Gives each of the engines that share a machine GPUs of its own. It must run before torch is imported.

A claim is a lock on a file that is named for the GPU, in a folder that the engines share. The kernel lifts the lock
when its process ends, however that happens, so no claim is ever stale.
"""

import fcntl
import logging
import os
import re
import subprocess
import time
from pathlib import Path

from baton_shared.errors import StartupError

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
LISTING_SECONDS = 60  # a driver that is not in persistence mode takes seconds for each GPU


def claim_gpus(folder: Path, count: int) -> None:
    """Narrow CUDA_VISIBLE_DEVICES to `count` GPUs that no other engine has, waiting as a spare until there are some."""
    gpus = visible_gpus()
    if len(gpus) < count:
        raise StartupError(
            f"--gpu-claims: this engine needs {count} of the GPUs that `nvidia-smi -L` lists and CUDA_VISIBLE_DEVICES"
            f" allows, and there are {len(gpus)}. In a container, check the NVIDIA Container Toolkit."
        )
    if not (claimed := _try_claim(folder, gpus, count)):
        log.warning("Other engines hold the %d GPUs here; waiting for %d to be free", len(gpus), count)
    while not claimed:
        time.sleep(RETRY_SECONDS)
        claimed = _try_claim(folder, gpus, count)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(claimed)
    log.info("Claimed %s", ", ".join(claimed))


def visible_gpus() -> list[str]:
    """UUIDs, since an index means another GPU in each container. A GPU that MIG has divided stands for its parts."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=LISTING_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    boards = [re.findall(r"UUID: ([^)\s]+)", entry) for entry in re.split(r"^GPU ", listing, flags=re.MULTILINE)[1:]]
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = []
    for index, uuids in enumerate(boards):
        for uuid in uuids[1:] or uuids:
            if allowed is None or any(_names(entry.strip(), index, (uuids[0], uuid)) for entry in allowed.split(",")):
                gpus.append(uuid)
    return gpus


def _names(entry: str, index: int, uuids: tuple[str, str]) -> bool:
    """CUDA_VISIBLE_DEVICES takes an index, or the start of a UUID."""
    return entry == str(index) or (bool(entry) and any(uuid.startswith(entry) for uuid in uuids))


def _try_claim(folder: Path, gpus: list[str], count: int) -> list[str]:
    """All of `count` or none. The descriptors of a claim stay open for the life of the process."""
    held: dict[str, int] = {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # One engine at a time, or two that each need several GPUs could keep taking half of them.
        with (folder / "turn").open("a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            for gpu in gpus:
                if (descriptor := _lock(folder / gpu.replace("/", "-"))) is not None:
                    held[gpu] = descriptor
                if len(held) == count:
                    return list(held)
            for descriptor in held.values():
                os.close(descriptor)
    except OSError as error:
        raise StartupError(f"--gpu-claims {folder} cannot hold locks: {error.strerror}.") from None
    return []


def _lock(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor
