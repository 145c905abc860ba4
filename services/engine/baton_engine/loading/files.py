"""Reads tensors from safetensors, GGUF and torch files one at a time, so that no file stays in memory."""

import mmap
import pickle
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from baton_shared.errors import StartupError
from baton_shared.model.gguf.header import TENSOR_TYPES, is_gguf, local_source, read_gguf_header
from baton_shared.model.headers import TensorInfo, read_header
from baton_shared.model.text import read_start

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
FP8 = "F8_E4M3"
INTEGERS = {"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8}
READABLE = FLOATS | INTEGERS | {FP8: torch.float8_e4m3fn}
GGUF_BLOCKS = {kind.name for kind in TENSOR_TYPES.values() if kind.block_weights > 1}
MAPPINGS_PER_FILE = 20  # a torch file is mapped anew after each twentieth, so that little of it is resident at once


class SafetensorsFile:
    """The library maps a whole file for as long as it is open; here each tensor has a mapping that ends with it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.tensors = read_header(path)
        for name, info in self.tensors.items():
            if info.dtype in READABLE and info.stop - info.start != prod(info.shape) * READABLE[info.dtype].itemsize:
                raise StartupError(f"{path} is damaged: the size of {name} does not fit its shape. Download it again.")

    def read(self, name: str) -> Tensor:
        info = self.tensors[name]
        return _mapped(self._path, info, READABLE[info.dtype]).view(info.shape)


class GgufFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.tensors = read_gguf_header(local_source(path)).tensors

    def read(self, name: str) -> Tensor:
        """A quantized tensor comes as uint8, with each row's blocks along the last axis."""
        info = self.tensors[name]
        return _mapped(self._path, info, FLOATS.get(info.dtype, torch.uint8)).view(*info.shape[:-1], -1)


def _mapped(path: Path, info: TensorInfo, dtype: torch.dtype) -> Tensor:
    skipped = info.start % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        first = info.start - skipped
        mapped = mmap.mmap(file.fileno(), info.stop - first, access=mmap.ACCESS_COPY, offset=first)
    data = torch.frombuffer(mapped, dtype=torch.uint8, offset=skipped)
    if skipped % dtype.itemsize:  # older writers did not align their data
        data = data.clone()
    return data.view(dtype)


class TorchFile:
    """torch's restricted loader builds only tensors and plain containers, and runs no code from the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mappable = read_start(path, 64).startswith(b"PK")  # files from before torch 1.6 are read whole
        if self._mappable and not zipfile.is_zipfile(path):
            raise StartupError(f"{path} is truncated. A download or copy was probably interrupted; fetch it again.")
        self._unread, self._touched = self._load(), 0
        self._most_touched = path.stat().st_size // MAPPINGS_PER_FILE
        spelling = {dtype: name for name, dtype in READABLE.items()}
        self.tensors = {
            name: TensorInfo(path.name, spelling.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape))
            for name, tensor in self._unread.items()
        }

    def read(self, name: str) -> Tensor:
        if name not in self._unread:
            self._unread, self._touched = self._load(), 0
        # A mapped file loses nothing by keeping the tensor, and a stacked one is asked for once for each part.
        tensor = self._unread[name] if self._mappable else self._unread.pop(name)
        self._touched += tensor.nbytes
        if self._mappable and self._touched > self._most_touched:
            self._unread = {}
        return tensor.detach()

    def _load(self) -> dict[str, Tensor]:
        try:
            content = torch.load(self._path, map_location="cpu", weights_only=True, mmap=self._mappable)
        except pickle.UnpicklingError:
            raise StartupError(
                f"{self._path} holds something other than weights, and Baton never runs code from a checkpoint. "
                "Fetch the safetensors version, or save only the model's state_dict."
            ) from None
        except Exception as error:  # a damaged file can fail in any way
            reason = str(error).partition("\n")[0][:200] or type(error).__name__
            raise StartupError(f"{self._path} is damaged or truncated ({reason}). Download it again.") from None
        if not isinstance(content, dict) or not all(
            isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in content.items()
        ):
            raise StartupError(f"{self._path} is not a table of named tensors. Save only the model's state_dict.")
        return content


class TensorFiles:
    """The files of one checkpoint, as one table."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files = {path.name: _open(path) for path in paths}
        self.tensors = merge_headers(file.tensors for file in self._files.values())

    def read(self, name: str) -> Tensor:
        return self._files[self.tensors[name].file].read(name)

    def read_expert(self, name: str, expert: int) -> Tensor:
        """One expert's part of a stack. The file is mapped anew for each, so that the whole stack is never resident."""
        return self.read(name)[expert]

    def read_floats(self, name: str) -> Tensor:
        """A float32 copy that keeps no file mapped."""
        return self.read(name).to(torch.float32, copy=True)

    def read_finite(self, name: str) -> Tensor:
        """`read_floats` for a small tensor. Checking those is enough to catch a training run that diverged."""
        values = self.read_floats(name)
        self._require_finite(name, values)
        return values

    def check_all_finite(self, on_progress: Callable[[], None]) -> None:
        """For weights that replace working ones. A diverged adapter that was merged has spared the small tensors."""
        for name, info in self.tensors.items():
            if info.dtype in FLOATS and 0 not in info.shape:
                self._require_finite(name, torch.stack(self.read(name).aminmax()))
                on_progress()

    def _require_finite(self, name: str, values: Tensor) -> None:
        if not values.isfinite().all():
            raise StartupError(
                f"{name} in {self.tensors[name].file} holds NaN or infinity. "
                "The file is damaged, or the training run that saved it had diverged."
            )


def _open(path: Path) -> SafetensorsFile | GgufFile | TorchFile:
    if path.suffix == ".safetensors":
        return SafetensorsFile(path)
    return GgufFile(path) if is_gguf(path) else TorchFile(path)


def merge_headers(headers: Iterable[Mapping[str, TensorInfo]]) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    for header in headers:
        for name, info in header.items():
            if name in tensors:
                raise StartupError(
                    f"{name} is in both {tensors[name].file} and {info.file}. The folder probably holds two saves, "
                    "or one that is split for tensor parallelism; keep one whole copy of the weights."
                )
            tensors[name] = info
    return tensors


def main_dtype(tensors: Mapping[str, TensorInfo]) -> torch.dtype:
    """The type of most of the weights that are not quantized. A config's `dtype` is too often wrong to go by."""
    sizes: Counter[torch.dtype] = Counter()
    for name, info in tensors.items():
        if info.dtype in FLOATS and name.endswith(".weight"):
            sizes[FLOATS[info.dtype]] += prod(info.shape)
        elif info.dtype in GGUF_BLOCKS:  # Such a file keeps its norms in float32, whatever the model was trained in.
            sizes[torch.bfloat16] += prod(info.shape)
    dtype = max(sizes, key=lambda each: sizes[each], default=torch.float32)
    return torch.float32 if dtype == torch.float64 else dtype
