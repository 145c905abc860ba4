"""What `baton check --device` says of the machine, for a bug report: its software, and how the self-check went."""

import json
import os
import platform
import shutil
import subprocess
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from baton_engine.device import choose_device
from baton_engine.inspection import Report
from baton_engine.sizes import spell_bytes
from baton_engine.startup import start_engine
from baton_shared.errors import StartupError
from baton_shared.model.folder import open_model
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.declare import read
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.model import ModelSettings

TRIAL_MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


def report_device(report: Report) -> None:
    """The versions come first, so that they are there even if the device cannot be opened."""
    report("Baton", f"{_version('baton-llm')} on Python {platform.python_version()}, {platform.platform()}")
    report("Driver", _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"))
    report("torch", f"{torch.__version__}, built for {_gpu_library()}")
    report("Triton", _version("triton"))
    report("Compiler", _first_line(os.environ.get("CC", "gcc"), "--version"))
    settings, devices = read(EngineSettings), read(DeviceSettings)
    report("Device", _describe(choose_device(devices.device, settings.backend, devices.local_rank)))

    with TemporaryDirectory() as path:
        Path(path, "config.json").write_text(json.dumps(TRIAL_MODEL))
        folder = open_model(ModelSettings(path, load_format="dummy"))
        adapters = AdapterSettings(max_loras=2, max_lora_rank=16, allow_runtime_lora=True)
        _, info = start_engine(folder, replace(settings, max_num_seqs=4), adapters, devices=devices)
    if info.fallbacks:
        raise StartupError(f"The self-check of the {info.backend} back end gave up {'; '.join(info.fallbacks)}.")
    compared = "its kernels and graphs agree with the reference" if info.backend == "triton" else "it needs no other"
    report("Self-check", f"a small random model ran on the {info.backend} back end, and {compared}")


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{device}, {platform.machine()}"
    gpu = torch.cuda.get_device_properties(device)
    return f"{device}, {gpu.name}, compute capability {gpu.major}.{gpu.minor}, {spell_bytes(gpu.total_memory)}"


def _gpu_library() -> str:
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    return f"CUDA {torch.version.cuda}" if torch.version.cuda else "no GPU"


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _first_line(program: str, *arguments: str) -> str:
    if shutil.which(program) is None:
        return f"none found: {program} is not on PATH"
    return subprocess.run([program, *arguments], capture_output=True, text=True).stdout.partition("\n")[0]
