"""Attention spreads one long context among short ones over the whole chip."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from baton_engine.kernels import create_kernels
from baton_engine.kernels.interface import AttentionMetadata, Target
from baton_engine.kernels.triton.attention import _count_splits
from baton_engine.kernels.triton.attention_plan import plan


@triton.jit
def count(out, starts, key_starts, key_ends, shares, KEYS: tl.constexpr, MIN: tl.constexpr, MAX: tl.constexpr):
    splits = _count_splits(starts, key_starts, key_ends, 64, 1, 4, shares, 64, 4, KEYS, MIN, MAX)[1]
    tl.store(out + tl.arange(0, 64), splits)


@pytest.mark.parametrize("short", [100, 500, 2000])
def test_among_63_short_contexts_and_one_of_32k_no_program_walks_twice_the_mean(short):
    kernels, keys = (
        create_kernels("triton", Target(torch.device("cpu"), torch.bfloat16)),
        torch.tensor([short] * 63 + [32768], dtype=torch.int32),
    )
    rows, splits = torch.arange(65, dtype=torch.int32), torch.zeros_like(keys)
    step = AttentionMetadata(rows, rows[:64], rows[:64, None], torch.zeros_like(keys), keys, 1, 32768)
    [launch] = plan(
        replace(kernels.chip, processors=132), step, 8, 4, kernels.new_cache(1, 8, 128), 2, deterministic=False
    )
    sizes = {"KEYS": launch.tile.keys, "MIN": launch.policy.min_keys, "MAX": launch.policy.max_splits}
    kernels.chip.launch(count, (1,), splits, rows, step.key_starts, keys, launch.shares, **sizes)
    walked = (keys / launch.tile.keys / splits).ceil() * launch.tile.keys
    assert splits.sum() <= launch.programs and walked.minimum(keys).max() <= 2 * keys.sum() / splits.sum()
