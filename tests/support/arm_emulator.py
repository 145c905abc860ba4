"""Makes the cpu back end of this process run its Arm machine code, under qemu, while Python and torch stay native.

Both processes map one piece of memory at the same address. Kernels are linked into it, and a tensor moves into it when
its address is first asked for, so every pointer that a kernel is given means the same on both sides.
"""

import ctypes
import mmap
import os
import struct
import subprocess
from pathlib import Path

import torch

from tests.support.other_processors import compile_for

QEMU, COMPILER, LINKER, OBJCOPY = "qemu-aarch64", *(f"aarch64-linux-gnu-{name}" for name in ("gcc", "ld", "objcopy"))
# Far from where either process puts anything. Only what is touched takes memory, and nothing is used twice.
SHARED_AT, SHARED_BYTES = 0x2000_0000_0000, 16 << 30
# The image of a kernel starts with the address of its function.
LINKER_SCRIPT = "SECTIONS {{ . = {at}; .image : {{ QUAD({name}) *(.*text* .*data* .*bss*) }} /DISCARD/ : {{ *(*) }} }}"

address_of_tensor = torch.Tensor.data_ptr


class Emulator:
    def __init__(self, cpu, library, folder):
        self.folder, self._free = folder, SHARED_AT
        memory = os.memfd_create("shared with qemu")
        os.ftruncate(memory, SHARED_BYTES)
        map_at = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(("mmap", ctypes.CDLL(None)))
        access = mmap.PROT_READ | mmap.PROT_WRITE
        assert map_at(SHARED_AT, SHARED_BYTES, access, mmap.MAP_SHARED, memory, 0) == SHARED_AT

        harness, source = folder / "harness", Path(__file__).with_name("arm_harness.c")
        macros = f"-DSHARED_AT={SHARED_AT}", f"-DSHARED_BYTES={SHARED_BYTES}", f"-DLIBRARY={','.join(library)}"
        subprocess.run([COMPILER, "-static", *macros, source, "-lm", "-o", harness], check=True)
        self._qemu = subprocess.Popen(
            [QEMU, "-cpu", cpu, harness, str(memory)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[memory]
        )
        addresses = struct.unpack(f"{len(library)}q", self._qemu.stdout.read(8 * len(library)))
        self._library = [f"--defsym={name}={at}" for name, at in zip(library, addresses, strict=True)]

    def take(self, size):
        """Whole pages, since qemu slows down where data and code share one."""
        at, self._free = self._free, self._free + size + -size % mmap.PAGESIZE
        assert self._free <= SHARED_AT + SHARED_BYTES
        return at

    def put(self, data):
        return ctypes.memmove(self.take(len(data)), data, len(data))

    def load(self, code, name):
        script, kernel, image = (self.folder / file for file in ("script", "kernel.o", "image"))
        script.write_text(LINKER_SCRIPT.format(at=self._free, name=f'"{name}"'))
        kernel.write_bytes(code)
        subprocess.run([LINKER, "-T", script, *self._library, kernel, "-o", image], check=True)
        subprocess.run([OBJCOPY, "--output-target=binary", image], check=True)
        return ctypes.c_int64.from_address(self.put(image.read_bytes())).value

    def share(self, tensor):
        """Move a tensor, with all its views, and give its new address."""
        storage = tensor.untyped_storage()
        if (size := storage.nbytes()) and not 0 <= storage.data_ptr() - SHARED_AT < SHARED_BYTES:
            at = ctypes.memmove(self.take(size), storage.data_ptr(), size)
            moved = torch.frombuffer((ctypes.c_char * size).from_address(at), dtype=torch.uint8)
            storage._swap_data_ptr_(moved.untyped_storage())
        return address_of_tensor(tensor)

    def call(self, function, *arguments):
        os.write(self._qemu.stdin.fileno(), struct.pack("4q", function, *arguments))
        assert self._qemu.stdout.read(1), f"qemu ended with status {self._qemu.wait()}"


def emulate(processor, cpu, folder):
    """`cpu` is qemu's name for the processor. qemu ends with this process, which holds its input."""
    compile_for(processor)
    from baton_engine.kernels.cpu import compiler, memory, thread_pool

    emulator = Emulator(cpu, sorted(compiler.C_LIBRARY), Path(folder))

    def run(pool, program):
        """With no background threads, the calling one takes the items from every thread's queue."""
        words = emulator.put(pool._shared.tobytes())
        emulator.call(compiler.address_of(thread_pool.run_program), words, emulator.put(program), len(program) // 8)

    compiler.load, thread_pool.ThreadPool.run = emulator.load, run
    thread_pool._background_thread = lambda *_: None
    torch.Tensor.data_ptr = lambda tensor: emulator.share(tensor)
    memory.ARENA_BYTES = 1 << 20  # Moving an arena copies all of it.
