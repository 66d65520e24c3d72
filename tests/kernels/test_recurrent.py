"""Convolutions, scans and keeping a path, against a float64 recurrence along each path, token by token."""

import math
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional as F

from spec_kernels import Backend, Layout
from spec_kernels.launch import HAVE_TRITON

SLOTS, LAYERS, ENTRIES = [2, 0], 2, 72
PARENTS = [[-1, 0, 0, 1, 2, 2, 3, 6], [-1, 0, 1, 1, 0, 4, 3, 5]]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@dataclass
class Conv:
    width: int
    biased: bool
    channels: int = 37
    keep = "keep_conv"

    def allocate(self, dtype):
        self.weight = (torch.randn(self.channels, self.width) / 2).to(dtype)
        self.bias = torch.randn(self.channels).to(dtype) if self.biased else None
        states = torch.randn(LAYERS, 3, self.width - 1, self.channels, dtype=dtype)
        return states, torch.full((LAYERS, 3, ENTRIES, self.channels), math.nan, dtype=dtype)

    def inputs(self, nodes, dtype):
        return [torch.randn(2, self.channels, nodes, dtype=dtype).transpose(1, 2)]

    def run(self, backend, inputs, state, records, layout, fold):
        weight, bias = (x if x is None else x.to(state.device) for x in (self.weight, self.bias))
        return backend.tree_conv(*inputs, weight, bias, state, records, layout, self.biased, fold)

    def step(self, state, x):
        window = torch.cat([state, x[None]])
        y = (window * self.weight.T).sum(0)
        return window[1:], F.silu(y + self.bias) if self.biased else y


