"""Dot products of bytes, by the best instruction that the processor has.

A lane is an int32, and holds either four bytes or their sum. Sums are exact, so every processor gives the same ones.
"""

from collections.abc import Callable

from llvmlite import ir

from baton_engine.kernels.cpu.language.processor import LANES, PROCESSOR
from baton_engine.kernels.cpu.language.values import I8, I16, I32, Value, call

LARGEST_INPUT = 127  # inputs are never -128, so they can change sign


def has_vnni() -> bool:
    return PROCESSOR.has("avx512vnni") or PROCESSOR.has("avxvnni")


def signed_weight_bias() -> int:
    """What is added to signed weights before they are stored, since VNNI takes only unsigned ones."""
    return 128 if has_vnni() else 0


class ByteSums:
    """For each lane, `start()` plus the products of `count` sets of four weights and four inputs.

    `start` is called as late as it can be, so that its value holds no register meanwhile.
    Weights are from 0 to `largest`, or, if that is None, any int8 plus `signed_weight_bias()`.
    """

    def __init__(self, start: Callable[[], Value], count: int, largest: int | None) -> None:
        self._start, self._is_signed = start, largest is None
        # AVX2 adds pairs of products into int16 lanes. Where they cannot overflow, they are widened only at the end.
        self._is_narrow = (
            PROCESSOR.has("avx2")
            and not has_vnni()
            and largest is not None
            and 2 * count * largest * LARGEST_INPUT < 2**15
        )
        self._is_empty = True

    def add(self, weights: Value, four_inputs: Value) -> None:
        inputs = four_inputs.splat()
        if self._is_empty:
            self.partial = weights.vector([0] * LANES, I32) if self._is_narrow else self._start().splat()
            self._is_empty = False
        if has_vnni():
            lanes = 16 if PROCESSOR.has("avx512vnni") else 8
            name = f"x86.avx512.vpdpbusd.{32 * lanes}"
            self.partial = _by_register(name, lanes, I32, (self.partial, I32), (weights, I32), (inputs, I32))
        elif PROCESSOR.has("avx2"):
            if self._is_signed:  # The inputs take the weights' signs, which also keeps a pair from saturating.
                inputs = _by_register("x86.avx2.psign.b", 8, I8, (inputs, I8), (weights, I8))
                weights = _by_register("x86.avx2.psign.b", 8, I8, (weights, I8), (weights, I8))
            pairs = _by_register("x86.avx2.pmadd.ub.sw", 8, I16, (weights, I8), (inputs, I8))
            if self._is_narrow:
                self.partial = as_lanes(as_lanes(self.partial, I16) + as_lanes(pairs, I16), I32)
            else:
                self.partial += _add_pairs(pairs)
        elif PROCESSOR.has("dotprod"):
            name = "aarch64.neon.sdot.v4i32.v16i8"
            self.partial = _by_register(name, 4, I32, (self.partial, I32), (weights, I8), (inputs, I8))
        else:
            products = as_lanes(weights, I8).convert("sext", I16) * as_lanes(inputs, I8).convert("sext", I16)
            for byte in range(4):
                self.partial += products.shuffle(range(byte, 4 * LANES, 4)).convert("sext", I32)

    def total(self) -> Value:
        return _add_pairs(self.partial) + self._start() if self._is_narrow else self.partial


def look_up(table: Value, codes: Value) -> Value:
    """Replace each byte, which is below 16, by that entry of a table of 16 bytes in four lanes."""
    tables = table.shuffle([*range(4)] * (LANES // 4))
    if PROCESSOR.has("avx512bw"):
        return _by_register("x86.avx512.pshuf.b.512", 16, I8, (tables, I8), (codes, I8))
    if PROCESSOR.has("avx2"):
        return _by_register("x86.avx2.pshuf.b", 8, I8, (tables, I8), (codes, I8))
    if PROCESSOR.is_arm:
        return _by_register("aarch64.neon.tbl1.v16i8", 4, I8, (tables, I8), (codes, I8))
    entries, found = as_lanes(table, I8), as_lanes(codes, I8)
    indices = found
    for index in range(16):
        found = found.masked_fill(indices.compare("==", index), entries.shuffle([index] * 4 * LANES))
    return as_lanes(found, I32)


def as_lanes(vector: Value, lane: ir.IntType) -> Value:
    """The same bits, cut into integers of another width."""
    count = vector.raw.type.count * vector.raw.type.element.width // lane.width
    return vector.new(vector.builder.bitcast(vector.raw, ir.VectorType(lane, count)))


def _add_pairs(pairs: Value) -> Value:
    return _by_register("x86.avx2.pmadd.wd", 8, I32, (pairs, I16), (pairs.vector([0x10001] * LANES, I32), I16))


def _by_register(intrinsic: str, lanes: int, result: ir.IntType, *operands: tuple[Value, ir.IntType]) -> Value:
    """Apply an instruction to `lanes` lanes at a time. Each operand comes with the integers that it is cut into."""
    first, parts = operands[0][0], []
    for at in range(0, LANES, lanes):
        cut = [as_lanes(vector.shuffle(range(at, at + lanes)), lane).raw for vector, lane in operands]
        raw = call(first.builder, f"llvm.{intrinsic}", ir.VectorType(result, 32 * lanes // result.width), *cut)
        parts.append(as_lanes(first.new(raw), I32))
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.raw.type.count), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
