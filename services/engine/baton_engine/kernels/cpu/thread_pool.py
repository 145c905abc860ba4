"""Runs a program, which is a list of operations, on the calling thread and on background threads, with no Python.

The calling thread splits an operation's work items into one queue for each thread. A thread empties its own queue,
which keeps its reads sequential, and then steals from the others. An operation is done when its items are, so nobody
waits for a thread that is asleep or has lost its core, unless that thread holds an item.
"""

import ctypes
import os
import struct
import threading
import weakref
from functools import cache
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from baton_engine.kernels.cpu.compiler import address_of
from baton_engine.kernels.cpu.language.extension import STORED, Words, inline
from baton_engine.kernels.cpu.language.threads import (
    call_kernel,
    fetch_add,
    load_acquire,
    read_bytes,
    spin_wait,
    store_release,
    to_address,
    words_at,
    write_bytes,
)
from baton_engine.kernels.cpu.memory import reserve

# An operation is a list of 64-bit words: these three, and then the kernel's arguments.
CODE, ITEMS, LENGTH, ARGUMENTS = range(4)

# The words that the threads share. Those that different threads write lie on different cache lines.
LINE_WORDS = 16
THREADS, SCRATCH, SCRATCH_BYTES, WAKE_PIPE = range(4)
OPERATION, DONE_ITEMS, SLEEPERS, PIPE_BUFFER, QUEUES = (LINE_WORDS * line for line in range(1, 6))

# A queue is one word, so that one atomic addition takes an item: its end in the high half, its next item in the low.
NEXT_ITEM_MASK = 0xFFFFFFFF

SPINS = 1000  # about 20 microseconds
YIELDS = 4000  # A background thread then sleeps, after about 2 ms without work: more than lies between two steps.


