"""Plots of `Results`. Each draws on the Axes that it is given, or on new ones, and returns them."""

from harness.analysis.plots.acceptance import (
    acceptance_by_category,
    acceptance_by_context,
    acceptance_by_depth,
    acceptance_by_requests_seen,
    tree,
)
from harness.analysis.plots.plan import break_even, frontier, throughput
from harness.analysis.plots.speed import against, speedup, time_split

__all__ = [
    "acceptance_by_category",
    "acceptance_by_context",
    "acceptance_by_depth",
    "acceptance_by_requests_seen",
    "against",
    "break_even",
    "frontier",
    "speedup",
    "throughput",
    "time_split",
    "tree",
]
