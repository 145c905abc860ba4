"""Moves a step's small arrays between host and device without waiting for the device."""

from math import prod
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray
from torch import Tensor

from baton_engine.sizes import ceil_div

Array: TypeAlias = NDArray[Any]

HOST_COPIES = 3  # more than the steps in flight, so that no copy is refilled before the device has read it


class Staging:
    """Named int32 and float32 arrays: filled through `host`, and after `upload` read through `device`.

    The device's tensors never move, so captured steps can use them. On a CPU the two sides are the same memory.
    """

    def __init__(self, fields: dict[str, tuple[tuple[int, ...], torch.dtype]], device: torch.device) -> None:
        size = sum(_padded(shape) for shape, _ in fields.values())
        self._device_words = torch.zeros(size, dtype=torch.int32, device=device)
        self._host_words = [self._device_words]
        if device.type != "cpu":
            pinned = device.type == "cuda"
            self._host_words = [torch.zeros(size, dtype=torch.int32, pin_memory=pinned) for _ in range(HOST_COPIES)]
        self._hosts = [{k: v.numpy() for k, v in _split(words, fields).items()} for words in self._host_words]
        self._uploaded = [torch.cuda.Event() for _ in self._host_words] if device.type == "cuda" else []
        self._turn = 0
        self.device = _split(self._device_words, fields)
        self.host: dict[str, Array] = self._hosts[0]

    def upload(self) -> None:
        """Copy `host` to the device. `host` then names the next copy, whose contents are stale."""
        words = self._host_words[self._turn]
        if words is self._device_words:
            return
        self._device_words.copy_(words, non_blocking=bool(self._uploaded))
        following = (self._turn + 1) % HOST_COPIES
        if self._uploaded:
            self._uploaded[self._turn].record()
            # This blocks only if no one waited for that step: after a failed step, or on a follower rank.
            self._uploaded[following].synchronize()
        self._turn, self.host = following, self._hosts[following]


def _padded(shape: tuple[int, ...]) -> int:
    return ceil_div(prod(shape), 16) * 16  # so that every array starts on a 64-byte line


def _split(words: Tensor, fields: dict[str, tuple[tuple[int, ...], torch.dtype]]) -> dict[str, Tensor]:
    parts = words.split([_padded(shape) for shape, _ in fields.values()])
    return {
        name: part[: prod(shape)].view(dtype).view(shape)
        for (name, (shape, dtype)), part in zip(fields.items(), parts, strict=True)
    }


def to_device(array: Array, device: torch.device) -> Tensor:
    """For arrays whose size varies. The caller does not change the array afterwards."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Download:
    """Tensors on their way to the host. The caller does not write to them before `wait` has returned."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self._tensors = tensors
        self._event = None
        if device.type == "cuda":
            self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            self._event = torch.cuda.Event()
            self._event.record()

    def tensors(self) -> list[Tensor]:
        """Wait until they are on the host."""
        if self._event is not None:
            self._event.synchronize()
        return [tensor.cpu() for tensor in self._tensors]

    def wait(self) -> list[Any]:
        """Each tensor as a list."""
        return [tensor.tolist() for tensor in self.tensors()]
