"""Replaces a model's layers with fused ones that behave the same, whatever they are named."""

from harness.engine.fusion.replacement import fuse

__all__ = ["fuse"]
