"""What the kernels need to know of the chip that runs them, and how they are launched on it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from baton_shared.errors import StartupError

TILE_ELEMENTS = 2048  # what one program of a memory-bound kernel takes: 16 for each thread of four warps


@dataclass(frozen=True)
class Chip:
    processors: int
    shared_memory: int  # the most bytes that one program may use
    converts_fp8: bool  # whether it has an instruction that widens e4m3
    launch: Callable[..., object]  # (kernel, grid, *arguments, **constants)

    @property
    def register_options(self) -> dict[str, int]:
        """For a kernel whose buffers let few programs share a processor.

        On NVIDIA's chips with 99 KB of shared memory, the assembler would spill registers to make room for more.
        """
        return {"maxnreg": 255} if 64 << 10 < self.shared_memory < 128 << 10 else {}

    @staticmethod
    def of(device: torch.device) -> "Chip":
        if device.type == "cpu":
            from baton_engine.kernels.triton.interpreter import interpret

            return Chip(processors=4, shared_memory=227 << 10, converts_fp8=False, launch=interpret)
        gpu = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return Chip(gpu.multi_processor_count, 64 << 10, False, launch)
        converts_fp8 = (gpu.major, gpu.minor) >= (8, 9)
        shared_memory = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return Chip(gpu.multi_processor_count, shared_memory, converts_fp8, partial(launch, overlap=gpu.major >= 9))


def launch(
    kernel: Any, grid: tuple[int, ...], *arguments: Any, warmup: bool = False, overlap: bool = False, **constants: Any
) -> Any:
    """Compile the kernel if it is new, and run it unless this is a `warmup`. Returns what was compiled.

    With `overlap`, a kernel that takes OVERLAP is started while the one before it still runs, which hides the launch.
    """
    if "OVERLAP" in kernel.arg_names:
        constants |= {"OVERLAP": True, "launch_pdl": True} if overlap else {"OVERLAP": False}
    return kernel.run(*arguments, grid=grid, warmup=warmup, enable_fp_fusion=True, **constants)


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr):
    """A kernel that takes OVERLAP must call this before it touches anything that an earlier kernel reads or writes."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


def require_launcher(chip: Chip, device: torch.device) -> None:
    """Triton builds its launcher with the machine's C compiler. Without one, every kernel would fail its self-check."""
    try:
        chip.launch(_touch, (1,), torch.zeros(1, device=device))
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise StartupError(
            f"Triton cannot launch a kernel ({type(error).__name__}: {reason}). It needs a C compiler and Python's"
            " headers; on Debian or Ubuntu, run `apt install gcc python3-dev`. --backend reference needs neither, but"
            " is slow."
        ) from None


@triton.jit
def _touch(x):
    tl.store(x, 1)


def rows_per_tile(columns: int) -> int:
    """It follows from the width alone, so a row is summed in the same order in any batch."""
    return max(1, TILE_ELEMENTS // columns)
