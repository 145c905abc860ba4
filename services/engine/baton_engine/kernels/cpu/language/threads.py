"""What the thread pool is written in: atomics on int64 words, waiting, and calls through a kernel's address."""

from llvmlite import ir
from numba import types

from baton_engine.kernels.cpu.language.extension import KernelType, primitive
from baton_engine.kernels.cpu.language.processor import PROCESSOR
from baton_engine.kernels.cpu.language.values import BYTES, I32, I64, Pointer, Value, call


@primitive(types.int64)
def load_acquire(word: Pointer) -> Value:
    return word.new(word.builder.load_atomic(word.typed(I64), "acquire", 8, typ=I64))


@primitive()
def store_release(word: Pointer, value: Value) -> None:
    word.builder.store_atomic(value.raw, word.typed(I64), "release", 8)


@primitive(types.int64)
def fetch_add(word: Pointer, amount: Value) -> Value:
    return word.new(word.builder.atomic_rmw("add", word.typed(I64), amount.raw, "acq_rel"))


@primitive()
def spin_wait(yield_core: Value) -> None:
    """Wait a moment. With `yield_core`, offer the core to any other thread that wants it."""
    builder = yield_core.builder
    with builder.if_else((yield_core > 0).raw) as (offer, spin):
        with offer:
            call(builder, "sched_yield", I32)
        with spin:
            if PROCESSOR.is_x86:
                call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.int64)
def read_bytes(file: Value, target: Pointer, count: Value) -> Value:
    return file.new(call(file.builder, "read", I64, file.convert("trunc", I32).raw, target.raw, count.raw))


@primitive(types.int64)
def write_bytes(file: Value, source: Pointer, count: Value) -> Value:
    return file.new(call(file.builder, "write", I64, file.convert("trunc", I32).raw, source.raw, count.raw))


@primitive(types.int64)
def to_address(pointer: Pointer) -> Value:
    return pointer.new(pointer.builder.ptrtoint(pointer.raw, I64))


@primitive(KernelType("pointer", "int64"))
def words_at(address: Value) -> Value:
    return address.new(address.builder.inttoptr(address.raw, BYTES))


@primitive()
def call_kernel(code: Value, arguments: Pointer, item: Value, scratch: Value) -> None:
    kernel = code.builder.inttoptr(code.raw, ir.FunctionType(ir.VoidType(), [BYTES, I64, I64]).as_pointer())
    code.builder.call(kernel, [arguments.raw, item.raw, scratch.raw])
