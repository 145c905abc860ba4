"""Inputs and results cross to a device that lags as far behind the host as CUDA allows, and none is overwritten."""

from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from baton_engine.running.staging import HOST_COPIES, Download, Staging, to_device

CUDA = torch.device("cuda", 0)


class LateStream(TorchFunctionMode):
    """Stands in for a CUDA stream on host tensors. It does no copy or launch until an event after it is awaited."""

    def __init__(self):
        super().__init__()
        self.work = deque()

    def __torch_function__(self, function, types, arguments=(), named=None):
        named = {key: value for key, value in (named or {}).items() if key not in ("device", "pin_memory")}
        if function is torch.Tensor.pin_memory:
            return arguments[0].clone()
        if not named.get("non_blocking"):
            return function(*arguments, **named)
        target, source = (
            arguments if function is torch.Tensor.copy_ else (torch.full_like(arguments[0], -1), arguments[0])
        )
        self.work.append(partial(target.copy_, source))
        return target

    def finish(self, marker=None):
        while self.work and (marker is None or marker in self.work):
            self.work.popleft()()


@pytest.fixture
def stream(monkeypatch):
    stream = LateStream()

    class Event:
        def __call__(self):
            pass

        def record(self):
            stream.work.append(self)

        def synchronize(self):
            stream.finish(self)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    with stream:
        yield stream


def test_each_step_reads_its_own_inputs_however_far_the_host_runs_ahead(stream):
    staging, seen = Staging({"ids": ((2,), torch.int32)}, CUDA), []
    for step in range(10):
        staging.host["ids"][:] = step
        staging.upload()
        stream.work.append(lambda: seen.append(staging.device["ids"].tolist()))
    assert len(seen) == 10 - HOST_COPIES  # The host has waited no more than it must.
    stream.finish()
    assert seen == [[step, step] for step in range(10)]


def test_a_download_has_what_the_launches_before_it_wrote(stream):
    ids = to_device(np.array([3, 4], np.int32), CUDA)
    stream.work.append(lambda: ids.mul_(2))
    download = Download([ids], CUDA)
    stream.work.append(lambda: pytest.fail("it waited for the next step too"))
    assert download.wait() == [[6, 8]]
