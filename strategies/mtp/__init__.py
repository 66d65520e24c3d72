"""Multi-token prediction (DeepSeek-AI, 2024): the extra block that ships in a target's own checkpoint."""

from strategies.mtp.drafter import Mtp

__all__ = ["Mtp"]
