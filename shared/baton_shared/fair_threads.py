"""A pool of threads whose queue is shared between keys by their time, and between a key's requests in turns."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from baton_shared.messages.tenant import Tenant

Value = TypeVar("Value")


@dataclass
class KeyJobs:
    name: str
    weight: float
    seconds: float  # of processor time, divided by the weight
    running: int = 0
    by_request: OrderedDict[Hashable, dict[Future[Any], Callable[[], Any]]] = field(default_factory=OrderedDict)


class FairThreads:
    def __init__(self, count: int, name: str) -> None:
        # The executor is asked for one turn for each job. Whose job that turn runs is decided only when it begins.
        self._executor = ThreadPoolExecutor(count, name)
        self._lock = threading.Lock()
        self._keys: dict[str, KeyJobs] = {}  # those that have a job
        self._clock = 0.0  # A key that has had no job starts from here, so that it saves up nothing while it is idle.

    def submit(self, tenant: Tenant, job: Callable[[], Value]) -> Future[Value]:
        """Cancelling the future takes a job that has not begun out of the queue."""
        future: Future[Value] = Future()
        request = tenant.request or future
        with self._lock:
            key = self._keys.setdefault(tenant.key, KeyJobs(tenant.key, tenant.weight, self._clock))
            key.by_request.setdefault(request, {})[future] = job
        future.add_done_callback(partial(self._drop_if_cancelled, key, request))
        self._executor.submit(self._run_next)
        return future

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _run_next(self) -> None:
        with self._lock:
            waiting = (key for key in self._keys.values() if key.by_request)
            key = min(waiting, key=lambda each: (each.running / each.weight, each.seconds), default=None)
            if key is None:
                return
            request, jobs = next(iter(key.by_request.items()))
            future, job = next(iter(jobs.items()))
            key.by_request.move_to_end(request)
            key.running += 1
            self._clock = max(self._clock, key.seconds)
            self._remove(key, request, future)
        started = time.thread_time()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:  # A panic in a Rust library is no `Exception`.
                future.set_exception(error)
        with self._lock:
            key.running -= 1
            key.seconds += (time.thread_time() - started) / key.weight
            self._forget_if_idle(key)

    def _drop_if_cancelled(self, key: KeyJobs, request: Hashable, future: Future[Any]) -> None:
        if future.cancelled():
            with self._lock:
                if future in key.by_request.get(request, ()):
                    self._remove(key, request, future)

    def _remove(self, key: KeyJobs, request: Hashable, future: Future[Any]) -> None:
        del key.by_request[request][future]
        if not key.by_request[request]:
            del key.by_request[request]
        self._forget_if_idle(key)

    def _forget_if_idle(self, key: KeyJobs) -> None:
        if not key.running and not key.by_request:
            del self._keys[key.name]
