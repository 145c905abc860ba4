"""Runs a kernel on CPU tensors, through Triton's interpreter.

TRITON_INTERPRET=1 does this only if it is set before anything imports Triton, and then for the whole process.
Interpreting one launch at a time needs neither, so the same kernels can also be compiled.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

# As in a compiled kernel, integers wrap. Looking for that in every sum would take half of the time.
OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)
LANGUAGE = (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base)  # what the interpreter changes
_triton_patch_tensor = interpreter._patch_lang_tensor


def interpret(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if "OVERLAP" in kernel.arg_names:
        constants["OVERLAP"] = False
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))  # A GPU makes infinities and NaN in silence.
        stack.enter_context(patch.object(interpreter.interpreter_builder, "options", OPTIONS))
        stack.enter_context(patch.object(JITFunction, "__call__", _call))
        stack.enter_context(patch.object(interpreter, "_patch_lang_tensor", _patch_tensor))
        for namespace in LANGUAGE:
            stack.enter_context(_restored(namespace))
        # A launch redirects only the `tl` that its kernel sees; library functions such as tl.sum use `tl.core`.
        interpreter._patch_lang(tl.sum.fn)
        _interpreted(kernel.fn)[grid](*arguments, **constants)


@contextmanager
def _restored(namespace: Any) -> Iterator[None]:
    """Triton 3.5's interpreter does not undo its changes to the language, after which nothing compiles."""
    before = dict(vars(namespace))
    try:
        yield
    finally:
        for name, value in dict(vars(namespace)).items():
            if name not in before:
                delattr(namespace, name)
            elif value is not before[name]:
                setattr(namespace, name, before[name])


def _patch_tensor(tensor: Any, *scope: Any) -> None:
    """Triton 3.6 and older call int() on an array of one element, which numpy refuses from 2.4 on."""
    _triton_patch_tensor(tensor, *scope)
    tensor.__index__ = lambda self: int(self.handle.data.item())


def _call(function: Any, *arguments: Any, **constants: Any) -> Any:
    return _interpreted(function.fn).rewrite()(*arguments, **constants)


@cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function)
