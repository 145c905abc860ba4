"""A prompt as preprocess makes it and as the engine reads it. The API passes it on unopened but for its ids."""

from typing import Any

from msgspec import Struct


class TensorRef(Struct, frozen=True):
    """A contiguous array that travels as one of the message's raw frames."""

    frame: int  # an index into the frames after the message
    dtype: str  # numpy's name for it
    shape: tuple[int, ...]


class MediaUnit(Struct, omit_defaults=True):
    """The smallest piece of media that a tower encodes by itself: a tile, an audio window or a whole picture."""

    digest: bytes  # of all that the tower's output depends on
    # (start, stop) in the prompt, in order. The tower's output rows replace these tokens' embeddings; with
    # `cross_keys`, these are instead the tokens that attend to the unit, and a stop of -1 includes the answer.
    spans: list[tuple[int, int]]
    cost: int  # the tower's work, in tokens of a step's budget
    tensors: dict[str, TensorRef]
    cross_keys: int = 0  # the tower's output rows, if they are read through cross-attention
    options: dict[str, Any] = {}  # whatever else the family's tower needs, such as a grid size
    # Rows after the `cross_keys`, which the spans do not see. The tokens before a prompt's first span see every row
    # of every unit, these too: that is how transformers runs Llama 3.2 Vision.
    padding_keys: int = 0

    @property
    def rows(self) -> int:
        """How many rows the tower gives."""
        return self.cross_keys + self.padding_keys or sum(stop - start for start, stop in self.spans)


class Prompt(Struct, omit_defaults=True):
    token_ids: list[int]
    media: list[MediaUnit] = []  # in the order of their first token
    # int32 [3, tokens] for M-RoPE; the answer counts on from the largest. None means 0, 1, 2 and so on.
    positions: TensorRef | None = None


class ThinkingBudget(Struct, frozen=True):
    """Once the answer has `max_tokens` tokens of reasoning in all, the engine writes the marker that ends it."""

    max_tokens: int
    start_token_ids: list[int]
    end_token_ids: list[int]
    is_open: bool = False  # the prompt has already started the reasoning
