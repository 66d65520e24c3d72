"""Counts a round's launches on a GPU, without one. `python -m tests.engine.launches` prints them.

A launch is a Triton kernel, or a PyTorch operation that is neither a view nor a bare allocation. A few of the
latter, such as a sort, take several kernels, so a count that includes them is too low.
"""

import tempfile
from collections import Counter
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from harness.engine import Engine, Sampling, load_model, shapes
from spec_kernels import Backend
from strategies.eagle3 import Eagle3
from tests.tiny import CONFORMANCE, TARGET, random_model, reference

FREE = {"empty", "new_empty", "empty_like", "_unsafe_view", "lift_fresh", "scalar_tensor", "detach_"}


class Operations(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "aten":
            return func(*args, **(kwargs or {}))
        with self:  # `reshape` and its like may be a view or a copy.
            result = func.decompose(*args, **(kwargs or {}))
        if result is not NotImplemented:
            return result
        name = func.overloadpacket.__name__
        if not func.is_view and name not in FREE:
            self.counts[name] += 1
        return func(*args, **(kwargs or {}))


def as_on_a_gpu(layers, kind="llama", **config):
    """A target as wide as the conformance one, whose linear layers are not packed."""
    sizes = {"hidden_size": reference(TARGET).config.hidden_size, "max_position_embeddings": 8192}
    with tempfile.TemporaryDirectory() as folder, patch("harness.engine.linear.pack"):
        path = random_model(folder, kind, num_hidden_layers=layers, **sizes | config)
        return load_model(path, "float32", "cpu", "torch")


def eagle3(target):
    with patch("harness.engine.linear.pack"):
        return Eagle3(target, str(CONFORMANCE / "eagle3"), taps=[1, 4, 6])


@torch.inference_mode()
def launches(target, drafter=None, sampling=None, context=4096, shape=None):
    """One round's, by name, on tensors without values."""
    engine = Engine(target, drafter, shape or shapes.chain(4), sampling, max_length=context)
    engine.round.prefill(0, [1, 2], 0, 0)
    slots, counts = torch.arange(1), Counter()
    engine.round.run(slots, 2)  # builds the tree's plan

    def interpret(kernel, grid, args, options):
        counts.update([kernel.__name__] * all(grid))

    with (
        patch.dict(vars(target.backend), vars(Backend("triton", "cpu"))),
        patch("spec_kernels.interpreter.interpret", interpret),
        FakeTensorMode(allow_non_fake_inputs=True),
        Operations(counts),
    ):
        engine.round.run(slots, context)
    return counts


if __name__ == "__main__":
    target = as_on_a_gpu(8)
    drafter = eagle3(target)
    for name, counts in {
        "plain step, 32 layers": launches(as_on_a_gpu(32)),
        "plain step, 8 layers": launches(target),
        "EAGLE-3 chain of 4, greedy": launches(target, drafter),
        "EAGLE-3 chain of 4, temperature 1": launches(target, drafter, Sampling(1.0)),
        "EAGLE-3 chain of 4, top-p 0.9": launches(target, drafter, Sampling(1.0, top_p=0.9)),
    }.items():
        print(f"{name}: {counts.total()}\n  {dict(counts.most_common())}")
