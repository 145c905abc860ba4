"""Packs small unsigned numbers into bytes and back. A byte fills from its lowest bit."""

import torch
from torch import Tensor

WORDS = {4: torch.int16, 2: torch.int32, 1: torch.int64}  # by the bits in a number: what holds a byte's worth unpacked


def pack_bits(numbers: Tensor, bits: int) -> Tensor:
    """uint8 [rows, columns] becomes uint8 [rows, columns * bits / 8]. `bits` is 1, 2 or 4."""
    words = numbers.contiguous().view(WORDS[bits])
    shift = 8 - bits
    while shift < 8 * (words.itemsize - 1):  # Each turn joins neighbouring runs of numbers into one twice as long.
        words = (words >> shift).bitwise_or_(words)
        shift *= 2
    return words.to(torch.uint8)


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_bits`."""
    return torch.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).flatten(-2)
