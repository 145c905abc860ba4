"""Measures how much of a GPU's memory is left for the KV pool."""

from collections.abc import Callable

import torch

from baton_engine.running.memory import TOWER_OUTPUT_BYTES, MemoryBudget
from baton_engine.sizes import ceil_div
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.device import DeviceSettings

MARGIN_BYTES = 256 << 20  # for the allocator's rounding, and for kernels and graphs that are first needed later


def pool_budget(total: int, free_at_start: int, free_at_peak: int, utilization: float) -> int:
    """The bytes that a pool may take. `free_at_peak` is with the weights, the graphs and the largest step, but no pool.

    `utilization` bounds this engine's own share, and what other programs hold bounds it too.
    """
    own = max(0, free_at_start - free_at_peak)
    return max(0, min(int(utilization * total) - own, free_at_peak - MARGIN_BYTES))


class DeviceMemory:
    """Make one before the weights are loaded."""

    def __init__(self, device: torch.device, settings: DeviceSettings, local_engines: int) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        uses_every_gpu = device.type == "cuda" and ":" not in settings.device
        self._sharers = ceil_div(local_engines, self._module.device_count() if uses_every_gpu else 1)
        self._utilization = settings.gpu_memory_utilization / self._sharers
        self._free_at_start, self._total = self._measure()
        self._kept = 0

    def keep_for_adapters(self, settings: AdapterSettings, size: int) -> None:
        """For an estimate. Start-up reserves their memory before it measures."""
        if settings.are_expected:
            self._kept += size

    def keep_for_tower_outputs(self) -> None:
        """Their cache fills as requests come."""
        self._kept += TOWER_OUTPUT_BYTES

    def left_for_pool(self, reach_peak: Callable[[], int]) -> MemoryBudget:
        """`reach_peak` returns the bytes of its own small pool.

        torch's allocator keeps the largest step's scratch memory for reuse, so afterwards that does not count as free.
        """
        if self._device.type != "hpu":  # which cannot hand memory back
            self._module.empty_cache()  # What loading and the self-check left there is not needed again.
        trial_pool_bytes = reach_peak()
        free = self._measure()[0] + trial_pool_bytes
        free_at_start = self._free_at_start
        if self._sharers > 1 and self._device.type != "mps":
            # The other engines are loading too, so only the allocator knows which part is this one's.
            free_at_start = free + self._module.memory_reserved(self._device) - trial_pool_bytes
        free -= self._kept
        allowed = pool_budget(self._total, free_at_start, free, self._utilization)
        return MemoryBudget(max(0, free - MARGIN_BYTES), allowed)

    def _measure(self) -> tuple[int, int]:
        """(free, total)"""
        self._module.synchronize()
        if self._device.type == "mps":
            total = self._module.recommended_max_memory()
            return total - self._module.driver_allocated_memory(), total
        free, total = self._module.mem_get_info(self._device)
        return free, total


def device_memory(device: torch.device, settings: DeviceSettings, local_engines: int) -> DeviceMemory | None:
    """None for a CPU, where no step needs measuring: the pool takes a share of the host's memory."""
    return None if device.type == "cpu" else DeviceMemory(device, settings, local_engines)
