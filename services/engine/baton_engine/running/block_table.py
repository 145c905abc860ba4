"""Each slot's KV blocks, on the host and on the device."""

import numpy as np
import torch

from baton_engine.running.staging import Array, to_device
from baton_shared.prefix import BLOCK_SIZE


class BlockTable:
    def __init__(self, num_slots: int, max_blocks: int, device: torch.device) -> None:
        self._host = np.zeros((num_slots, max_blocks), np.int32)
        self.device = torch.from_numpy(self._host).to(device)  # on a CPU, the same memory
        self.max_keys = max_blocks * BLOCK_SIZE

    def update(self, changes: list[tuple[int, int, list[int]]]) -> None:
        """Each change is (slot, first index, block ids)."""
        for slot, index, blocks in changes:
            self._host[slot, index : index + len(blocks)] = blocks
        if changes and not self.device.is_cpu:
            width = self._host.shape[1]
            places = np.concatenate([slot * width + index + np.arange(len(blocks)) for slot, index, blocks in changes])
            values = to_device(self._host.reshape(-1)[places], self.device.device)
            self.device.view(-1).index_copy_(0, to_device(places, self.device.device), values)

    def cache_indices(self, slots: Array | int, indices: Array) -> Array:
        """Where in the pool these tokens of these slots lie."""
        places: Array = self._host[slots, indices // BLOCK_SIZE] * BLOCK_SIZE + indices % BLOCK_SIZE
        return places
