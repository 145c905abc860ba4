"""Start-up takes the right device and back end, or stops with the fix. Stand-ins answer for the GPUs."""

from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

from baton_engine import device as devices
from baton_engine.device import choose_backend, choose_device, choose_target, native_dtype
from baton_shared.errors import StartupError
from baton_shared.settings.device import DeviceSettings

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def cuda(monkeypatch):
    """Two working sm_90 GPUs. Each stand-in takes only what the real function does."""
    results = {"is_available": True, "init": None, "device_count": 2, "set_device": None}
    calls = {}
    for name, result in (results | {"get_device_capability": (9, 0)}).items():
        calls[name] = create_autospec(getattr(torch.cuda, name), return_value=result)
        monkeypatch.setattr(torch.cuda, name, calls[name])
    calls["kernel"] = create_autospec(devices._run_a_kernel)
    monkeypatch.setattr(devices, "_run_a_kernel", calls["kernel"])
    monkeypatch.setattr(devices, "_has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    return SimpleNamespace(**calls)


def test_a_gpu_is_taken_by_default_with_the_triton_back_end(cuda):
    pytest.importorskip("triton")
    assert (choose_device("auto"), choose_backend("auto", GPU)) == (GPU, "triton")
    cuda.set_device.assert_called_once_with(0)


def test_a_machines_engines_take_its_gpus_in_turn_unless_one_is_named(cuda):
    assert [choose_device("auto", local_rank=rank).index for rank in range(3)] == [0, 1, 0]
    assert choose_device("cuda:0", local_rank=1) == GPU
    with pytest.raises(StartupError, match="sees 2 GPUs"):
        choose_device("cuda:2")


def test_a_gpu_under_a_cpu_build_of_torch_stops_start_up_unless_the_cpu_is_asked_for(cuda, monkeypatch):
    cuda.is_available.return_value = False
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(StartupError, match=r"has no CUDA.*pytorch\.org.*--device cpu"):
        choose_device("auto")
    assert choose_device("cpu") == choose_device("auto", backend="cpu") == CPU


@pytest.mark.parametrize(("call", "reason"), [("init", "driver is too old"), ("kernel", "no kernel image")])
def test_a_gpu_that_torch_cannot_use_stops_start_up_with_the_reason(cuda, call, reason):
    getattr(cuda, call).side_effect = RuntimeError(f"{reason}\nadvice on debugging")
    with pytest.raises(StartupError, match=rf"{reason}\nInstall.*--device cpu"):
        choose_device("auto")


def test_a_hidden_gpu_is_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: False)
    assert choose_device("auto") == CPU


def test_a_gpu_before_ampere_runs_the_reference_in_float16(cuda, caplog):
    cuda.get_device_capability.return_value = (7, 5)
    assert (choose_backend("auto", GPU), native_dtype(torch.bfloat16, GPU)) == ("reference", torch.float16)
    assert "slow reference" in caplog.text and "no bfloat16" in caplog.text
    with pytest.raises(StartupError, match="--backend triton cannot run"):
        choose_backend("triton", GPU)


@pytest.mark.parametrize("kind", ["mps", "xpu", "hpu"])
def test_other_devices_run_the_reference_or_say_that_they_are_missing(kind, monkeypatch):
    monkeypatch.setattr(devices, "_is_available", lambda name: name == kind)
    assert choose_backend("auto", choose_device(kind)) == "reference"
    for backend in ("triton", "cpu"):
        with pytest.raises(StartupError, match=f"--backend {backend} cannot run"):
            choose_backend(backend, torch.device(kind))
    monkeypatch.setattr(devices, "_is_available", lambda name: False)
    with pytest.raises(StartupError, match="finds no such device"):
        choose_device(kind)


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:01", "xpu:٣", "tpu:0"])
def test_a_name_that_is_no_device_is_refused(name):
    with pytest.raises(StartupError, match="--device cannot be"):
        choose_device(name)


def test_no_device_flag_is_ignored_in_silence(caplog):
    def target(backend, **settings):
        return choose_target(DeviceSettings(**settings), CPU, backend, torch.float32, 1)

    assert target("triton", kv_cache_dtype="fp8").kv_dtype == torch.float8_e4m3fn
    assert target("triton", deterministic=True).deterministic
    with pytest.raises(StartupError, match="--deterministic needs"):
        target("reference", deterministic=True)
    target("cpu", gpu_memory_utilization=0.5)
    assert "--gpu-memory-utilization has no effect" in caplog.text
