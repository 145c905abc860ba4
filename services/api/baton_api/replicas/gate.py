"""Holds sequences back from the engines while a trainer pauses them or replaces their weights."""

import asyncio
from typing import Literal, TypeAlias

from baton_api.replicas.replica import Work
from baton_shared.errors import RequestError

PauseMode: TypeAlias = Literal["abort", "wait", "keep"]


class Gate:
    """A sequence that has begun always gets to finish before the weights change, so no answer mixes two versions."""

    def __init__(self) -> None:
        self.pause_mode: PauseMode | None = None
        self.is_changing = False  # The engines are being replaced, or are about to be.
        self.is_asleep = False
        self.cache_epoch = ""  # joins every cache salt, so that a new one hides all that was cached
        self.begun: set[Work] = set()  # sent to an engine at least once, and not finished
        self._changed = asyncio.Event()

    def lets_through(self, work: Work) -> bool:
        """Raises if the work is refused."""
        if work in self.begun:
            return self.pause_mode != "keep" or self.is_changing
        if self.pause_mode in ("abort", "wait"):
            raise RequestError("The server is paused. POST /resume lets it go on.", status=503, code="paused")
        return not (self.pause_mode or self.is_changing or self.is_asleep)

    def end(self, work: Work) -> None:
        self.begun.discard(work)
        if not self.begun:
            self.announce_change()

    def announce_change(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def next_change(self) -> None:
        await self._changed.wait()

    async def until_all_have_ended(self) -> None:
        while self.begun:
            await self.next_change()
