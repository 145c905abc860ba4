"""Writes an operation as the words that the team and its kernel read: code, work items, length, then the arguments."""

import struct
from functools import cache
from typing import Any, get_args

import torch
from torch import Tensor

from baton_engine.kernels.cpu.language.extension import STORED

HEADER_WORDS = 3


def describe(code: int, items: int, arguments: Any) -> bytes:
    """`arguments` is a kernel's NamedTuple. A tensor that the kernel will not read may be None."""
    layout, fields = _layout(arguments.__class__)
    words = [code, items, layout.size // 8]
    for (name, kind, dtype), value in zip(fields, arguments, strict=True):
        if kind == "number":
            words.append(value)
        elif value is None:
            words += (0, 0) if kind == "matrix" else (0,)
        else:
            strides = value.stride()
            if dtype is not None and (value.dtype is not dtype or strides[-1] != 1):
                _check(value, dtype, f"{type(arguments).__name__}.{name}")
            words += (value.data_ptr(), strides[-2]) if kind == "matrix" else (value.data_ptr(),)
    return layout.pack(*words)


def _check(tensor: Tensor, dtype: torch.dtype, name: str) -> None:
    if tensor.dtype != dtype or (tensor.shape[-1] > 1 and tensor.numel()):
        raise TypeError(f"{name} must be {dtype} with adjacent columns, not {tensor.dtype} with {tensor.stride()}")


@cache
def _layout(arguments: Any) -> tuple[struct.Struct, list[tuple[str, str, torch.dtype | None]]]:
    codes = "q" * HEADER_WORDS
    fields: list[tuple[str, str, torch.dtype | None]] = []
    for name, annotation in arguments.__annotations__.items():
        _, kind, element = get_args(annotation) or (None, "number", STORED)
        codes += "d" if annotation is float else "qq" if kind == "matrix" else "q"
        fields.append((name, kind, None if element == STORED else getattr(torch, element)))
    return struct.Struct(codes), fields
