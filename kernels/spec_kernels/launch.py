"""Define and launch Triton kernels. Everything here but `run` works without Triton installed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = tl = None

HAVE_TRITON = triton is not None


class LaunchError(RuntimeError):
    """Triton could not compile or start a kernel."""


def jit(function: Callable) -> Any:
    """`triton.jit`, with no specialisation on the arguments annotated `tl.tensor`.

    Triton compiles anew when an integer becomes 1 or a multiple of 16, or a pointer loses its alignment, so
    a new prompt length could compile inside a timed region. Tensors whose loads should be vectorised travel
    as views, which are specialised.
    """
    if not HAVE_TRITON:
        return function
    plain = [name for name, kind in function.__annotations__.items() if kind == "tl.tensor"]
    return triton.jit(function, do_not_specialize=plain)


def constant(value: float) -> Any:
    """A global that kernels may read."""
    return tl.constexpr(value) if HAVE_TRITON else value


def view(tensor: Tensor) -> tuple:
    """A tensor and its strides as one kernel argument, for `at`."""
    return (tensor, *tensor.stride())


@jit
def at(strided: tl.tuple, indices: tl.tuple) -> tl.tensor:
    """Pointers into a view. Offsets are 64-bit, because a cache can pass 2^31 elements."""
    pointer = strided[0]
    for axis in tl.static_range(len(indices)):
        pointer = pointer + tl.cast(indices[axis], tl.int64) * strided[axis + 1]
    return pointer


def has_tensor_cores(device: torch.device) -> bool:
    """Whether Triton's products use them. On sm_75 they don't, and attention spills its registers."""
    return not torch.cuda.is_available() or torch.cuda.get_device_capability(device) >= (8, 0)


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int) -> int:
    """The least power of two that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()


def run(kernel: Any, device: torch.device, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Compiled on CUDA, interpreted on a CPU. On `meta` there is nothing to compute."""
    if device.type == "cpu":
        from spec_kernels.interpreter import interpret

        interpret(kernel, grid, args, options)
    else:
        # Fused multiply-adds are asked for because Triton's default for them is changing.
        _start(kernel, device, grid, args, {"enable_fp_fusion": True, **options})


def _start(kernel: Any, device: torch.device, grid: tuple[int, ...], args: tuple, options: dict) -> None:
    if device.type == "meta":
        return
    try:
        with torch.cuda.device(device):
            kernel[grid](*args, **options)
    except Exception as error:  # Triton's failures share no base class: ptxas, MLIR, the C compiler
        raise LaunchError(f"{type(error).__name__}: {error}") from error
