"""Estimates the least memory with which a model is worth loading beside others."""

from typing import NamedTuple

from baton_engine.cache_groups import blocks_to_hold
from baton_engine.inspection import RUNTIME_BYTES, Inspection
from baton_engine.kernels.interface import storage_dtypes
from baton_engine.running.device_memory import DeviceMemory
from baton_engine.running.memory import MIN_STATE_PAGES
from baton_engine.sizes import ceil_div, spell_bytes
from baton_shared.errors import StartupError
from baton_shared.machine import free_memory

DEFAULT_POOL_TOKENS = 32_768  # A longer context is kept only where there is room, or under --max-model-len.
DEVICE_RUNTIME_BYTES = 2_000_000_000  # the driver's context, the captured graphs and the largest step


class Footprint(NamedTuple):
    device: str
    device_bytes: int  # that all models may take together
    num_bytes: int  # of all its engines on this device, with their pools
    pool_bytes: int
    num_pools: int


def least_footprint(inspection: Inspection) -> Footprint:
    """An engine of several GPUs is counted on its first, which every such engine shares."""
    engine, settings, tower = inspection.settings.engine, inspection.settings, inspection.architecture.tower
    backend, target = inspection.choose_kernels(lambda: inspection.stored_dtype)
    device, (dtype, kv_dtype) = target.device, storage_dtypes(backend, target)
    weights, block, page = inspection.rank_bytes(device, dtype, kv_dtype)
    config = inspection.scheduler_config(device, dtype)
    tokens = engine.kv_cache_tokens or engine.max_model_len or min(inspection.context, DEFAULT_POOL_TOKENS)
    cross_keys = tower.cross_keys if tower else 0
    pool = block * blocks_to_hold(config.cache_groups, tokens + config.max_step_tokens, cross_keys)
    if page:  # State pages may take half of the budget.
        pool = 2 * max(pool, MIN_STATE_PAGES * page)
    if device.type == "cpu":
        copies = engine.local_engines * ceil_div(settings.parallel.world_size, settings.parallel.nnodes)
        runtime, capacity = RUNTIME_BYTES, free_memory()
    else:
        memory = DeviceMemory(device, settings.devices, local_engines=1)
        copies, runtime, capacity = 1, DEVICE_RUNTIME_BYTES, memory.left_for_pool(lambda: 0).allowed
    if copies * weights > capacity:
        raise StartupError(f"Its weights take {spell_bytes(copies * weights)}, and {spell_bytes(capacity)} is free.")
    return Footprint(str(device), capacity, copies * (weights + runtime + pool), pool, copies)
