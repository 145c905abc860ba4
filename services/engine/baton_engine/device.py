"""Chooses the device, its back end and its types, or says why the ones asked for cannot work."""

import logging
import os
import re
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from baton_engine.kernels.interface import Target
from baton_shared.errors import StartupError
from baton_shared.machine import usable_cores
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings

log = logging.getLogger(__name__)

DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu", "hpu")
DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "float16": torch.float16,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
}
KV_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
}
INSTALL = "Install the build of torch for this GPU and driver from https://pytorch.org/get-started/locally/"
SLOW_QUANTIZED = "It widens quantized weights at every step, so a 16-bit model is many times faster on it."
OR_CPU = "or pass --device cpu to run on the processor."


def choose_kernels(
    settings: EngineSettings, devices: DeviceSettings, stored_dtype: Callable[[], torch.dtype]
) -> tuple[str, Target]:
    """The back end and its target. `stored_dtype` may download the weights, so it is asked after the device."""
    device = choose_device(devices.device, settings.backend, devices.local_rank)
    backend = choose_backend(settings.backend, device)
    dtype = DTYPES.get(settings.dtype) or native_dtype(stored_dtype(), device)
    threads = settings.threads or max(1, usable_cores() // settings.local_engines)
    target = choose_target(devices, device, backend, dtype, threads)
    return backend, replace(target, bfloat16_products=settings.dtype == "bfloat16")


def choose_device(name: str, backend: str = "auto", local_rank: int = 0) -> torch.device:
    """A GPU is tried out, and becomes this thread's current one. A machine's engines take its GPUs in turn."""
    if name == "auto":
        name = "cpu" if backend == "cpu" else _find_device()
    kind, _, index = name.partition(":")
    if not re.fullmatch(rf"({'|'.join(DEVICE_TYPES)})(:(0|[1-9][0-9]?))?", name):
        raise StartupError(f"--device cannot be {name!r}: it must be auto, {', '.join(DEVICE_TYPES)} or like cuda:1.")
    if kind == "cpu":
        return torch.device("cpu")
    if kind == "cuda":
        return _open_cuda(int(index) if index else None, local_rank)
    if not _is_available(kind):
        raise StartupError(f"--device {name}: torch {torch.__version__} finds no such device. {INSTALL}, {OR_CPU}")
    if index and kind != "mps":
        module = torch.get_device_module(kind)
        if int(index) >= (count := module.device_count()):
            raise StartupError(f"--device {name} is not there: torch sees {count} such devices, counted from 0.")
        module.set_device(int(index))
    return torch.device(name)


def choose_backend(name: str, device: torch.device) -> str:
    if name == "auto":
        if device.type != "cuda":
            return "cpu" if device.type == "cpu" else "reference"
        if obstacle := _triton_obstacle(device):
            log.warning("Using the slow reference back end, because %s. %s", obstacle, SLOW_QUANTIZED)
        return "reference" if obstacle else "triton"
    if name == "cpu" and device.type != "cpu":
        raise StartupError(f"--backend cpu cannot run on --device {device}. Leave out one of the two.")
    if name == "triton" and (obstacle := _triton_obstacle(device)):
        raise StartupError(f"--backend triton cannot run, because {obstacle}. Leave out --backend.")
    return name


def choose_target(
    settings: DeviceSettings, device: torch.device, backend: str, dtype: torch.dtype, threads: int
) -> Target:
    kv_dtype = KV_DTYPES.get(settings.kv_cache_dtype)
    if kv_dtype == torch.float8_e4m3fn and device.type == "mps":
        raise StartupError("--kv-cache-dtype fp8 cannot be used on mps, which has no such type. Leave it out.")
    if kv_dtype == torch.bfloat16 and backend == "cpu":
        raise StartupError("--kv-cache-dtype bfloat16 cannot be used on the cpu back end. Use float16, float32 or fp8.")
    if settings.deterministic and backend == "reference":
        raise StartupError("--deterministic needs the triton or cpu back end, as torch's products depend on the batch.")
    if device.type == "cpu" and settings.gpu_memory_utilization != DeviceSettings.gpu_memory_utilization:
        log.warning("--gpu-memory-utilization has no effect on a CPU, where --kv-cache-tokens sizes the KV pool")
    if device.type != "cpu" and not settings.deterministic:
        log.info("On this device rounding may depend on the batch; --deterministic prevents that")
    return Target(device, dtype, threads, kv_dtype, settings.deterministic)


def smaller_weights_advice(backend: str, quantization: str | None) -> str:
    """What to do about weights that do not fit. On the reference back end, int8 would give about a token a second."""
    if quantization == "int4" or backend == "reference":
        return "Try a smaller model"
    return f"Try --quantization {'int4' if quantization else 'int8 or int4'}, or a smaller model"


def check_device_for_ranks(device: torch.device, local_ranks: int) -> None:
    if device.type not in ("cpu", "cuda"):
        raise StartupError(f"A model can be spread over NVIDIA GPUs or CPUs, but not over {device.type} devices.")
    if device.type == "cuda" and (count := torch.cuda.device_count()) < local_ranks:
        raise StartupError(
            f"This host runs {local_ranks} ranks, each with a GPU of its own, but torch sees {count}. "
            "Lower --tensor-parallel-size or --pipeline-parallel-size, or add hosts with --nnodes."
        )


def native_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """What `--dtype auto` makes of the checkpoint's type."""
    if dtype == torch.bfloat16 and _is_before_ampere(device):
        log.warning("This GPU has no bfloat16, so the model runs in float16; if it overflows, pass --dtype float32")
        return torch.float16
    return dtype


def _find_device() -> str:
    """Apple's GPU is used only on request, since there the cpu back end is the one that is batch-invariant."""
    if torch.cuda.is_available() or _has_nvidia_gpu():
        return "cuda"
    return next((kind for kind in ("xpu", "hpu") if _is_available(kind)), "cpu")


def _has_nvidia_gpu() -> bool:
    """Whether this process has been given one, whatever torch thinks. The second path is the driver under WSL."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so").exists()


def _is_available(kind: str) -> bool:
    if kind == "hpu":
        if find_spec("habana_frameworks") is None:
            return False
        import_module("habana_frameworks.torch")  # which adds `torch.hpu`
    return bool(torch.get_device_module(kind).is_available())


def _open_cuda(index: int | None, local_rank: int) -> torch.device:
    if not torch.backends.cuda.is_built():
        raise StartupError(f"torch {torch.__version__} has no CUDA, so it cannot use the GPU. {INSTALL}, {OR_CPU}")
    try:
        torch.cuda.init()  # raises the driver's own reason, which `is_available` hides
        count = torch.cuda.device_count()
        index = local_rank % count if index is None else index
        if index >= count:
            raise StartupError(f"--device cuda:{index} is not there: torch sees {count} GPUs, counted from cuda:0.")
        torch.cuda.set_device(index)
        _run_a_kernel(index)
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"torch {torch.__version__} cannot use the GPU: {reason}\n{INSTALL}, update the driver, {OR_CPU}"
        ) from None
    return torch.device("cuda", index)


def _run_a_kernel(index: int) -> None:
    """A build that has no code for this chip fails only here."""
    torch.ones(1, device=torch.device("cuda", index)).item()


def _triton_obstacle(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"the triton back end does not run on {device.type}"
    if find_spec("triton") is None:
        return "the triton package is not installed"
    return "Triton needs a GPU of compute capability 8.0 or later" if _is_before_ampere(device) else None


def _is_before_ampere(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0)
