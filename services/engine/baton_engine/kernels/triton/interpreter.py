"""Runs a kernel on CPU tensors, through Triton's interpreter.

TRITON_INTERPRET=1 does this only if it is set before anything imports Triton, and then for the whole process.
Interpreting one launch at a time needs neither, so the same kernels can also be compiled.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

# As in a compiled kernel, integers wrap. Looking for that in every sum would take half of the time.
OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)


def interpret(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if "OVERLAP" in kernel.arg_names:
        constants["OVERLAP"] = False
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))  # A GPU makes infinities and NaN in silence.
        stack.enter_context(patch.object(interpreter.interpreter_builder, "options", OPTIONS))
        stack.enter_context(patch.object(JITFunction, "__call__", _call))
        # A launch redirects only the `tl` that its kernel sees; library functions such as tl.sum use `tl.core`.
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        _interpreted(kernel.fn)[grid](*arguments, **constants)


def _call(function: Any, *arguments: Any, **constants: Any) -> Any:
    return _interpreted(function.fn).rewrite()(*arguments, **constants)


@cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function)
