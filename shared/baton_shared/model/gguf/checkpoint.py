"""A model in one GGUF file or split over several, and what its keys say beside the config and the tokenizer."""

from array import array
from collections.abc import Collection
from enum import IntEnum
from hashlib import blake2b
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from baton_shared.errors import StartupError
from baton_shared.messages.preprocess import ChatTemplates
from baton_shared.model.gguf.header import (
    FILE_TYPES,
    ByteSource,
    GgufHeader,
    Strings,
    local_source,
    read_gguf_header,
    tidy,
)
from baton_shared.model.gguf.names import parts_of
from baton_shared.model.headers import TensorInfo
from baton_shared.model.hub import Snapshot

Value = TypeVar("Value")

MAX_VECTOR_BYTES = 1 << 16
SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# A file has room for three end tokens, and often states only one. Like llama.cpp, Baton knows the others by their text.
END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
    *("<|observation|>", "<｜end▁of▁sentence｜>"),
}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Mmproj:
    """The header of the file that holds a model's tower. `file` is relative to the folder, or absolute."""

    def __init__(self, folder: Path, file: str, snapshot: Snapshot | None = None) -> None:
        self.file, self.path = file, folder / file
        header = read_gguf_header(_open_part(folder, file, snapshot))
        self.keys, self.tensors = header.keys, header.tensors
        self.projector = str(self.keys.get("clip.vision.projector_type") or self.keys.get("clip.projector_type"))

    def get(self, key: str, default: Any = None) -> Any:
        """One of the keys under clip.vision. Without a default, it must be there."""
        key = f"clip.vision.{key}"
        value = self.keys[key] if default is None else self.keys.get(key, default)
        if isinstance(value, array) and value.typecode == "f":
            return [tidy(each) for each in value]
        return list(value) if isinstance(value, Strings | array) else value

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors[name].shape


