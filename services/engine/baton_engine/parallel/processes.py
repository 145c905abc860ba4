"""Starts the other ranks of a host, and sees to it that none of a host's ranks outlives the rest."""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

from baton_engine.parallel.rank_info import LOCAL_RANK, RankInfo

PARENT = "BATON_GROUP_PARENT"
PR_SET_PDEATHSIG = 1
REAPING_SECONDS = 5.0


class LocalRanks:
    """A host's first rank is the parent of the others, unless torchrun is."""

    def __init__(self, rank_info: RankInfo) -> None:
        self._rank_info = rank_info
        self._children: dict[int, subprocess.Popen[bytes]] = {}  # by rank
        self._parent = int(os.environ.pop(PARENT, 0))
        if self._parent and sys.platform == "linux":
            # Unlike a closed link, this also ends a rank that is stopped or frozen.
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    def start(self, variables: dict[str, str]) -> None:
        """Run this very command for each. Call it on the main thread: the children die with the thread that does."""
        for index in range(1, self._rank_info.local_world_size if self._rank_info.starts_others else 0):
            environment = os.environ | variables | {LOCAL_RANK: str(index), PARENT: str(os.getpid())}
            command = [sys.executable, *sys.orig_argv[1:]]
            self._children[self._rank_info.rank + index] = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL
            )

    def find_exited(self) -> str | None:
        """If one of this host's ranks has exited, a clause that says so."""
        if self._parent and os.getppid() != self._parent:
            return "This host's first rank is gone"
        for rank, child in list(self._children.items()):
            if (status := child.poll()) is not None:
                ending = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
                return f"Rank {rank} {ending}"
        return None

    def kill(self) -> None:
        """Kill the children, and also the parent if it is stopped and so cannot end itself."""
        children = list(self._children.values())
        for child in children:
            child.kill()
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(REAPING_SECONDS)
        with suppress(psutil.Error):
            if os.getppid() == self._parent and psutil.Process(self._parent).status() == psutil.STATUS_STOPPED:
                psutil.Process(self._parent).kill()
