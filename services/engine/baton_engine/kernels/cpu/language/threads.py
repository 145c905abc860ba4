"""Atomics on int64 words, waiting, and calls through a kernel's address."""

from llvmlite import ir
from numba import types

from baton_engine.kernels.cpu.language.extension import primitive
from baton_engine.kernels.cpu.language.processor import PROCESSOR
from baton_engine.kernels.cpu.language.values import BYTES, I32, I64, Address, Value, call


@primitive(types.int64)
def acquire(word: Address) -> Value:
    return word.new(word.builder.load_atomic(word.typed(I64), "acquire", 8, typ=I64))


@primitive()
def release(word: Address, value: Value) -> None:
    word.builder.store_atomic(value.raw, word.typed(I64), "release", 8)


@primitive(types.int64)
def fetch_add(word: Address, amount: Value) -> Value:
    return word.new(word.builder.atomic_rmw("add", word.typed(I64), amount.raw, "acq_rel"))


@primitive()
def relax(generous: Value) -> None:
    """Wait a moment, and if `generous`, offer the core to any other thread that wants it."""
    builder = generous.builder
    with builder.if_else((generous > 0).raw) as (offer, spin):
        with offer:
            call(builder, "sched_yield", I32)
        with spin:
            if PROCESSOR.is_x86:
                call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.int64)
def read_bytes(file: Value, target: Address, count: Value) -> Value:
    return file.new(call(file.builder, "read", I64, file.convert("trunc", I32).raw, target.raw, count.raw))


@primitive(types.int64)
def write_bytes(file: Value, source: Address, count: Value) -> Value:
    return file.new(call(file.builder, "write", I64, file.convert("trunc", I32).raw, source.raw, count.raw))


@primitive()
def call_kernel(code: Value, arguments: Address, item: Value, scratch: Value) -> None:
    kernel = code.builder.inttoptr(code.raw, ir.FunctionType(ir.VoidType(), [BYTES, I64, I64]).as_pointer())
    code.builder.call(kernel, [arguments.raw, item.raw, scratch.raw])
