import pytest
import torch

from spec_kernels import Layout, cpu, rope_store, tree_attention


def random_case(lengths, new, total, heads, kv_heads, size, v_size, spare=0):
    """Random trees in shuffled slots, with queries that are a strided view."""
    torch.manual_seed(0)
    batch = len(lengths)
    mask = torch.eye(total, dtype=torch.bool).repeat(batch, 1, 1)
    for b in range(batch):
        for node in range(1, total):
            mask[b, node] |= mask[b, torch.randint(max(0, node - 3), node, ())]
    slots = torch.randperm(batch + 1)[:batch]
    layout = Layout(slots, torch.tensor(lengths), mask[:, -new:], mask.sum(2) - 1, max(lengths))
    caches = [torch.randn(batch + 1, kv_heads, max(lengths) + total + spare, d) for d in (size, v_size)]
    return torch.randn(batch, new, heads + 1, size)[:, :, 1:], *caches, layout


CASES = [
    ([0], 1, 1, 1, 1, 8, 8),
    ([200, 3, 64], 1, 1, 6, 2, 64, 64, 9),
    ([127, 60], 7, 7, 9, 3, 128, 72),
    ([70, 0], 3, 11, 4, 4, 12, 5),
    ([5], 140, 140, 2, 1, 16, 16),
]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("option", ["none", "window", "wide_window", "softcap", "sinks"])
def test_attention_equals_its_twin(case, option):
    operands = random_case(*case)
    options = {
        "none": {},
        "window": {"window": 2},
        "wide_window": {"window": 100},
        "softcap": {"softcap": 1.5},
        "sinks": {"sinks": torch.randn(case[3]) * 3},
    }[option]
    expected = tree_attention.twin(*operands, 0.3, **options)
    torch.testing.assert_close(cpu.tree_attention(*operands, 0.3, **options), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_bfloat16_is_float32_with_rounded_results(case):
    *narrow, layout = (each.bfloat16() if torch.is_tensor(each) else each for each in random_case(*case))
    q, *caches = narrow
    wide, operands = [each.float() for each in caches], [each.bfloat16() for each in rope_operands(*narrow)]
    expected = cpu.rope_store(*(each.float() for each in operands), *wide, layout)
    assert torch.equal(cpu.rope_store(*operands, *caches, layout), expected.bfloat16())
    assert all(torch.equal(found, each.bfloat16()) for found, each in zip(caches, wide, strict=True))
    expected = cpu.tree_attention(*(each.float() for each in narrow), layout, 0.3)
    assert torch.equal(cpu.tree_attention(q, *caches, layout, 0.3), expected.bfloat16())


@pytest.mark.parametrize(
    ("length", "size", "window"), [(0, 12, None), (55, 64, None), (120, 72, 70), (62, 8, 3)]
)
def test_a_node_gets_the_very_bits_of_plain_decoding(length, size, window):
    q, k_cache, v_cache, layout = random_case([length], 40, 40, 2, 1, size, size, spare=9)
    found = cpu.tree_attention(q, k_cache, v_cache, layout, 0.3, window)
    for node, sees in enumerate(layout.mask[0]):
        path = torch.cat([torch.arange(length), length + sees.nonzero()[:, 0]])
        one = torch.ones(1, 1, 1, dtype=torch.bool)
        step = Layout(layout.slots, torch.tensor([len(path) - 1]), one, torch.tensor([[0]]), len(path))
        plain = cpu.tree_attention(q[:, [node]], k_cache[:, :, path], v_cache[:, :, path], step, 0.3, window)
        assert torch.equal(found[:, [node]], plain)


def test_stale_entries_have_no_effect_however_large():
    q, k_cache, v_cache, layout = random_case([10], 4, 4, 2, 1, 16, 16, spare=20)
    expected = cpu.tree_attention(q, k_cache, v_cache, layout, 0.25)
    k_cache[:, :, 14:], v_cache[:, :, 14:] = 1e30, 1e30
    assert torch.equal(cpu.tree_attention(q, k_cache, v_cache, layout, 0.25), expected)


def test_a_nan_in_a_visible_key_reaches_the_output():
    q, k_cache, v_cache, layout = random_case([10], 1, 1, 2, 1, 16, 16)
    k_cache[:, :, 3] = torch.nan
    assert cpu.tree_attention(q, k_cache, v_cache, layout, 0.25).isnan().all()


def rope_operands(q, k_cache, v_cache):
    batch, new, _, size = q.shape
    k, v = (
        torch.randn(batch, cache.shape[1], new, cache.shape[3]).transpose(1, 2)
        for cache in (k_cache, v_cache)
    )
    return q, k, v, torch.randn(batch, new, size), torch.randn(batch, new, size)


@pytest.mark.parametrize("case", CASES)
def test_rope_store_equals_its_twin(case):
    q, k_cache, v_cache, layout = random_case(*case)
    operands, expected = rope_operands(q, k_cache, v_cache), (k_cache.clone(), v_cache.clone())
    found = cpu.rope_store(*operands, k_cache, v_cache, layout)
    torch.testing.assert_close(found, rope_store.twin(*operands, *expected, layout))
    torch.testing.assert_close((k_cache, v_cache), expected)


@pytest.mark.parametrize(("field", "value"), [("slots", -1), ("slots", 2), ("lengths", -1), ("lengths", 11)])
def test_a_layout_outside_the_cache_raises(field, value):
    q, k_cache, v_cache, layout = random_case([10], 4, 4, 2, 1, 16, 16)
    getattr(layout, field)[0] = value
    before = k_cache.clone()
    with pytest.raises(IndexError):
        cpu.tree_attention(q, k_cache, v_cache, layout, 1.0)
    with pytest.raises(IndexError):
        cpu.rope_store(*rope_operands(q, k_cache, v_cache), k_cache, v_cache, layout)
    assert torch.equal(k_cache, before)


def test_mismatched_operands_raise():
    q, k_cache, v_cache, layout = random_case([10], 4, 4, 4, 2, 16, 16)
    for operands in (
        (q[:, :3], k_cache, v_cache),
        (q[:, :, :3], k_cache, v_cache),
        (q[..., :8], k_cache, v_cache),
        (q, k_cache.half(), v_cache),
        (q, k_cache, v_cache[:, :, :9]),
        (q, k_cache, v_cache[..., ::2]),
    ):
        with pytest.raises(ValueError, match="CPU kernels need"):
            cpu.tree_attention(*operands, layout, 1.0)
