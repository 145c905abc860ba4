"""What a processor is given, and what it does: cut each part into pieces, then place the pieces in a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from baton_preprocess.chat.interface import ChatEncoder
from baton_shared.errors import StartupError
from baton_shared.links.tensors import attach
from baton_shared.messages.preprocess import Chat
from baton_shared.messages.prompt import MediaUnit, Prompt
from baton_shared.model.folder import ModelFolder
from baton_shared.model.text import read_json
from baton_shared.prefix import DIGEST_BYTES
from baton_shared.tokenizer.interface import Tokenizer

Options = TypeVar("Options", bound=msgspec.Struct)
Samples: TypeAlias = NDArray[np.float32]  # mono, at SAMPLE_RATE

SAMPLE_RATE = 16_000


@dataclass(frozen=True)
class Model:
    folder: ModelFolder
    tokenizer: Tokenizer
    chats: ChatEncoder
    kwargs: dict[str, Any] = field(default_factory=dict)  # --mm-processor-kwargs

    @property
    def stored_options(self) -> dict[str, Any]:
        """What the checkpoint's processor files say."""
        if self.folder.gguf:
            return dict(self.folder.config.get("image_processor") or {})
        stored = read_json(self.folder.path / "preprocessor_config.json") or {}
        return stored | ((read_json(self.folder.path / "processor_config.json") or {}).get("image_processor") or {})

    def options(self, kind: type[Options]) -> Options:
        """The fields of `kind`: from the checkpoint's processor files, and over those from `kwargs`."""
        known = kind.__struct_fields__
        if unknown := self.kwargs.keys() - known:
            raise StartupError(
                f"--mm-processor-kwargs has {min(unknown)!r}, but this model's processor takes"
                f" {', '.join(known) or 'none'}."
            )
        stored = self.stored_options
        try:
            return msgspec.convert({key: it for key, it in (stored | self.kwargs).items() if it is not None}, kind)
        except msgspec.ValidationError as error:
            source = f"the processor config of {self.folder.name}"
            if self.kwargs:
                source = f"--mm-processor-kwargs, or {source}"
            raise StartupError(f"There is a bad value in {source}: {error}.") from None


class Piece:
    """A `MediaUnit` that has no place in a prompt yet."""

    def __init__(self, name: str, array: NDArray[Any], rows: int, cost: int, **options: Any) -> None:
        self.rows = rows  # that the tower gives
        self.nbytes = array.nbytes
        self._name, self._array, self._cost, self._options = name, np.ascontiguousarray(array), cost, options
        digest = blake2b(repr((array.shape, options)).encode(), digest_size=DIGEST_BYTES)
        digest.update(self._array.data)
        self._digest = digest.digest()

    def place(self, frames: list[bytes], spans: list[tuple[int, int]], cross_attention: bool = False) -> MediaUnit:
        """Its rows replace the tokens of the spans, or with `cross_attention` are attended to by those tokens."""
        tensors = {self._name: attach(frames, self._array)}
        return MediaUnit(self._digest, spans, self._cost, tensors, self.rows if cross_attention else 0, self._options)


@dataclass(frozen=True)
class Cut:
    """One part of a conversation, reduced to what the tower reads."""

    pieces: list[Piece]
    text: str = ""  # what the part's placeholder in a chat template expands to

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)


class ProcessorClass(Protocol):
    @property
    def kind(self) -> Literal["image", "audio"]: ...

    def __call__(self, model: Model) -> "Processor": ...


class Processor(Protocol):
    """Safe to use from several threads. Both methods may raise `RequestError`."""

    @property
    def kind(self) -> Literal["image", "audio"]: ...

    def cut(self, decoded: Any, low_detail: bool = False) -> Cut:
        """`decoded` is an RGB picture of Pillow's, or `Samples`, as `kind` says."""

    def prompt(self, chat: Chat, cuts: Sequence[Cut]) -> tuple[Prompt, list[bytes]]:
        """The prompt and its frames. There is one cut for each `MediaPart` of the chat, in order."""
