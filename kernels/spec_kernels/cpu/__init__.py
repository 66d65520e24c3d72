"""Kernels for the CPU, compiled by Numba on first use, so that installing needs no compiler."""

from spec_kernels.cpu.attention import tree_attention
from spec_kernels.cpu.block import Block, Norm
from spec_kernels.cpu.conv import tree_conv
from spec_kernels.cpu.matmul import PackedMatrix
from spec_kernels.cpu.pointwise import rms_norm, silu_mul
from spec_kernels.cpu.rope import rope_store
from spec_kernels.cpu.scan import keep_scan, tree_scan
from spec_kernels.cpu.stack import Stack

__all__ = [
    "Block",
    "Norm",
    "PackedMatrix",
    "Stack",
    "keep_scan",
    "rms_norm",
    "rope_store",
    "silu_mul",
    "tree_attention",
    "tree_conv",
    "tree_scan",
]
