"""What the leader and the followers have in common: the messages between them, and exiting when any rank does."""

import logging
import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeAlias, TypeVar

from msgspec import Raw

from baton_engine.parallel.processes import LocalRanks
from baton_engine.parallel.rank_info import RankInfo
from baton_shared import lifeline, lossy_output
from baton_shared.errors import STARTUP_EXIT_CODE, StartupError
from baton_shared.messages.session import Message
from baton_shared.settings.links import LinkSettings

log = logging.getLogger(__name__)

Value = TypeVar("Value")

PRIVATE_ADDRESS = "BATON_GROUP_ADDRESS"  # of the leader, for the ranks that it starts on its own host
HEARTBEAT_SECONDS = 0.5
WAITING_SECONDS = 30.0  # between the log lines that say what the group is waiting for
SHUTDOWN_NOTICE_SECONDS = 0.3  # for `Shutdown` to reach the other hosts
CAUSE_SECONDS = 1.0  # an error may be due to another rank's death; the link thread gets this long to report that


class Join(Message):
    rank: int
    shared_config: dict[str, str]


class Start(Message):
    """Every rank has joined."""

    store_port: int  # of torch.distributed's store, on the leader's host


class Heartbeat(Message):
    """A follower reports its progress in it. The leader sends empty ones, to find out whether each link is up."""

    progress: int = 0
    terminated: bool = False  # the follower got SIGTERM, which only the leader can act on


class Payload(Message):
    """From one main thread to the other, which knows what type to expect."""

    body: Raw


class Shutdown(Message):
    status: int  # to exit with
    reason: str = ""


ToLeader: TypeAlias = Join | Heartbeat | Payload | Shutdown
ToFollower: TypeAlias = Start | Heartbeat | Payload | Shutdown


class Member(ABC):
    """Its link thread ends the process as soon as the group is broken, whatever the main thread is stuck in."""

    def __init__(self, rank_info: RankInfo, shared_config: dict[str, str], links: LinkSettings) -> None:
        self.rank_info = rank_info
        self.master = ""  # the leader's address and its store's port, once `join` has returned
        self.store_port = 0
        self._shared_config = shared_config
        self._links = links
        self._local_ranks = LocalRanks(rank_info)
        self._all_joined = threading.Event()
        self._shutting_down = threading.Lock()

    @abstractmethod
    def join(self) -> None:
        """Start this host's other ranks, and wait for every rank of the group."""

    @abstractmethod
    def all_gather_object(self, value: Value, kind: Any) -> list[Value]:
        """Every rank calls this with its own value of the type `kind`, and gets them all in the order of the ranks."""

    @abstractmethod
    def _announce_shutdown(self, shutdown: Shutdown) -> None: ...

    @contextmanager
    def lifetime(self) -> Iterator[None]:
        """However the block is left, the group and this process end with it.

        No destructor runs, since NCCL's would wait for ranks that are gone.
        """
        try:
            yield
        except StartupError as error:
            self._shut_down(Shutdown(STARTUP_EXIT_CODE, str(error)))
        except (SystemExit, KeyboardInterrupt):
            pass
        except Exception as error:
            time.sleep(CAUSE_SECONDS)
            if not self._shutting_down.locked():
                log.exception("Rank %d failed", self.rank_info.rank)
            self._shut_down(Shutdown(1, f"Rank {self.rank_info.rank} failed with {type(error).__name__}"))
        self._shut_down(Shutdown(0))

    def _start_thread(self, watch: Callable[[], None]) -> None:
        def run() -> None:
            with self.lifetime():
                watch()

        threading.Thread(target=run, name="group", daemon=True).start()

    def _check_local_ranks(self) -> None:
        if reason := self._local_ranks.find_exited():
            self._shut_down(Shutdown(1, reason))

    def _shut_down(self, shutdown: Shutdown, announce: bool = True) -> NoReturn:
        self._shutting_down.acquire()  # It is never released, so a thread with a second cause waits here for the exit.
        try:
            if announce:
                self._announce_shutdown(shutdown)
            # Only a host's first rank tells the user, so that the reason is shown once.
            if self.rank_info.local_rank == 0 and shutdown.status == STARTUP_EXIT_CODE:
                if not lifeline.tell_refusal(shutdown.reason):
                    print(f"baton: {shutdown.reason}", file=sys.stderr, flush=True)
            elif self.rank_info.local_rank == 0 and shutdown.status:
                log.error("%s; ending the whole group", shutdown.reason)
            self._local_ranks.kill()
            lossy_output.flush()
        finally:
            os._exit(shutdown.status)
