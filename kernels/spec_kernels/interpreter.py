"""Run a kernel on the CPU under Triton's interpreter, whatever TRITON_INTERPRET was at import.

Triton's own switch is process-wide and read at import, and it rules out compiling. So the interpreter is
set up around each launch, and all of it is undone afterwards. This reaches into Triton's internals, and is
not thread-safe.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import JITFunction, interpreter

_builder = interpreter.interpreter_builder
_stock_cast, _stock_dot = _builder.cast_impl, _builder.create_dot
_stock_patch_tensor = interpreter._patch_lang_tensor


def interpret(kernel: Any, grid: tuple[int, ...], args: tuple, options: dict[str, Any]) -> None:
    if 0 in grid:
        return
    patches = [
        (JITFunction, "__call__", _call),
        (interpreter, "_patch_lang_tensor", _patch_tensor),
        (_builder, "cast_impl", _cast),
        (_builder, "create_dot", _dot),
        (_builder, "options", replace(_builder.options, sanitize_overflow=False)),  # slow, and never read
    ]
    with ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(patch.object(owner, name, value))
        # A launch patches `tl`; library functions such as tl.sum are written against `tl.core`.
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        stack.enter_context(np.errstate(all="ignore"))  # masked lanes overflow and divide by zero
        _interpreted(kernel.fn)[grid](*args, **options)


@cache
def _interpreted(function: Callable) -> Any:
    return interpreter.InterpretedFunction(function)


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(function.fn).rewrite()(*args, **kwargs)


def _patch_tensor(tensor: type, scope: Any) -> None:
    """Triton 3.6 reads a loop bound with int(array), which NumPy 2.4 refuses."""
    _stock_patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def _cast(source: Any, to: Any) -> Any:
    """The stock conversion to bfloat16 truncates where a GPU rounds."""
    if source.dtype.scalar == tl.float32 and to.scalar == tl.bfloat16:
        bits = torch.tensor(source.data).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16 and to.scalar == tl.float32:
        return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return _stock_cast(source, to)


def _dot(left: Any, right: Any, *rest: Any) -> Any:
    """The stock product multiplies bfloat16's bit patterns as integers."""
    return _stock_dot(_cast(left, tl.float32), _cast(right, tl.float32), *rest)
