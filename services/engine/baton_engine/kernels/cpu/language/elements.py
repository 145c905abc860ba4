"""The narrow types that weights and the KV cache are stored in, and their conversion to and from float32."""

from baton_engine.kernels.cpu.language.processor import LANES, PROCESSOR
from baton_engine.kernels.cpu.language.values import ELEMENTS, F16, F32, I16, I32, Pointer, Value

SMALL_FLOATS = {  # mantissa bits, exponent bias, largest finite value
    "float16": (10, 15, 65504.0),
    "float8_e4m3fn": (3, 7, 448.0),
}


def widen(source: Pointer) -> Value:
    """Read a vector as float32. This is exact."""
    stored = source.read(LANES)
    match source.element:
        case "bfloat16":
            return (stored.convert("zext", I32) << 16).convert("bitcast", F32)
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


def widen_half(pairs: Value, half: "Value | int") -> Value:
    """The low (0) or the high (1) bfloat16 of each int32 lane, as float32. It takes one shift or one mask."""
    # Seeing the mask, LLVM would use a blend, which competes with multiplications for their ports.
    low, high = pairs << 16, pairs & pairs.new(I32(-65536)).opaque()
    chosen = low.masked_fill(half > 0, high) if isinstance(half, Value) else high if half else low
    return chosen.convert("bitcast", F32)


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
    if element == "bfloat16":
        largest = (2 - 2.0**-7) * 2.0**127
        words = vector.clamp_min(-largest).clamp_max(largest).convert("bitcast", I32)
        rounded = (words + ((words >> 16) & 1) + 0x7FFF) >> 16
        return rounded.masked_fill((words & 0x7FFFFFFF) > 0x7F800000, 0x7FFF).convert("trunc", I16)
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