def encode_operation(code: int, items: int, arguments: Any) -> bytes:
    """`arguments` is a kernel's NamedTuple. A tensor that the kernel will not read may be None."""
    layout, fields = _layout(arguments.__class__)
    words = [code, items, layout.size // 8]
    for (name, kind, dtype), value in zip(fields, arguments, strict=True):
        if kind == "number":
            words.append(value)
        elif value is None:
            words += (0, 0) if kind == "matrix" else (0,)
        else:
            strides = value.stride()
            if dtype is not None and (value.dtype is not dtype or strides[-1] != 1):
                _check(value, dtype, f"{type(arguments).__name__}.{name}")
            words += (value.data_ptr(), strides[-2]) if kind == "matrix" else (value.data_ptr(),)
    return layout.pack(*words)


def _check(tensor: Tensor, dtype: torch.dtype, name: str) -> None:
    """The stride of the columns does not matter if there is only one, or no element at all."""
    if tensor.dtype != dtype or (tensor.shape[-1] > 1 and tensor.numel()):
        raise TypeError(f"{name} must be {dtype} with adjacent columns, not {tensor.dtype} with {tensor.stride()}")


@cache
def _layout(arguments: Any) -> tuple[struct.Struct, list[tuple[str, str, torch.dtype | None]]]:
    """How to pack an operation with this class of arguments, and the (name, kind, dtype) of each field."""
    codes = "q" * ARGUMENTS
    fields: list[tuple[str, str, torch.dtype | None]] = []
    for name, annotation in arguments.__annotations__.items():
        if annotation in (int, bool, float):
            codes += "d" if annotation is float else "q"
            fields.append((name, "number", None))
        else:
            _, kind, element = get_args(annotation)
            codes += "qq" if kind == "matrix" else "q"
            fields.append((name, kind, None if element == STORED else getattr(torch, element)))
    return struct.Struct(codes), fields


@inline
def _has_item(queue_word: int) -> bool:
    return queue_word & NEXT_ITEM_MASK < queue_word >> 32


@inline
def _run_items(shared: Words, thread: int) -> int:
    """Run items until no queue has any, and return how many were run."""
    threads, done = shared[THREADS], 0
    for turn in range(thread, thread + threads):
        queue = shared + QUEUES + LINE_WORDS * (turn if turn < threads else turn - threads)
        while _has_item(load_acquire(queue)):
            taken = fetch_add(queue, 1)
            if not _has_item(taken):
                break
            # The calling thread cannot move on while an item is held, so this is the item's own operation.
            operation = words_at(load_acquire(shared + OPERATION))
            scratch = shared[SCRATCH] + thread * shared[SCRATCH_BYTES]
            call_kernel(operation[CODE], operation + ARGUMENTS, taken & NEXT_ITEM_MASK, scratch)
            done += 1
    return done


def run_program(shared: Words, program: Words, length: int) -> None:
    threads, at = shared[THREADS], 0
    while at < length:
        operation = program + at
        items = operation[ITEMS]
        at += operation[LENGTH]
        if items == 1:
            call_kernel(operation[CODE], operation + ARGUMENTS, 0, shared[SCRATCH])
            continue
        store_release(shared + OPERATION, to_address(operation))
        target = load_acquire(shared + DONE_ITEMS) + items
        for thread in range(threads):
            start, end = items * thread // threads, items * (thread + 1) // threads
            store_release(shared + QUEUES + LINE_WORDS * thread, end << 32 | start)
        sleepers = min(load_acquire(shared + SLEEPERS), 8 * LINE_WORDS)  # Each byte in the pipe wakes one.
        if sleepers > 0:
            fetch_add(shared + SLEEPERS, -max(0, write_bytes(shared[WAKE_PIPE], shared + PIPE_BUFFER, sleepers)))
        fetch_add(shared + DONE_ITEMS, _run_items(shared, 0))
        waited = 0
        while load_acquire(shared + DONE_ITEMS) != target:
            waited += 1
            spin_wait(yield_core=waited > SPINS)


def background_loop(shared: Words, thread: int, wake_pipe: int) -> None:
    """Sleep on the pipe, work while there is work, and return when the pipe is closed."""
    while True:
        fetch_add(shared + SLEEPERS, 1)
        bytes_read = -1
        while bytes_read < 0:  # a signal interrupts the read
            bytes_read = read_bytes(wake_pipe, shared + PIPE_BUFFER, 1)
        if bytes_read == 0:
            return
        waited = 0
        while waited < SPINS + YIELDS:
            if _has_item(load_acquire(shared + QUEUES + LINE_WORDS * thread)):
                fetch_add(shared + DONE_ITEMS, _run_items(shared, thread))
                waited = 0
            else:
                waited += 1
                spin_wait(yield_core=waited > SPINS)


class ThreadPool:
    """The background threads end when the pool is collected. Calls through ctypes release the GIL."""

    def __init__(self, threads: int) -> None:
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64)
        self._run_program = signature(address_of(run_program))
        self._lock = threading.Lock()
        # A background thread may be the last to hold this. If it were a tensor, freeing it at exit would abort Python.
        self._shared = np.zeros(QUEUES + LINE_WORDS * threads, np.int64)
        self._address = self._shared.ctypes.data
        self._shared[THREADS] = self.threads = threads
        self._scratch_floats = 0
        self.reserve_scratch(1 << 16)
        read_end, write_end = os.pipe()
        self._shared[WAKE_PIPE] = write_end
        weakref.finalize(self, os.close, write_end).atexit = False  # at exit, the threads are best left asleep
        for thread in range(1, threads):
            arguments = address_of(background_loop), self._shared, thread, os.dup(read_end)
            threading.Thread(target=_background_thread, args=arguments, name=f"kernels-{thread}", daemon=True).start()
        os.close(read_end)

    def reserve_scratch(self, floats: int) -> None:
        """Give each thread at least this much scratch memory from now on."""
        if floats > self._scratch_floats:
            with self._lock:
                self._scratch_floats = 1 << floats.bit_length()
                self._scratch = reserve(4 * self._scratch_floats * self.threads)
                self._shared[[SCRATCH, SCRATCH_BYTES]] = self._scratch.data_ptr(), 4 * self._scratch_floats

    def run(self, program: bytes) -> None:
        """Run encoded operations in order. Each sees all that those before it wrote."""
        with self._lock:
            self._run_program(self._address, program, len(program) // 8)


def _background_thread(code: int, shared: np.ndarray, thread: int, wake_pipe: int) -> None:
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(code)(shared.ctypes.data, thread, wake_pipe)
    os.close(wake_pipe)