@dataclass
class Scan:
    delta: bool
    by_channel: bool = False
    key_heads: int = 1
    heads: int = 2
    keys: int = 19
    values: int = 35
    keep = "keep_scan"

    def allocate(self, dtype):
        self.skip = None if self.delta else torch.randn(self.heads).to(dtype)
        size = self.keys + self.values + (self.keys if self.by_channel else 1)
        states = torch.randn(LAYERS, 3, self.heads, self.keys, self.values)
        return states, torch.full((LAYERS, 3, ENTRIES, self.heads, size), math.nan)

    def inputs(self, nodes, dtype):
        q, k = (torch.randn(2, nodes, self.key_heads, 2 * self.keys, dtype=dtype) / 3).chunk(2, 3)
        v = torch.randn(2, self.heads, self.values, nodes, dtype=dtype).permute(0, 3, 1, 2)
        g = -torch.rand(2, nodes, self.heads, *[self.keys] * self.by_channel) / 4
        g[0, 1:2, 0] = -3000  # exp(-g) overflows, and a sum from the root is too coarse for what follows
        return [q, k, v, g, (2 * torch.rand(2, nodes, self.heads)).to(dtype)]

    def run(self, backend, inputs, state, records, layout, fold):
        skip = self.skip if self.skip is None else self.skip.to(state.device)
        return backend.tree_scan(*inputs, state, records, layout, self.delta, skip, fold)

    def step(self, state, q, k, v, g, beta):
        q, k = (x.repeat_interleave(self.heads // self.key_heads, 0) for x in (q, k))
        state = state * g.exp().view(self.heads, -1, 1)
        if self.delta:
            q, k = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
            state = state + torch.einsum("h,hk,hv->hkv", beta, k, v - torch.einsum("hkv,hk->hv", state, k))
            return state, torch.einsum("hkv,hk->hv", state, q) / self.keys**0.5
        state = state + torch.einsum("h,hk,hv->hkv", beta, k, v)
        return state, torch.einsum("hkv,hk->hv", state, q) + self.skip[:, None] * v


KINDS = {
    "conv": Conv(4, True, channels=70),
    "plain conv": Conv(3, False),
    "delta": Scan(True, keys=37),
    "kimi": Scan(True, by_channel=True, key_heads=2, keys=33, values=5),
    "mamba2": Scan(False, heads=4, key_heads=2, values=7),
}


class Case:
    """A tree for each of two requests, with the state and the output that each node should have."""

    def __init__(self, kind, backend, parents, dtype=torch.float32):
        self.kind, self.backend, self.tolerance = kind, backend, TOLERANCE[dtype]
        self.before, records = kind.allocate(dtype)
        self.states, self.records = self.before.to(backend.device, copy=True), records.to(backend.device)
        self.slots, nodes = torch.tensor(SLOTS, device=backend.device), len(parents[0])
        self.inputs = kind.inputs(nodes, dtype)
        self.mask, self.after, self.outputs = torch.eye(nodes, dtype=torch.bool).repeat(2, 1, 1), {}, {}
        for row, slot in enumerate(SLOTS):
            self.after[row, -1] = self.before[1, slot].double()
            for node, parent in enumerate(parents[row]):
                token = (x[row, node].double() for x in self.inputs)
                self.after[row, node], self.outputs[row, node] = kind.step(self.after[row, parent], *token)
                if parent >= 0:
                    self.mask[row, node] |= self.mask[row, parent]

    def check_pass(self, begin, end, first=0, fold=0):
        """Nodes begin..end, where node `first` is entry 0."""
        mask = self.mask[:, first:end, first:end].to(self.slots.device)
        layout = Layout(self.slots, self.slots, mask[:, begin - first :], mask.sum(2) - 1, 2)
        inputs = [x[:, begin:end].to(mask.device) for x in self.inputs]
        found = self.kind.run(self.backend, inputs, self.states[1], self.records[1], layout, fold)
        assert found.dtype == self.inputs[0].dtype
        self.close(found, [torch.stack([self.outputs[r, n] for n in range(begin, end)]) for r in (0, 1)])

    def keep(self, path, counts):
        path, counts = (self.slots.new_tensor(x) for x in (path, counts))
        getattr(self.backend, self.kind.keep)(self.states, self.records, self.slots, path, counts)

    def check_states(self, nodes):
        self.close(self.states[1, SLOTS], [self.after[row, node] for row, node in enumerate(nodes)])
        assert torch.equal(self.states[:, 1].cpu(), self.before[:, 1])
        assert self.records[:, 1].isnan().all()

    def close(self, found, rows):
        torch.testing.assert_close(
            found.cpu().double(), torch.stack(rows), atol=self.tolerance, rtol=self.tolerance
        )


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture(scope="module", params=["torch", "auto", pytest.param("triton", marks=pytest.mark.slow)])
def backend(request, device):
    if request.param == "triton" and not HAVE_TRITON:
        pytest.skip("Triton is not installed")
    return Backend(request.param, device)


def chain(nodes):
    return [[*range(-1, nodes - 1)]] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_a_tree_only_reads_the_state_and_a_kept_path_advances_it(kind, backend, dtype):
    case = Case(kind, backend, PARENTS, dtype)
    case.check_pass(0, 8)
    assert torch.equal(case.states.cpu(), case.before)
    case.keep([[0, 1, 3, 6, 7], [0, 4, 9, 9, 9]], [5, 2])
    case.check_states([7, 4])


def test_records_accumulate_over_levels_and_unseen_ones_do_no_harm(kind, backend):
    case = Case(kind, backend, PARENTS)
    for level in [(0, 1), (1, 3), (3, 6)]:
        case.check_pass(*level)
    case.records[1, SLOTS, [2, 2]] = math.nan
    case.check_pass(6, 8)


@pytest.mark.parametrize("name", ["conv", "delta", "mamba2"])
def test_tritons_kernels_in_brief(name, kernels):
    """The others reach them only among the slow tests."""
    case = Case(KINDS[name], kernels, PARENTS, torch.float16)
    case.check_pass(0, 8)
    case.keep([[0, 2, 5], [0, 1, 3]], [3, 0])
    case.check_states([5, -1])


def test_a_count_of_zero_changes_nothing(kind, backend):
    case = Case(kind, backend, chain(1))
    case.keep([[0, 1], [0, 0]], [0, 0])
    assert torch.equal(case.states.cpu(), case.before)


@pytest.mark.parametrize(("nodes", "fold"), [(1, 1), (2, 1), (9, 6)])
def test_a_chain_folds_its_first_tokens_and_records_the_others(kind, backend, nodes, fold):
    case = Case(kind, backend, chain(nodes + 1))
    case.check_pass(0, nodes, fold=fold)
    case.check_states([fold - 1] * 2)
    case.check_pass(nodes, nodes + 1, first=fold)


def test_trees_and_chains_longer_than_a_chunk(kind, backend):
    nodes = 19 if backend.uses_triton and backend.device.type == "cpu" else 70  # The interpreter is slow.
    parents = [[-1, *(max(0, node - step) for node in range(1, nodes))] for step in (1, 3)]
    Case(kind, backend, parents).check_pass(0, nodes)
    case = Case(kind, backend, chain(nodes))
    case.check_pass(0, nodes, fold=nodes)
    case.check_states([nodes - 1] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        Conv(4, True, channels=6144),
        Scan(True, key_heads=2, heads=4, keys=128, values=128),
        Scan(True, by_channel=True, key_heads=2, keys=128, values=128),
        Scan(False, heads=4, keys=128, values=64),
    ],
    ids=["conv", "delta", "kimi", "mamba2"],
)
def test_heads_of_real_sizes(kind, backend):
    """Aligned loads compile to other code, and several programs share each head's records."""
    if backend.uses_triton and backend.device.type == "cpu":
        pytest.skip("The interpreter is too slow, and runs one program at a time.")
    parents = [[-1, *(max(0, node - step) for node in range(1, 40))] for step in (1, 3)]
    case = Case(kind, backend, parents)
    case.check_pass(0, 20)
    case.check_pass(20, 40)
    case.keep([[0, 1, 2], [0, 3, 6]], [3, 3])
    case.check_states([2, 6])
    case = Case(kind, backend, chain(40))
    case.check_pass(0, 40, fold=40)
    case.check_states([39, 39])
