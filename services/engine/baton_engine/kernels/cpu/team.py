"""Runs a list of operations on the calling thread and its helpers, with no Python between them.

The leader deals an operation's items into one queue for each thread. A thread empties its own queue, which keeps its
reads sequential, and then takes from the others. An operation is done when its items are, so nobody waits for a thread
that is asleep or has lost its core, unless that thread holds an item.
"""

import ctypes
import os
import threading
import weakref

import numpy as np
from numba import types

from baton_engine.kernels.cpu.compiler import address_of
from baton_engine.kernels.cpu.descriptor import HEADER_WORDS
from baton_engine.kernels.cpu.language.extension import KernelType, Words, inline, primitive
from baton_engine.kernels.cpu.language.threads import (
    acquire,
    call_kernel,
    fetch_add,
    read_bytes,
    relax,
    release,
    write_bytes,
)
from baton_engine.kernels.cpu.language.values import BYTES, I64, Address, Value
from baton_engine.kernels.cpu.memory import reserve

# The shared words. Those that different threads write lie a LINE apart.
LINE = 16
THREADS, SCRATCH, SCRATCH_BYTES, ALARM = range(4)
OPERATION, DONE, SLEEPERS, JUNK, QUEUES = (LINE * line for line in range(1, 6))

SPINS = 1000  # about 20 microseconds
YIELDS = 500  # a helper then sleeps, after about 300 microseconds without work


@primitive(types.int64)
def _to_number(pointer: Address) -> Value:
    return pointer.new(pointer.builder.ptrtoint(pointer.raw, I64))


@primitive(KernelType("pointer", "int64"))
def _to_words(number: Value) -> Value:
    return number.new(number.builder.inttoptr(number.raw, BYTES))


@inline
def _work(team: Words, thread: int) -> int:
    """Run items until none is left. A queue is one word: its end in the high half and its next item in the low."""
    done = 0
    for turn in range(thread, thread + team[THREADS]):
        queue = team + QUEUES + LINE * (turn if turn < team[THREADS] else turn - team[THREADS])
        while True:
            ticket = acquire(queue)
            if ticket & 0xFFFFFFFF < ticket >> 32:
                ticket = fetch_add(queue, 1)
            if ticket & 0xFFFFFFFF >= ticket >> 32:
                break
            # The leader cannot move on while an item is held, so this is the operation that the ticket is for.
            operation = _to_words(acquire(team + OPERATION))
            scratch = team[SCRATCH] + thread * team[SCRATCH_BYTES]
            call_kernel(operation[0], operation + HEADER_WORDS, ticket & 0xFFFFFFFF, scratch)
            done += 1
    return done


def lead(team: Words, program: Words, length: int) -> None:
    threads, at = team[THREADS], 0
    while at < length:
        operation = program + at
        items = operation[1]
        at += operation[2]
        if items == 1:
            call_kernel(operation[0], operation + HEADER_WORDS, 0, team[SCRATCH])
            continue
        release(team + OPERATION, _to_number(operation))
        target = acquire(team + DONE) + items
        for thread in range(threads):
            start, end = items * thread // threads, items * (thread + 1) // threads
            release(team + QUEUES + LINE * thread, end << 32 | start)
        sleepers = min(acquire(team + SLEEPERS), 8 * LINE)
        if sleepers > 0:
            fetch_add(team + SLEEPERS, -max(0, write_bytes(team[ALARM], team + JUNK, sleepers)))
        fetch_add(team + DONE, _work(team, 0))
        waited = 0
        while acquire(team + DONE) != target:
            waited += 1
            relax(waited > SPINS)


def assist(team: Words, thread: int, alarm: int) -> None:
    """Sleep on a pipe, work while there is work, and return when the pipe is closed."""
    while True:
        fetch_add(team + SLEEPERS, 1)
        woken = -1
        while woken < 0:  # a signal interrupts the read
            woken = read_bytes(alarm, team + JUNK, 1)
        if woken == 0:
            return
        waited = 0
        while waited < SPINS + YIELDS:
            ticket = acquire(team + QUEUES + LINE * thread)
            if ticket & 0xFFFFFFFF < ticket >> 32:
                fetch_add(team + DONE, _work(team, thread))
                waited = 0
            else:
                waited += 1
                relax(waited > SPINS)


class Team:
    """The helpers end when the team is collected. Calls through ctypes release the GIL."""

    def __init__(self, threads: int) -> None:
        self._lead = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64)(address_of(lead))
        self._lock = threading.Lock()
        # Not a tensor: a helper may be the last to hold it, and freeing one on a daemon thread at exit aborts Python.
        self._words = np.zeros(QUEUES + LINE * threads, np.int64)
        self._address = self._words.ctypes.data
        self._words[THREADS] = self.threads = threads
        self._scratch_floats = 0
        self.need_scratch(1 << 16)
        alarm_in, alarm_out = os.pipe()
        self._words[ALARM] = alarm_out
        weakref.finalize(self, os.close, alarm_out).atexit = False  # at exit, helpers are best left asleep
        for thread in range(1, threads):
            arguments = address_of(assist), self._words, thread, os.dup(alarm_in)
            threading.Thread(target=_assist, args=arguments, name=f"kernels-{thread}", daemon=True).start()
        os.close(alarm_in)

    def need_scratch(self, floats: int) -> None:
        """Give each thread at least this much scratch memory from now on."""
        if floats > self._scratch_floats:
            with self._lock:
                self._scratch_floats = 1 << floats.bit_length()
                self._scratch = reserve(4 * self._scratch_floats * self.threads)
                self._words[[SCRATCH, SCRATCH_BYTES]] = self._scratch.data_ptr(), 4 * self._scratch_floats

    def run(self, program: bytes) -> None:
        """Run descriptors in order. Each sees all that those before it wrote."""
        with self._lock:
            self._lead(self._address, program, len(program) // 8)


def _assist(code: int, words: np.ndarray, thread: int, alarm: int) -> None:
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(code)(words.ctypes.data, thread, alarm)
    os.close(alarm)
