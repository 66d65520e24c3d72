"""Choose, for each operation, the Triton kernel, the CPU kernel or the PyTorch twin."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from spec_kernels import (
    choose_children,
    compact_kv,
    expert_matmul,
    filter_logits,
    greedy_verify,
    keep_conv,
    keep_scan,
    launch,
    rms_norm,
    rope_store,
    sampled_verify,
    silu_mul,
    tree_attention,
    tree_conv,
    tree_scan,
)

P = ParamSpec("P")
R = TypeVar("R")

_CPU_OPERATIONS = (
    "tree_attention",
    "rope_store",
    "rms_norm",
    "silu_mul",
    "tree_conv",
    "tree_scan",
    "keep_scan",
)
_CPU_BFLOAT16 = ("tree_attention", "rope_store", "rms_norm", "silu_mul")


class BackendError(ValueError):
    """The backend that was asked for cannot run here."""


class Backend:
    """Every operation, by one of three routes. Each has the signature of its twin.

    auto: Triton on CUDA where it is installed; on a CPU, `spec_kernels.cpu` for what it has in that dtype;
        otherwise the twins. A kernel that fails to compile gives way to its twin, with a note.
    triton: the kernels and never a fallback. On a CPU that means Triton's interpreter.
    torch: the twins.
    """

    def __init__(self, name: str, device: torch.device | str) -> None:
        self.name = name
        self.device = torch.device(device)
        self.ran: set[str] = set()  # the Triton kernels that were really launched
        self.notes: list[str] = []  # fallbacks, to be recorded with the results
        if name not in ("auto", "triton", "torch"):
            raise BackendError(f"Unknown backend {name!r}. Use auto, triton or torch.")
        if name == "triton" and not launch.HAVE_TRITON:
            raise BackendError("backend=triton needs Triton. Install it (Linux only), or use backend=auto.")
        if name == "triton" and self.device.type not in ("cuda", "cpu", "meta"):
            raise BackendError(f"backend=triton cannot run on {self.device.type}. Use backend=auto.")
        self.uses_triton = name == "triton" or (
            name == "auto" and self.device.type == "cuda" and launch.HAVE_TRITON
        )
        self.uses_cpu_kernels = name == "auto" and self.device.type == "cpu"
        self._given_up: set[str] = set()  # the operations whose twins run in their kernels' place
        if name == "auto" and self.uses_triton and not launch.has_tensor_cores(self.device):
            self._given_up |= {"tree_attention"}
            self.notes.append(
                "Triton uses no tensor cores on a GPU older than sm_80, so attention ran through PyTorch's "
                "kernel. That is expected to be faster here, and has not been measured."
            )
        self.tree_attention = self._route("tree_attention", tree_attention.twin, tree_attention.launch)
        self.greedy_verify = self._route("greedy_verify", greedy_verify.twin, greedy_verify.launch)
        self.sampled_verify = self._route("sampled_verify", sampled_verify.twin, sampled_verify.launch)
        self.compact_kv = self._route("compact_kv", compact_kv.twin, compact_kv.launch)
        self.rope_store = self._route("rope_store", rope_store.twin, rope_store.launch)
        self.rms_norm = self._route("rms_norm", rms_norm.twin, rms_norm.launch)
        self.silu_mul = self._route("silu_mul", silu_mul.twin, silu_mul.launch)
        self.add_rms_norm = self._route("add_rms_norm", rms_norm.add_twin, rms_norm.add_launch)
        self.filter_logits = self._route("filter_logits", filter_logits.twin, filter_logits.launch)
        self.choose_children = self._route("choose_children", choose_children.twin, choose_children.launch)
        self.expert_matmul = self._route("expert_matmul", expert_matmul.twin, expert_matmul.launch)
        self.tree_conv = self._route("tree_conv", tree_conv.twin, tree_conv.launch)
        self.tree_scan = self._route("tree_scan", tree_scan.twin, tree_scan.launch)
        self.keep_conv = self._route("keep_conv", keep_conv.twin, keep_conv.launch)
        self.keep_scan = self._route("keep_scan", keep_scan.twin, keep_scan.launch)

    def rope_attention(
        self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, *args: Any, **options: Any
    ) -> Tensor:
        """`rope_store`, then `tree_attention` with the other arguments. A short pass takes one launch."""

        def apart() -> Tensor:
            return self.tree_attention(self.rope_store(q, k, v, cos, sin, *args[:3]), *args, **options)

        if not self.uses_triton:
            return apart()
        together = partial(tree_attention.launch, fresh=(k, v, cos, sin))
        return self._through_triton("tree_attention", apart, lambda: together(q, *args, **options))()

    def _route(self, operation: str, twin: Callable[P, R], kernel: Callable[P, R]) -> Callable[P, R]:
        if self.uses_triton:
            return self._through_triton(operation, twin, kernel)
        if self.uses_cpu_kernels and operation in _CPU_OPERATIONS:
            return _through_cpu(operation, twin)
        return twin

    def _through_triton(self, operation: str, twin: Callable[P, R], kernel: Callable[P, R]) -> Callable[P, R]:
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if operation in self._given_up:
                return twin(*args, **kwargs)
            try:
                result = kernel(*args, **kwargs)
            except launch.LaunchError as error:
                if self.name == "triton":
                    raise
                self._given_up.add(operation)
                self.notes.append(f"The {operation} kernel failed, so its PyTorch twin ran instead. {error}")
                warnings.warn(self.notes[-1], stacklevel=2)
                return twin(*args, **kwargs)
            if self.device.type != "meta":
                self.ran.add(operation)
            return result

        return call


def _through_cpu(operation: str, twin: Callable[P, R]) -> Callable[P, R]:
    def call(*args: Any, **kwargs: Any) -> R:
        first = args[0] if args else next(iter(kwargs.values()))
        known = first.dtype == torch.float32 or (first.dtype == torch.bfloat16 and operation in _CPU_BFLOAT16)
        return (_cpu_kernel(operation) if known else twin)(*args, **kwargs)

    return call


@cache
def _cpu_kernel(operation: str) -> Callable:
    return getattr(import_module("spec_kernels.cpu"), operation)  # late: importing Numba is slow
