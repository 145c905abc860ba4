"""Compares a back end with the reference on the calls that a real model makes, and replaces what fails.

The back end must keep the reference's layouts of weights and pool, as a subclass of it does.
"""

import logging
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels, LoraWeights
from baton_engine.kernels.reference import ReferenceKernels
from baton_shared.errors import StartupError

log = logging.getLogger(__name__)

WRITES = {  # each operation, and the arguments that it writes to
    "embed": ["out"],
    "norm": ["out", "residual"],
    "linear": ["out"],
    "add_lora": ["out"],
    "activate": ["out"],
    "add": ["out"],
    "clamp": ["x"],
    "soft_cap": ["x"],
    "scale": ["x"],
    "gather_rows": ["out"],
    "rotate": ["q"],
    "rotate_and_store": ["q", "cache"],
    "attention": ["out"],
    "sample": ["out"],
    "gather_logprobs": ["out"],
}
# The reference's forms of these read values on the host, which a captured step cannot do.
NOT_CAPTURABLE = {"add_lora", "rotate_and_store", "attention"}
# A few steps of each type's rounding, as a share of a value's size plus the typical size in its row.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.04, torch.float8_e4m3fn: 0.13}
TRIAL_RANK = 16
REPLACED = "the reference takes its place, which is slower and not batch-invariant even with --deterministic"


class SelfCheck:
    def __init__(self, kernels: ReferenceKernels) -> None:
        self._kernels = kernels
        self._operations = {name: getattr(kernels, name) for name in WRITES}
        self._seen: set[Hashable] = set()
        self.replaced: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Meanwhile each operation's first call at each shape is made twice. That copies the pool, so keep it small."""
        for name in WRITES:
            setattr(self._kernels, name, partial(self._call, name))
        try:
            yield
        finally:
            for name, operation in self._operations.items():
                setattr(self._kernels, name, operation)

    def _call(self, name: str, *positional: Any, **named: Any) -> None:
        fallback = partial(getattr(ReferenceKernels, name), self._kernels)
        arguments = signature(fallback).bind(*positional, **named).arguments
        key = (name, *map(_describe, arguments.values()))
        if key in self._seen or name in self.replaced:
            self._operations[name](**arguments)
            return
        self._seen.add(key)
        expected = {written: _copy(arguments[written]) for written in WRITES[name] if written in arguments}
        fallback(**arguments | expected)
        outputs = [tensor for written in expected for tensor in _tensors(arguments[written])]
        pairs = list(zip(outputs, [tensor for copy in expected.values() for tensor in _tensors(copy)], strict=True))
        if fault := self._find_fault(name, arguments, pairs):
            give_up(self._kernels, name, fault, REPLACED)
            self._operations[name] = fallback
            self.replaced.add(name)
            for found, right in pairs:
                found.copy_(right)
        if name == "linear":
            self._try_adapters(arguments["x"], arguments["out"])

    def _find_fault(self, name: str, arguments: dict[str, Any], pairs: list[tuple[Tensor, Tensor]]) -> str | None:
        try:
            self._operations[name](**arguments)
            wrong = sum(count_disagreements(found, right, self._kernels.activation_dtype) for found, right in pairs)
        except Exception as error:
            return explain(self._kernels, name, error)
        return f"{wrong} values differ from the reference's" if wrong else None

    def _try_adapters(self, x: Tensor, product: Tensor) -> None:
        """No adapter is loaded at start-up, so give each projection two random ones."""
        if product.dtype == x.dtype:
            generator, rows = torch.Generator().manual_seed(0), min(len(x), 3)
            a, b = (torch.randn(2, TRIAL_RANK, t.shape[1], generator=generator) for t in (x, product))
            ranks, slots = (torch.tensor(v, dtype=torch.int32, device=x.device) for v in ([TRIAL_RANK, 3], [0, 1, -1]))
            lora = LoraWeights((a / x.shape[1] ** 0.5).to(x), (b / TRIAL_RANK).to(x), ranks)
            self._call("add_lora", torch.zeros_like(product[:rows]), x[:rows], lora, slots[:rows])


def give_up(kernels: Kernels, name: str, fault: str, consequence: str) -> None:
    kernels.fallbacks.append(f"{name}: {fault}")
    log.warning("SELF-CHECK FAILED for %s (%s); %s. Please report this with your GPU's name", name, fault, consequence)


def explain(kernels: Kernels, name: str, error: Exception) -> str:
    """The root of an error, in a line. Raises if it has left the device unusable, since no fallback could run."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    try:
        torch.ones(1, device=kernels.device).item()
    except RuntimeError:
        raise StartupError(
            f"The self-check of {name} crashed the device ({reason}). Pass --backend reference."
        ) from None
    return reason


def count_disagreements(found: Tensor, expected: Tensor, computed_in: torch.dtype) -> int:
    if not expected.is_floating_point():
        return int((found != expected).sum())
    tolerance = max(TOLERANCES[expected.dtype], TOLERANCES[computed_in])
    found, expected = found.float(), expected.float()
    size = expected.nan_to_num(0, 0, 0).abs()
    close = (found - expected).abs() <= tolerance * (size + size.square().mean(-1, keepdim=True).sqrt()) + 1e-6
    return int((~(close | (found == expected) | (found.isnan() & expected.isnan()))).sum())


def _tensors(value: Any) -> list[Tensor]:
    if is_dataclass(value):
        return [tensor for field in fields(value) for tensor in _tensors(getattr(value, field.name))]
    return [value] if isinstance(value, Tensor) else []


def _copy(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: _copy(getattr(value, field.name)) for field in fields(value)})
    return value.clone() if isinstance(value, Tensor) else value


def _describe(value: Any) -> Hashable:
    """What may choose a kernel or its tiles: everything but the values in tensors."""
    if is_dataclass(value):
        return tuple(_describe(getattr(value, field.name)) for field in fields(value))
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else value
