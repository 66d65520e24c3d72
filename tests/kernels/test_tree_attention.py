from dataclasses import dataclass

import pytest
import torch

from spec_kernels import Layout, splits, tree_attention
from tests.kernels.cases import assert_close, lineage, random_parents, tree_layout


@dataclass
class Case:
    lengths: tuple
    new: int
    total: int
    heads: int = 6
    kv_heads: int = 2
    size: int = 24
    v_size: int = 24
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    chain: bool = False

    def build(self, dtype, device):
        chain = list(range(-1, self.total - 1))
        trees = [chain if self.chain else random_parents(self.total) for _ in self.lengths]
        slots = [2, 0, 3][: len(trees)]
        layout = tree_layout(trees, self.lengths, slots, self.new, device)
        like = {"dtype": dtype, "device": device}
        q = torch.randn(len(trees), self.new, self.heads + 1, self.size, **like)[:, :, 1:]
        shape = (4, self.kv_heads, layout.bound + self.total)
        k, v = torch.randn(*shape, self.size, **like), torch.randn(*shape, self.v_size, **like)
        sinks = torch.randn(self.heads, **like) * 3 if self.sinks else None
        return trees, (q, k, v, layout, self.size**-0.5, self.window, self.softcap, sinks)


CASES = {
    "one token": Case((0, 1, 70), 1, 1),
    "tree": Case((5, 0, 67), 7, 7, size=80, v_size=80),
    "drafter level": Case((9, 3), 3, 11, heads=3, kv_heads=3, size=96, v_size=40),
    "window inside the tree": Case((6, 0), 9, 9, window=2),
    "window, cap and sinks": Case((140, 2), 4, 6, window=11, softcap=1.5, sinks=True),
    "large cap": Case((20,), 2, 2, softcap=5000.0),
    "prompt chunk": Case((3,), 71, 71, heads=2, kv_heads=1, size=8, v_size=8, window=50, chain=True),
    "split": Case((401,), 3, 3, heads=2, kv_heads=1, size=256, v_size=256),
    "empty splits": Case((450, 1), 2, 5, heads=2, kv_heads=1, window=400, sinks=True),
}


def each_path_alone(trees, q, k, v, layout, scale, window, softcap, sinks):
    """Every node as the last token of a plain sequence, in float64."""
    out = q.new_empty(*q.shape[:3], v.shape[3])
    for request, parents in enumerate(trees):
        slot, length = int(layout.slots[request]), int(layout.lengths[request])
        for row, node in enumerate(range(len(parents) - q.shape[1], len(parents))):
            sequence = [*range(length), *(length + entry for entry in lineage(parents, node))]
            sequence = sequence[-window:] if window else sequence
            for head in range(q.shape[2]):
                kv_head = head // (q.shape[2] // k.shape[1])
                scores = k[slot, kv_head, sequence].double() @ q[request, row, head].double() * scale
                weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
                mass = weights.sum() + (0 if sinks is None else sinks[head].double().exp())
                out[request, row, head] = weights @ v[slot, kv_head, sequence].double() / mass
    return out


@pytest.mark.parametrize("name", CASES)
def test_twin_equals_each_path_run_alone(name, twins, device):
    trees, args = CASES[name].build(torch.float32, device)
    out = twins.tree_attention(*args)
    assert out.is_contiguous()
    assert_close(out, each_path_alone(trees, *args))


@pytest.mark.parametrize("name", CASES)
def test_kernel_equals_twin(name, kernels, twins, dtype, device):
    _, args = CASES[name].build(dtype, device)
    out = kernels.tree_attention(*args)
    assert out.is_contiguous()
    assert_close(out, twins.tree_attention(*args))


@pytest.mark.parametrize("name", ["one token", "tree", "drafter level", "empty splits", "prompt chunk"])
def test_attention_that_also_rotates_and_stores_equals_the_two_twins(name, kernels, twins, dtype, device):
    case = CASES[name]
    _, (q, k_cache, v_cache, *rest) = case.build(dtype, device)
    k, v = (torch.randn(*q.shape[:2], case.kv_heads, size).to(q) for size in (case.size, case.v_size))
    angles = torch.rand(*q.shape[:2], case.size // 2).repeat(1, 1, 2) * 7
    new = (q, k, v, angles.cos().to(q), angles.sin().to(q))
    keys, values = k_cache.clone(), v_cache.clone()
    expected = twins.rope_attention(*new, keys, values, *rest)
    assert_close(kernels.rope_attention(*new, k_cache, v_cache, *rest), expected)
    assert_close(k_cache, keys)
    assert torch.equal(v_cache, values)


def test_kernel_reads_nothing_outside_the_live_window(kernels, twins, device):
    _, args = Case((90, 30), 3, 3, window=8).build(torch.float32, device)
    expected = twins.tree_attention(*args)
    _, k, v, layout, *_ = args
    for slot, length in zip(layout.slots, layout.lengths, strict=True):
        for cache in (k, v):
            cache[slot, :, : length - 7] = cache[slot, :, length + 3 :] = torch.nan
    assert_close(kernels.tree_attention(*args), expected)


def test_expanded_layout_whose_entries_see_ahead(kernels, twins, device):
    _, (q, k, v, layout, scale, *_) = Case((4, 9), 5, 5).build(torch.float32, device)
    everything = torch.ones(1, 1, 1, dtype=torch.bool, device=device).expand(2, 5, 5)
    depths = torch.arange(10, device=device)[::2].expand(2, 5)
    args = (q, k, v, Layout(layout.slots, layout.lengths, everything, depths, layout.bound), scale, 6)
    assert_close(kernels.tree_attention(*args), twins.tree_attention(*args))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow for the interpreter")
@pytest.mark.parametrize(
    "case", [Case((4096,), 33, 33, 32, 8, 128, 128), Case((900, 7), 300, 300, 32, 8, 128, 128)]
)
def test_kernel_equals_twin_at_full_size(case, dtype):
    _, args = case.build(dtype, "cuda")
    assert_close(tree_attention.launch(*args), tree_attention.twin(*args))


def test_decoding_is_split_to_fill_a_device_and_a_prompt_chunk_is_not(monkeypatch):
    monkeypatch.setattr(splits, "processors", lambda device: 132)
    assert 132 <= 8 * splits.choose(None, programs=8, blocks=65) <= 264
    assert splits.choose(None, programs=256, blocks=65) == 1
    assert splits.choose(None, programs=8, blocks=2) == 1
