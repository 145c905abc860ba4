"""Compares a back end with the reference on the calls that a real model makes, and replaces what fails.

The back end must keep the reference's layouts of weights and pool, as a subclass of it does.
"""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from baton_engine.kernels.interface import Kernels
from baton_engine.kernels.reference import ReferenceKernels
from baton_engine.kernels.reference.experts import ExpertStack
from baton_engine.kernels.weight import Weight
from baton_engine.kernels.wrapper import WRITES, KernelsWrapper
from baton_shared.errors import StartupError

log = logging.getLogger(__name__)

# The reference's forms of these read values on the host, which a captured step cannot do.
NOT_CAPTURABLE = {"add_lora", "grouped_linear", "rotate_and_store", "attention", "causal_conv", "recurrent_scan"}
# A few steps of each type's rounding, as a share of a value's size plus the typical size in its row.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.04, torch.float8_e4m3fn: 0.13}
FP8_PRODUCT_TOLERANCE = 0.25  # Its inputs may be rounded to FP8 too, and the worst of millions of sums counts.
REPLACED = "the reference takes its place, which is slower and not batch-invariant even with --deterministic"


class SelfCheck(KernelsWrapper):
    def __init__(self, inner: Kernels) -> None:
        assert isinstance(inner, ReferenceKernels)
        super().__init__(inner)
        self._is_watching = False
        self._seen: set[Hashable] = set()
        self.replaced: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Meanwhile each operation's first call at each shape is made twice. That copies the pool, so keep it small."""
        self._is_watching = True
        try:
            yield
        finally:
            self._is_watching = False

    def call(self, name: str, operation: Callable[..., None], /, *positional: Any, **named: Any) -> None:
        if name in self.replaced:
            getattr(ReferenceKernels, name)(self._inner, *positional, **named)
        elif self._is_watching:
            self._compare(name, operation, positional, named)
        else:
            operation(*positional, **named)

    def _compare(
        self, name: str, operation: Callable[..., None], positional: tuple[Any, ...], named: dict[str, Any]
    ) -> None:
        reference = partial(getattr(ReferenceKernels, name), self._inner)
        arguments = signature(reference).bind(*positional, **named).arguments
        key = (name, *map(_describe, arguments.values()))
        if key in self._seen:
            operation(**arguments)
            return
        self._seen.add(key)
        expected = {written: _copy(arguments[written]) for written in WRITES[name] if written in arguments}
        reference(**arguments | expected)
        outputs = [tensor for written in expected for tensor in _tensors(arguments[written])]
        pairs = list(zip(outputs, [tensor for copy in expected.values() for tensor in _tensors(copy)], strict=True))
        is_fp8 = _has_fp8_values(arguments.get("weight"))
        tolerance = FP8_PRODUCT_TOLERANCE if is_fp8 else TOLERANCES[self._inner.activation_dtype]
        if fault := self._find_fault(name, partial(operation, **arguments), pairs, tolerance):
            give_up(self._inner, name, fault, REPLACED)
            self.replaced.add(name)
            for found, right in pairs:
                found.copy_(right)

    def _find_fault(
        self, name: str, run: Callable[[], None], pairs: list[tuple[Tensor, Tensor]], tolerance: float
    ) -> str | None:
        try:
            run()
            wrong = sum(count_disagreements(found, right, tolerance) for found, right in pairs)
        except Exception as error:
            return explain(self._inner, name, error)
        return f"{wrong} values differ from the reference's" if wrong else None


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


def count_disagreements(found: Tensor, expected: Tensor, tolerance: float) -> int:
    if not expected.is_floating_point():
        return int((found != expected).sum())
    tolerance = max(TOLERANCES[expected.dtype], tolerance)
    found, expected = found.float(), expected.float()
    size = expected.nan_to_num(0, 0, 0).abs()
    close = (found - expected).abs() <= tolerance * (size + size.square().mean(-1, keepdim=True).sqrt()) + 1e-6
    return int((~(close | (found == expected) | (found.isnan() & expected.isnan()))).sum())


def _has_fp8_values(weight: object) -> bool:
    """NVFP4 has only its scales in FP8, and its inputs are not rounded."""
    matrix = weight.experts[0] if isinstance(weight, ExpertStack) else weight
    return isinstance(matrix, Weight) and matrix.values.dtype == torch.float8_e4m3fn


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
    if isinstance(value, tuple):
        return tuple(map(_describe, value))
    if is_dataclass(value):
        return tuple(_describe(getattr(value, field.name)) for field in fields(value))
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else value
