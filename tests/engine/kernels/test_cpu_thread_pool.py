"""The cpu back end's threads, its replay of a step, and the memory that it takes."""

import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import Target
from tests.support.kernel_cases import Rig


def cpu_kernels(threads):
    return create_kernels("cpu", Target(torch.device("cpu"), torch.bfloat16, threads))


def kernels_and_threads(threads):
    before = set(threading.enumerate())
    kernels = cpu_kernels(threads)
    return kernels, set(threading.enumerate()) - before


def test_replay_reads_new_contents_and_keeps_its_buffers_alive():
    rig = Rig(cpu_kernels(2))
    weight, x, out = rig.weight(70, 40, "bfloat16"), torch.zeros(3, 40), torch.empty(3, 70)

    def step():
        hidden = torch.empty(3, 70)
        rig.kernels.linear(hidden, x, packed)
        rig.kernels.activate(out, hidden, "relu")

    packed = rig.kernels.pack(weight)
    replay = rig.kernels.capture(step)
    bystanders = [torch.zeros(3, 70) for _ in range(20)]
    for _ in range(3):
        x.copy_(rig.random(3, 40))
        replay()
        torch.testing.assert_close(out, (x @ weight.dequantize().T).relu())
    assert not any(tensor.any() for tensor in bystanders)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "operation", [lambda x: x.add_(1), lambda x: x.T.reshape(-1), lambda x: x[0, 0].item(), lambda x: x.half()]
)
def test_capture_refuses_a_torch_operation_which_a_replay_would_leave_out(operation, inference):
    kernels, x = cpu_kernels(1), torch.ones(3, 4)
    with torch.inference_mode(inference):
        kernels.capture(lambda: kernels.scale(x[1:].reshape(4, 2).split(1, dim=1)[0], 2.0))()
        with pytest.raises(RuntimeError, match="a replay would leave out"):
            kernels.capture(lambda: operation(x))
    assert x.sum() == 16


def test_replay_of_an_int8_product_outlives_a_larger_step():
    rig = Rig(cpu_kernels(2))
    weight, x, out = rig.kernels.pack(rig.weight(70, 128, "int8-groups")), torch.zeros(3, 128), torch.empty(3, 70)
    replay = rig.kernels.capture(lambda: rig.kernels.linear(out, x, weight))
    many, expected = rig.random(500, 128), torch.empty(500, 70)
    rig.kernels.linear(expected, many, weight)  # Its rounded inputs need a new buffer.
    x.copy_(many[-3:])
    replay()
    assert torch.equal(out, expected[-3:])


def test_a_step_too_long_to_go_without_reporting_progress_is_not_replayed(monkeypatch):
    monkeypatch.setattr("baton_engine.kernels.cpu.backend.MAX_CAPTURED_PRODUCTS", 3 * 70 * 40)
    rig, buckets = Rig(cpu_kernels(1)), []
    for _ in range(4):
        rig.kernels.pack(rig.weight(70, 40, "bfloat16"))
        buckets.append(rig.kernels.buckets(64))
    assert buckets == [[1, 2, 3], [1], [1], []]


def test_every_item_runs_once_and_after_the_operation_before_it_with_more_threads_than_cores():
    kernels = cpu_kernels(8)
    x, y, rows = torch.arange(37.0)[:, None].repeat(1, 64), torch.empty(37, 64), torch.arange(37).roll(1).int()

    def step():
        for factor in (2.0, 0.5) * 37:
            kernels.gather_rows(y, x, rows)
            kernels.scale(y, factor)
            kernels.gather_rows(x, y, rows)

    replay, expected = kernels.capture(step), x.clone()
    for _ in range(100):
        replay()
    assert torch.equal(x, expected)


def test_two_callers_can_share_one_back_end():
    kernels, tensors = cpu_kernels(2), torch.ones(2, 50, 500)

    def work(x):
        for factor in (2.0, 0.5) * 200:
            kernels.scale(x, factor)

    with ThreadPoolExecutor(2) as callers:
        list(callers.map(work, tensors))
    assert (tensors == 1).all()


def test_idle_threads_sleep():
    kernels, (idle,) = kernels_and_threads(2)
    kernels.scale(torch.ones(64, 64), 2.0)
    deadline, readings = time.monotonic() + 60, []
    while len(readings) < 3 or readings[-1] != readings[-3]:
        assert time.monotonic() < deadline
        time.sleep(0.1)
        readings.append({thread.id: thread[1:] for thread in psutil.Process().threads()}.get(idle.native_id))


def test_threads_end_with_their_back_end():
    kernels, background = kernels_and_threads(3)
    kernels.scale(torch.ones(64, 64), 2.0)
    del kernels
    gc.collect()
    for each in background:
        each.join(60)
    assert [each.is_alive() for each in background] == [False, False]


def test_pool_takes_memory_only_where_it_is_written():
    kernels, rows = cpu_kernels(1), torch.ones(64, 512)
    before = psutil.Process().memory_info().rss
    cache = kernels.new_cache((1 << 30) // kernels.block_bytes(4, 128), 4, 128)
    kernels.rotate_and_store(None, rows, rows, cache, torch.arange(64, dtype=torch.int32) * 8000)
    assert psutil.Process().memory_info().rss - before < 32 << 20


def test_process_exits_cleanly_while_threads_are_ending_or_asleep():
    script = """
import sys
from baton_engine.kernels.cpu.thread_pool import ThreadPool
sys.setswitchinterval(1e-5)
kept, dropped = ThreadPool(3), [ThreadPool(4) for _ in range(30)]
del dropped
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
