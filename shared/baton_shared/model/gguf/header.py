"""Reads the header of a GGUF file: its keys, and its table of tensors.

The `gguf` package's reader makes arrays for every token, which takes seconds and hundreds of MB for a large vocabulary,
and it believes any count. This one leaves lists of strings undecoded, and needs only the file's first bytes.
"""

import struct
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from baton_shared.errors import StartupError
from baton_shared.model.headers import TensorInfo
from baton_shared.model.text import LFS_POINTER, read_start

MAGIC = b"GGUF"
VERSIONS = (2, 3)
FIRST_READ = 1 << 16
# The largest models have about 16 MB of header, 1.4 million items in its lists, 100 keys and 2,000 tensors.
MAX_HEADER_BYTES = 128 << 20
MAX_LIST_ITEMS = 1 << 22  # in all lists together
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 16
MAX_AXES = 4

FLOAT32, BOOL, STRING, LIST = 6, 7, 8, 9
NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", FLOAT32: "f", BOOL: "B", 10: "Q", 11: "q", 12: "d"}
LENGTH = struct.Struct("<Q")


class TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int


# What the quantizer was asked for, by `general.file_type`. Its tensors may be of several types.
FILE_TYPES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    7: "Q8_0",
    8: "Q5_0",
    9: "Q5_1",
    10: "Q2_K",
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    18: "Q6_K",
    19: "IQ2_XXS",
    20: "IQ2_XS",
    21: "Q2_K_S",
    22: "IQ3_XS",
    23: "IQ3_XXS",
    24: "IQ1_S",
    25: "IQ4_NL",
    26: "IQ3_S",
    27: "IQ3_M",
    28: "IQ2_S",
    29: "IQ2_M",
    30: "IQ4_XS",
    31: "IQ1_M",
    32: "BF16",
    38: "MXFP4_MOE",
    39: "NVFP4",
}
# By the number that a file gives.
TENSOR_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),
    19: TensorType("IQ1_S", 256, 50),
    20: TensorType("IQ4_NL", 32, 18),
    21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),
    23: TensorType("IQ4_XS", 256, 136),
    29: TensorType("IQ1_M", 256, 56),
    30: TensorType("BF16", 1, 2),
    39: TensorType("MXFP4", 32, 17),
    40: TensorType("NVFP4", 64, 36),
}
UNREAD_TYPES = {24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}
UNREAD_TYPES |= {34: "TQ1_0", 35: "TQ2_0", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"}


@dataclass(frozen=True)
class ByteSource:
    """A file, on disk or on the Hub."""

    name: str  # for messages
    size: int
    read: Callable[[int, int], bytes]  # from a start to a stop


@dataclass(frozen=True)
class Strings:
    """A list of strings as the file has it: each is a length and then UTF-8."""

    data: bytes
    count: int

    def __iter__(self) -> Iterator[str]:
        at, data = 0, self.data
        for _ in range(self.count):
            start = at + LENGTH.size
            at = start + LENGTH.unpack_from(data, at)[0]
            yield data[start:at].decode(errors="replace")


@dataclass(frozen=True)
class GgufHeader:
    keys: dict[str, Any]  # a list is `Strings` or an `array`
    tensors: dict[str, TensorInfo]  # with shapes in torch's order


def is_gguf(path: Path) -> bool:
    """By its name or by its content, since Ollama's files have no suffix."""
    return path.suffix.lower() == ".gguf" or read_start(path, len(MAGIC)) == MAGIC


def local_source(path: Path) -> ByteSource:
    def read(start: int, stop: int) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    read_start(path, len(LFS_POINTER))
    return ByteSource(str(path), path.stat().st_size, read)


def tidy(value: float) -> float:
    """The number that was probably rounded to this float32, such as 1e-05 for 9.99999974e-06."""
    return float(f"{value:.7g}")


def _unsqueezed(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama.cpp's tools store a matrix of one row as a vector."""
    return (1, *shape) if len(shape) == 1 and name in ("token_types.weight", "cls.output.weight") else shape


def read_gguf_header(source: ByteSource) -> GgufHeader:
    cursor = _HeaderCursor(source)
    if (magic := cursor.take(len(MAGIC))) != MAGIC:
        raise StartupError(f"{source.name} is not a GGUF file: it starts with {magic!r}. Download it again.")
    if (version := cursor.number("I")) not in VERSIONS:
        what = "is big-endian" if version >> 24 in VERSIONS else f"has version {version} of GGUF"
        raise StartupError(f"{source.name} {what}. Baton reads little-endian files of versions 2 and 3.")
    num_tensors, num_keys = cursor.count("tensors", MAX_TENSORS), cursor.count("keys", MAX_KEYS)
    keys = {}
    for _ in range(num_keys):
        name = cursor.string()
        keys[name] = cursor.value(name[:100])
    entries = [cursor.tensor() for _ in range(num_tensors)]
    alignment = keys.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise cursor.damaged("general.alignment is not a power of two")
    data_start, file = cursor.at + -cursor.at % alignment, Path(source.name).name
    tensors = {
        name: TensorInfo(file, dtype, _unsqueezed(name, shape), data_start + offset, data_start + offset + size)
        for name, dtype, shape, offset, size in entries
    }
    if len(tensors) < len(entries):
        raise cursor.damaged("two tensors have the same name")
    if cut := [name for name, info in tensors.items() if info.stop > source.size]:
        whole = max(info.stop for info in tensors.values())
        raise StartupError(
            f"{source.name} is truncated: it has {source.size:,} of {whole:,} bytes and lacks {cut[0]}. "
            "A download or copy was probably interrupted; fetch the file again."
        )
    return GgufHeader(keys, tensors)


class _HeaderCursor:
    """A header does not state its length, so more of the file is read as it is needed."""

    def __init__(self, source: ByteSource) -> None:
        self._source, self._data, self.at = source, bytearray(), 0
        self._items_left = MAX_LIST_ITEMS

    def damaged(self, reason: str) -> StartupError:
        return StartupError(f"{self._source.name} has a damaged header ({reason}). Download it again.")

    def take(self, count: int) -> bytes:
        self._load(self.at + count)
        self.at += count
        return bytes(self._data[self.at - count : self.at])

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        return self.take(self.count("bytes in a string", MAX_HEADER_BYTES)).decode(errors="replace")

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind == STRING:
            return self.string()
        if kind == LIST:
            return self._list(key)
        value = self.number(self._number_code(kind, key))
        return tidy(value) if kind == FLOAT32 else bool(value) if kind == BOOL else value

    def tensor(self) -> tuple[str, str, tuple[int, ...], int, int]:
        """Its name, type and shape, and the offset and size of its data."""
        name = self.string()[:200]
        shape = tuple(self.number("Q") for _ in range(self.count(f"axes in {name}", MAX_AXES, "I")))[::-1] or (1,)
        number, offset = self.number("I"), self.number("Q")
        if (kind := TENSOR_TYPES.get(number)) is None:
            raise StartupError(
                f"{name} in {self._source.name} has the type {UNREAD_TYPES.get(number, f'number {number}')}, which "
                "Baton does not load. Fetch another quantization of the model, such as Q4_K_M or Q8_0."
            )
        if shape[-1] % kind.block_weights:
            raise self.damaged(f"the rows of {name} are not whole blocks of {kind.name}")
        return name, kind.name, shape, offset, prod(shape) // kind.block_weights * kind.block_bytes

    def _list(self, key: str) -> "Strings | array[Any]":
        kind, count = self.number("I"), self.count(f"items in {key}", self._items_left)
        self._items_left -= count
        if kind != STRING:
            numbers = array(self._number_code(kind, key))
            numbers.frombytes(self.take(count * numbers.itemsize))
            return numbers
        at, data, unpack = self.at, self._data, LENGTH.unpack_from
        for _ in range(count):
            if at + 8 > len(data):
                self._load(at + 8)
            at += 8 + unpack(data, at)[0]
        return Strings(self.take(at - self.at), count)

    def _number_code(self, kind: int, key: str) -> str:
        if kind not in NUMBER_CODES:
            raise self.damaged(f"{key} has a value of the unknown type {kind}")
        return NUMBER_CODES[kind]

    def _load(self, stop: int) -> None:
        source, loaded = self._source, len(self._data)
        if stop <= loaded:
            return
        if stop > MAX_HEADER_BYTES:
            raise self.damaged(f"it claims to be {stop:,} bytes long, and the limit is {MAX_HEADER_BYTES:,}")
        if stop <= source.size:
            self._data += source.read(loaded, min(max(stop, FIRST_READ, 2 * loaded), source.size, MAX_HEADER_BYTES))
        if stop > len(self._data):
            raise StartupError(
                f"{source.name} is truncated: it ends within its header, at byte {source.size:,}. Download it again."
            )
