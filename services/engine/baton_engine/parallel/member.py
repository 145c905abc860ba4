"""What every rank does as a member of its group: take part in decisions, and end when any other does."""

import logging
import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from baton_engine.parallel.messages import End
from baton_engine.parallel.place import Place
from baton_engine.parallel.processes import LocalRanks
from baton_shared import lifeline
from baton_shared.errors import STARTUP_EXIT_CODE, StartupError
from baton_shared.settings.links import LinkSettings

log = logging.getLogger(__name__)

Value = TypeVar("Value")

PRIVATE_ADDRESS = "BATON_GROUP_ADDRESS"  # of the leader, for the ranks that it starts on its own host
BEAT_SECONDS = 0.5
WAITING_SECONDS = 30.0  # between the log lines that say what the group is waiting for
LAST_WORDS_SECONDS = 0.3  # for `End` to reach the other hosts
CAUSE_SECONDS = 1.0  # an error may only be the echo of another rank's death, which the link thread then reports


class Member(ABC):
    """Its link thread ends the process as soon as the group is broken, whatever the main thread is stuck in."""

    def __init__(self, place: Place, terms: dict[str, str], links: LinkSettings) -> None:
        self.place = place
        self.master = ""  # the leader's address and its store's port, once `join` has returned
        self.store_port = 0
        self._terms = terms
        self._links = links
        self._local_ranks = LocalRanks(place)
        self._whole = threading.Event()
        self._ending = threading.Lock()

    @abstractmethod
    def join(self) -> None:
        """Start this host's other ranks, and wait for every rank of the group."""

    @abstractmethod
    def exchange(self, value: Value, kind: Any) -> list[Value]:
        """Every rank calls this with its own value of the type `kind`, and gets them all in the order of the ranks."""

    @abstractmethod
    def _tell_end(self, end: End) -> None: ...

    @contextmanager
    def lifetime(self) -> Iterator[None]:
        """However the block is left, the group and this process end with it.

        No destructor runs, since NCCL's would wait for ranks that are gone.
        """
        try:
            yield
        except StartupError as error:
            self._end(End(STARTUP_EXIT_CODE, str(error)))
        except (SystemExit, KeyboardInterrupt):
            pass
        except Exception as error:
            time.sleep(CAUSE_SECONDS)
            if not self._ending.locked():
                log.exception("Rank %d failed", self.place.rank)
            self._end(End(1, f"Rank {self.place.rank} failed with {type(error).__name__}"))
        self._end(End(0))

    def _start_thread(self, watch: Callable[[], None]) -> None:
        def run() -> None:
            with self.lifetime():
                watch()

        threading.Thread(target=run, name="group", daemon=True).start()

    def _check_local_ranks(self) -> None:
        if death := self._local_ranks.find_death():
            self._end(End(1, death))

    def _end(self, end: End, tell: bool = True) -> NoReturn:
        self._ending.acquire()  # for good: a second cause waits here for the exit
        try:
            if tell:
                self._tell_end(end)
            # Of a host's ranks, the first speaks for all.
            if self.place.local_index == 0 and end.status == STARTUP_EXIT_CODE:
                if not lifeline.tell_refusal(end.reason):
                    print(f"baton: {end.reason}", file=sys.stderr, flush=True)
            elif self.place.local_index == 0 and end.status:
                log.error("%s; ending the whole group", end.reason)
            self._local_ranks.kill()
            sys.stdout.flush()
        finally:
            os._exit(end.status)
