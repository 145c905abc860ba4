"""Reads the header of a safetensors file, which says what it holds and where."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from baton_shared.errors import StartupError
from baton_shared.model.text import read_start

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

Size = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class TensorInfo:
    file: str
    dtype: str  # as its container spells it: BF16, F8_E4M3, Q4_K
    shape: tuple[int, ...]
    start: int = 0  # its bytes, within a safetensors or GGUF file on disk
    stop: int = 0


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Size, ...]
    data_offsets: tuple[Size, Size]


def read_header(path: Path) -> dict[str, TensorInfo]:
    start = read_start(path, 64)
    header_size, file_size = int.from_bytes(start[:8], "little"), path.stat().st_size
    if start.startswith(b"GGUF"):
        raise StartupError(f"{path} is in GGUF format, not safetensors. If it is a model, give the path of the file.")
    if len(start) > 8 and (start[8:9] != b"{" or header_size > MAX_HEADER_BYTES):
        raise StartupError(f"{path} is not a safetensors file: it starts with {start[:16]!r}. Download it again.")
    data_start = 8 + header_size
    if file_size < data_start:
        raise StartupError(f"{path} is truncated: it ends within its header, at byte {file_size}. Download it again.")
    try:
        entries = msgspec.json.decode(read_start(path, data_start)[8:], type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        parsed = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in entries.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise StartupError(f"{path} has a damaged header ({error}). Download it again.") from None
    tensors = {
        name: TensorInfo(path.name, entry.dtype, entry.shape, *(data_start + at for at in entry.data_offsets))
        for name, entry in parsed.items()
    }
    if cut := [name for name, info in tensors.items() if info.stop > file_size]:
        whole = max(info.stop for info in tensors.values())
        raise StartupError(
            f"{path} is truncated: it has {file_size:,} of {whole:,} bytes and lacks {cut[0]}. "
            "A download or copy was probably interrupted; fetch the file again."
        )
    return tensors
