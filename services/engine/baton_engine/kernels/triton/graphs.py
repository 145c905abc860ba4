"""Records a step as a CUDA graph, so that its hundreds of launches cost the host one call."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

# Above the last, a step is long enough to hide its launches.
DECODE_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
TOKEN_BUCKETS = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512)


def buckets(sizes: tuple[int, ...], max_rows: int) -> list[int]:
    return sorted({min(rows, max_rows) for rows in sizes})


class GraphRecorder:
    """All graphs take their scratch memory from one pool.

    That is safe in any order of replay, because they run one at a time and leave their results in the caller's buffers.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # No graph is ever destroyed, not even one whose capture failed. torch would free the cuBLAS workspace that the
        # others use, and with the last graph the pool.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        # Compiling a kernel and giving cuBLAS its workspace for this stream cannot be recorded, so run the step first.
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            step()
        main.wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        # If a capture fails, `torch.cuda.graph` leaves its stream current; the outer context puts ours back.
        # "thread_local" lets other threads, such as NCCL's watchdog, go on calling CUDA.
        with (
            _no_collection(),
            torch.cuda.stream(main),
            torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
        ):
            step()
        return graph.replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old graph or a compiled kernel in the middle of a capture spoils it, and torch does not prevent it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
