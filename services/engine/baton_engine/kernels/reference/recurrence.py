"""The causal convolution and the scan, a sequence at a time and a row at a time."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from baton_engine.kernels.recurrence import ConvWeights, ScanWeights, StateMetadata


def causal_conv(
    out: Tensor,
    x: Tensor,
    weights: ConvWeights,
    pages: Tensor,
    metadata: StateMetadata,
    gates: tuple[Tensor, Tensor] | None,
) -> None:
    """A page is [size - 1, channels]."""
    size, channels = weights.taps.shape
    states, inputs = pages.unflatten(1, (size - 1, channels)), x.float() if gates is None else x.float() * gates[0]
    for rows, state, write_pages in _sequences(states, metadata):
        history = torch.cat([state, inputs[rows]])
        result = (history.unfold(0, size, 1) * weights.taps.T).sum(-1) + weights.bias
        result = functional.silu(result) if weights.silu else result
        out[rows] = result if gates is None else result * gates[1][rows]
        for count, page in enumerate(write_pages, 1):
            if page >= 0:
                states[page] = history[count : count + size - 1]


def recurrent_scan(
    out: Tensor,
    qkv: tuple[Tensor, Tensor, Tensor],
    steps: Tensor,
    betas: Tensor | None,
    weights: ScanWeights,
    pages: Tensor,
    metadata: StateMetadata,
) -> None:
    """A page starts with [heads, value size, key size]."""
    heads, key_size = steps.shape[1], weights.key_size
    q, k = (each.float().unflatten(1, (-1, key_size)) for each in qkv[:2])
    q, k = (each.repeat_interleave(heads // each.shape[1], dim=1)[:, :, None] for each in (q, k))
    v = qkv[2].float().unflatten(1, (heads, -1))
    states = pages[:, : out.shape[1] * key_size].unflatten(1, (heads, -1, key_size))
    dt = functional.softplus(steps.float() + weights.step_biases).clamp(*weights.step_limits)
    decays, strengths = torch.exp(-weights.decay_rates * dt), dt if betas is None else betas.float().sigmoid()
    for rows, state, write_pages in _sequences(states, metadata):
        for row, page in enumerate(write_pages, rows.start):
            state = decays[row, :, None, None] * state
            change = v[row] if betas is None else v[row] - (state * k[row]).sum(-1)
            state = state + (strengths[row, :, None] * change)[:, :, None] * k[row]
            out[row] = (weights.scale * (state * q[row]).sum(-1) + weights.skips[:, None] * v[row]).flatten()
            if page >= 0:
                states[page] = state


def _sequences(states: Tensor, metadata: StateMetadata) -> Iterator[tuple[slice, Tensor, list[int]]]:
    """Each one's rows, its state before them, and the page that each of them writes."""
    write_pages = metadata.write_pages.tolist()
    for (start, stop), page in zip(pairwise(metadata.query_starts.tolist()), metadata.read_pages.tolist(), strict=True):
        if start < stop:
            yield (
                slice(start, stop),
                states[page] if page >= 0 else torch.zeros_like(states[0]),
                write_pages[start:stop],
            )
