"""The narrow types that weights and the KV cache are stored in, and their conversion to and from float32."""

from baton_engine.kernels.cpu.language.processor import LANES, PROCESSOR
from baton_engine.kernels.cpu.language.values import ELEMENTS, F16, F32, I16, I32, Pointer, Value

HALF = LANES // 2
SMALL_FLOATS = {  # mantissa bits, exponent bias, largest finite value
    "float16": (10, 15, 65504.0),
    "float8_e4m3fn": (3, 7, 448.0),
}


def lane_offset(element: str, lane: Value) -> Value:
    """Where a lane lies within a stored vector. Lanes lie in order, except in bfloat16: 0, HALF, 1, HALF + 1, ..."""
    return (lane & (HALF - 1)) * 2 + lane // HALF if element == "bfloat16" else lane


def widen(source: Pointer) -> Value:
    """Read a vector as float32. This is exact."""
    if source.element == "bfloat16":
        return _from_bfloat16(Pointer(source.builder, source.raw, "int32").read(HALF))
    stored = source.read(LANES)
    match source.element:
        case "float16":
            return _from_float16(stored)
        case "float8_e4m3fn":
            # Moved into a float16's fields, the bits mean 1/256 of the value. Bit 14 is then a copy of the sign, and
            # must be set for NaN alone: the one value that carries into that bit when 1 is added.
            bits = stored.convert("sext", I16) << 7
            return _from_float16(bits ^ ((bits + 0x80) & 0x4000)) * 256.0
        case "int8":
            return stored.convert("sitofp", F32)
    return stored


def _from_bfloat16(words: Value) -> Value:
    """A shift widens the low half of each word and a mask the high half, so no lane has to move."""
    if PROCESSOR.register_lanes == LANES:
        twice = words.shuffle([*range(HALF)] * 2)
        return ((twice << words.vector([16] * HALF + [0] * HALF, I32)) & -65536).convert("bitcast", F32)
    # Seeing the mask, LLVM would use a blend, which competes with multiplications for their ports.
    high = words & words.new(I32(-65536)).opaque().splat().shuffle(range(HALF))
    return (words << 16).shuffle(range(LANES), high).convert("bitcast", F32)


def _from_float16(bits: Value) -> Value:
    if PROCESSOR.has_float16:
        return bits.convert("bitcast", F16).convert("fpext", F32)
    words = bits.convert("zext", I32)
    magnitude = words & 0x7FFF
    normal = (magnitude << 13) + ((127 - 15) << 23)
    subnormal = (magnitude.convert("sitofp", F32) * 2.0**-24).convert("bitcast", I32)
    result = normal.masked_fill(magnitude < 0x400, subnormal).masked_fill(magnitude > 0x7BFF, normal | 0x7F800000)
    return (result | ((words & 0x8000) << 16)).convert("bitcast", F32)


def narrow(vector: Value, element: str) -> Value:
    """Round to the nearest finite value of `element`, ties to even. NaN stays NaN."""
    if element == "float32":
        largest = (2 - 2.0**-23) * 2.0**127
        return vector.clamp_min(-largest).clamp_max(largest)
    mantissa, bias, largest = SMALL_FLOATS[element]
    clamped = vector.clamp_min(-largest).clamp_max(largest)
    if element == "float16" and PROCESSOR.has_float16:
        return clamped.convert("fptrunc", F16).convert("bitcast", I16)

    width, dropped, words = ELEMENTS[element].width, 23 - mantissa, clamped.convert("bitcast", I32)
    magnitude = words & 0x7FFFFFFF
    to_even = ((magnitude >> dropped) & 1) + ((1 << (dropped - 1)) - 1)
    normal = (magnitude + to_even - ((127 - bias) << 23)) >> dropped
    # Counted in the smallest subnormal and added to 2 ** 23, a value is rounded into the low bits by the addition.
    subnormal = (magnitude.convert("bitcast", F32) * 2.0 ** (bias - 1 + mantissa) + 2.0**23).convert("bitcast", I32)
    result = normal.masked_fill(magnitude < ((128 - bias) << 23), subnormal)
    result = result.masked_fill(magnitude > 0x7F800000, (1 << (width - 1)) - 1)
    sign: Value = (words >> 31) << (width - 1)
    return (sign | result).convert("trunc", ELEMENTS[element])
