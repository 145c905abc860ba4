"""Integer products on twins: two neighbours along the depth in one lane, which one instruction multiplies and adds.

A weight's twin is stored as two int8. An input's twin, and any twin in a register, is two int16. Tiles know only
float32 lanes, so twins and their int32 sums travel as the bits of such lanes, and no float arithmetic may touch them.
"""

from llvmlite import ir

from baton_engine.kernels.cpu.language.processor import LANES, PROCESSOR
from baton_engine.kernels.cpu.language.values import FLOATS, I16, I32, Address, Value, call

TWINS = "int8x2"  # the stored element
LARGEST_INT16 = 2**15 - 1
MAX_GROUP = 512  # a sum of so many products of an int8 and an int16 fits in an int32
INSTRUCTION, INSTRUCTION_LANES = ("avx512.pmaddw.d.512", 16) if PROCESSOR.has("avx512bw") else ("avx2.pmadd.wd", 8)


def _bits_as(vector: Value, content: ir.Type) -> Value:
    return vector.new(vector.builder.bitcast(vector.raw, content))


def read_twins(source: Address) -> Value:
    return _bits_as(Address(source.builder, source.raw, "int8").read(2 * LANES).convert("sext", I16), FLOATS)


def round_to_twins(first: Value, second: Value) -> Value:
    """Two vectors of floats within the range of an int16, end to end."""
    # The addition rounds to an integer, and leaves it in the low bits.
    rounded = (first + 1.5 * 2**23).shuffle(range(2 * LANES), second + 1.5 * 2**23)
    return _bits_as(rounded.convert("bitcast", I32).convert("trunc", I16), FLOATS)


def multiply_add_twins(weights: Value, twin: Value, sums: Value) -> Value:
    """The bits of `sums` are int32. Such sums are exact, so their order does not matter."""
    halves, result = ir.VectorType(I16, 2 * INSTRUCTION_LANES), ir.VectorType(I32, INSTRUCTION_LANES)
    parts = []
    for at in range(0, LANES, INSTRUCTION_LANES):
        operands = (_bits_as(x.shuffle(range(at, at + INSTRUCTION_LANES)), halves).raw for x in (weights, twin.splat()))
        parts.append(sums.new(call(sums.builder, f"llvm.x86.{INSTRUCTION}", result, *operands)))
    return _bits_as(sums.convert("bitcast", I32) + parts[0].shuffle(range(LANES), parts[-1]), FLOATS)