class GgufCheckpoint:
    """Only headers are read. Those of files that are still on the Hub are fetched alone."""

    mmproj: Mmproj | None = None
    mmproj_misfit = ""  # why the mmproj file that lies beside the model was not taken

    def __init__(self, folder: Path, file: str, snapshot: Snapshot | None = None) -> None:
        self.files = parts_of(file)  # relative to the folder
        self.path = folder / self.files[0]
        self.tensors: dict[str, TensorInfo] = {}
        self._sources: dict[str, ByteSource] = {}  # by a tensor's `file`
        for number, part in enumerate(self.files):
            source = self._sources[Path(part).name] = _open_part(folder, part, snapshot)
            header = read_gguf_header(source)
            _check_part(source.name, header, number, len(self.files))
            self.tensors |= header.tensors
            if number == 0:
                self.keys = header.keys
        self.architecture = self.get("general.architecture", str, "")
        if (kind := self.get("general.type", str, "model")) != "model" or self.architecture == "clip":
            what = {"adapter": "a LoRA adapter", "imatrix": "an importance matrix"}.get(kind, "a tower (mmproj)")
            raise StartupError(f"{self.path} holds {what}, not a model. Give the model's own GGUF file.")

    def add_mmproj(self, mmproj: Mmproj) -> None:
        """Its file and its tensors then count among the model's."""
        if shared := self.tensors.keys() & mmproj.tensors.keys():
            raise StartupError(f"{min(shared)} is in both {self.path} and {mmproj.path}. Convert the model again.")
        self.mmproj = mmproj
        self.files = [*self.files, mmproj.file]
        self.tensors |= mmproj.tensors

    @property
    def file_type(self) -> str | None:
        """Such as Q4_K_M."""
        return FILE_TYPES.get(self.get("general.file_type", int, -1))

    @property
    def prediction_layers(self) -> int:
        """How many of the last layers predict further tokens."""
        return self.get(f"{self.architecture}.nextn_predict_layers", int, 0)

    def get(self, key: str, kind: type[Value], default: Value) -> Value:
        if (value := self.keys.get(key)) is None:
            return default
        try:
            return msgspec.convert(list(value) if isinstance(value, Strings | array) else value, kind)
        except msgspec.ValidationError as error:
            raise StartupError(f"{self.path} has a damaged header: in {key}, {error}. Download it again.") from None

    def vector(self, name: str) -> list[float] | None:
        """The values of a small tensor that stands for a part of the config, or None if there is no such tensor."""
        if (info := self.tensors.get(name)) is None:
            return None
        if info.dtype != "F32" or not 0 < info.stop - info.start <= MAX_VECTOR_BYTES:
            raise StartupError(f"{name} in {self.path} is not a short vector of F32. Convert the model again.")
        return [tidy(value) for value in array("f", self._sources[info.file].read(info.start, info.stop))]

    def token_id(self, name: str) -> int | None:
        """Of the token that the file names so, such as `bos`. Some files write -1 for none."""
        token_id, tokens = self.get(f"tokenizer.ggml.{name}_token_id", int, -1), self.keys.get("tokenizer.ggml.tokens")
        return token_id if token_id >= 0 and (not isinstance(tokens, Strings) or token_id < tokens.count) else None

    def end_token_ids(self) -> list[int]:
        stated = [self.token_id(name) for name in ("eos", "eot", "eom")]
        tokens = self.get("tokenizer.ggml.tokens", list[str], [])
        types = self.get("tokenizer.ggml.token_type", list[int], [])
        found = {
            token: token_id
            for token_id, (token, kind) in enumerate(zip(tokens, types, strict=False))
            if token in END_TOKENS and kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        }
        if "<|return|>" in found:  # In gpt-oss's format, <|end|> only closes one message of an answer.
            found.pop("<|end|>", None)
        return list(dict.fromkeys(each for each in (*stated, *found.values()) if each is not None))

    def chat_templates(self) -> ChatTemplates | None:
        default = self.get("tokenizer.chat_template", str, "")
        return (
            ChatTemplates(default, self.get("tokenizer.chat_template.tool_use", str, "") or None) if default else None
        )

    def generation_config(self) -> dict[str, Any]:
        """The sampling defaults, in the terms of generation_config.json."""
        stated = {theirs: self.keys.get(f"general.sampling.{key}") for key, theirs in SAMPLING_KEYS.items()}
        return {key: value for key, value in stated.items() if isinstance(value, int | float)}

    def vocabulary_digest(self) -> str:
        """It goes into fingerprints, so it must never change."""
        digest = blake2b(digest_size=16)
        for key, value in sorted(self.keys.items()):
            if key.startswith("tokenizer.ggml."):
                digest.update(key.encode())
                data = value.data if isinstance(value, Strings) else value
                digest.update(data if isinstance(data, bytes | array) else repr(data).encode())
        return digest.hexdigest()


def _open_part(folder: Path, file: str, snapshot: Snapshot | None) -> ByteSource:
    if (folder / file).is_file():
        return local_source(folder / file)
    on_hub: Collection[str] = snapshot.files if snapshot else ()
    if snapshot is None or file not in on_hub:
        raise StartupError(f"{folder / file} is missing. A download or copy was probably interrupted; fetch the rest.")
    size = snapshot.remote_size(file)
    return ByteSource(f"{snapshot.name}/{file}", size, lambda start, stop: snapshot.remote_bytes(file, start, stop))


def _check_part(name: str, header: GgufHeader, number: int, count: int) -> None:
    stated_number, stated_count = header.keys.get("split.no", 0), header.keys.get("split.count") or 1
    if (stated_number, stated_count) != (number, count):
        raise StartupError(
            f"{name} is not part {number + 1} of {count}: split.no is {stated_number!s:.20} and split.count is "
            f"{stated_count!s:.20}. Keep all parts in one folder, with names like NAME-00001-of-00003.gguf."
        )
