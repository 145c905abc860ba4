"""Puts arrays into raw frames and takes them out again."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton_shared.messages.prompt import TensorRef


def attach(frames: list[bytes], array: NDArray[Any]) -> TensorRef:
    """The frame is a contiguous copy: a strided array would fail in mid-send, and a reused one would arrive changed."""
    frames.append(array.tobytes())
    return TensorRef(len(frames) - 1, array.dtype.name, array.shape)


def detach(frames: Sequence[bytes], ref: TensorRef) -> NDArray[Any]:
    """An aligned, writable copy."""
    return np.frombuffer(frames[ref.frame], np.dtype(ref.dtype)).reshape(ref.shape).copy()
