"""A pool of threads takes its jobs by turns, whoever has queued the most."""

import threading
from concurrent.futures import wait
from types import SimpleNamespace

from baton_shared import fair_threads
from baton_shared.fair_threads import FairThreads
from baton_shared.messages.tenant import Tenant


def order_of(jobs, monkeypatch, cancelled=()):
    """`jobs` are (name, tenant). All are queued before the first runs, and each takes one second."""
    threads, begun, gate, done = FairThreads(1, "test"), threading.Event(), threading.Event(), []
    monkeypatch.setattr(fair_threads, "time", SimpleNamespace(thread_time=lambda: len(done)))
    threads.submit(Tenant(key="gate"), lambda: begun.set() or gate.wait())
    begun.wait()
    futures = [threads.submit(tenant, lambda name=name: done.append(name)) for name, tenant in jobs]
    assert all(futures[index].cancel() for index in cancelled)
    gate.set()
    wait([future for future in futures if not future.cancelled()])
    return "".join(done)


def test_requests_take_turns(monkeypatch):
    assert order_of([("a", Tenant(1))] * 4 + [("b", Tenant(2))] * 2 + [("c", Tenant())], monkeypatch) == "abcabaa"


def test_keys_get_time_by_their_weights_however_many_requests_they_have(monkeypatch):
    jobs = [("a", Tenant(key="a"))] * 20 + [("b", Tenant(1, "b", weight=2))] * 6
    assert order_of(jobs, monkeypatch)[:9].count("b") == 6


def test_a_cancelled_job_never_runs(monkeypatch):
    assert order_of([("a", Tenant(1)), ("b", Tenant(1)), ("c", Tenant(key="c"))], monkeypatch, (0, 2)) == "b"
