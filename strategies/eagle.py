"""EAGLE-1 and EAGLE-2 (Li et al., 2024): a decoder layer over the target's final state.

The two share their weights, and differ in the tree. The layers and their reader are EAGLE-3's.
"""

from harness.engine import Model
from strategies.eagle3 import Eagle3
from strategies.eagle3.reader import Kind, read_network
from strategies.layout import well_formed


class Eagle(Eagle3):
    replayable = True
    kind: Kind = "eagle"

    def __init__(
        self, target: Model, path: str, rope_theta: float | None = None, keep_untrained: bool = False
    ) -> None:
        super().__init__(target, path, rope_theta=rope_theta, keep_untrained=keep_untrained)

    @staticmethod
    def check_checkpoint(path: str) -> None:
        with well_formed(path):
            read_network(path, kind="eagle")
