"""Spares the engine's tests the step loop's pauses."""

import pytest

from baton_engine import core


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The step loop's time, in which its pauses cost nothing."""
    monkeypatch.setattr(core, "time", clock := Clock())
    return clock
