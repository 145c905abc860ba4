"""The arguments of the two operations that carry a state from token to token: a causal convolution and a scan.

Their states lie in `pages`, a float32 matrix with a row for each page, in a layout that is the back end's own.
"""

from dataclasses import dataclass
from math import inf

from torch import Tensor

from baton_engine.sizes import ceil_div

MAX_CONV_SIZE = 16
MAX_KEY_SIZE = 256
STRIP_COLUMNS = 32  # a head's values are padded to a multiple of this, so that a kernel can take its state in strips


@dataclass(frozen=True)
class StateMetadata:
    """Where each sequence's state comes from and goes to. A page of -1 reads as zeros, and is not written.

    Only the first page that a sequence writes may be the one that it reads, and no other sequence touches a page that
    is written. A sequence may have no rows, and a row that belongs to no sequence is left as it is.
    """

    query_starts: Tensor  # [sequences + 1]: sequence s owns the rows from query_starts[s] to query_starts[s + 1]
    read_pages: Tensor  # [sequences]: the state before the sequence's first row
    write_pages: Tensor  # [rows]: where the state after this row is stored
    max_rows: int  # no sequence has more rows than this


@dataclass(frozen=True)
class ConvWeights:
    """A depthwise convolution over a sequence's last few rows. Its state is the inputs of all but the newest."""

    taps: Tensor  # float32 [size, channels], the oldest input's first
    bias: Tensor  # float32 [channels]
    silu: bool  # whether that follows


@dataclass(frozen=True)
class ScanWeights:
    """For each head, with a state S of [key size, value size], a row does this:

        dt = clamp(softplus(step + step_bias), *step_limits)
        S = exp(-decay_rate * dt) * S
        S += outer(k, sigmoid(beta) * (v - k @ S)) in a gated delta net, or outer(k, dt * v) in Mamba2
        out = scale * q @ S + skip * v

    Adjacent heads share a q and a k. Mamba2 calls q, k and v C, B and x.
    """

    key_size: int
    decay_rates: Tensor  # float32 [heads], as are the next two
    step_biases: Tensor
    skips: Tensor
    scale: float = 1.0
    step_limits: tuple[float, float] = (0.0, inf)


def conv_state_floats(size: int, channels: int) -> int:
    return (size - 1) * channels


def scan_state_floats(heads: int, key_size: int, value_size: int) -> int:
    return heads * key_size * ceil_div(value_size, STRIP_COLUMNS) * STRIP_COLUMNS
