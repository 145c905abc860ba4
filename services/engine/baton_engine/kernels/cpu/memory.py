"""Memory straight from the system: zeroed, aligned, and costing nothing until it is touched."""

import contextlib
import mmap

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
ARENA_BYTES = 256 << 20


def reserve(size: int, huge_pages: bool = False) -> Tensor:
    """Bytes that go back to the system with their last view. One touch of a huge page makes all of it resident."""
    try:
        mapping = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"The system refused {size} bytes: {error.strerror}.") from None
    with contextlib.suppress(AttributeError, OSError):  # only Linux has these, and not every Linux
        mapping.madvise(getattr(mmap, "MADV_HUGEPAGE" if huge_pages else "MADV_NOHUGEPAGE"))
    return torch.frombuffer(mapping, dtype=torch.uint8)[:size]


class Arena:
    """Lays weights end to end in huge pages, which spares each step a TLB miss for every 4 KB that it reads."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        if size > len(self._free):
            fresh = reserve(max(size, ARENA_BYTES) + HUGE_PAGE, huge_pages=True)
            self._free = fresh[-fresh.data_ptr() % HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype)


class Workspace:
    """Memory for what one kernel hands to the next. A captured step keeps the memory that it was made with."""

    def __init__(self) -> None:
        self._floats = torch.empty(0)

    def floats(self, count: int) -> Tensor:
        """At least that many."""
        if count > len(self._floats):
            self._floats = reserve(4 << count.bit_length()).view(torch.float32)
        return self._floats
