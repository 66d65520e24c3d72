from dataclasses import replace

import pytest
import torch

from spec_kernels import Layout, cpu
from spec_kernels.cpu import launch

HEADS, KV_HEADS, SIZE = 4, 2, 16
HIDDEN, INNER = 120, 200


def new_block(hidden=HIDDEN, inner=INNER, **options):
    torch.manual_seed(0)

    def matrix(outputs, inputs):
        return cpu.PackedMatrix(torch.randn(outputs, inputs).bfloat16() / 8, torch.randn(outputs), **options)

    def norm(width):
        return cpu.Norm(torch.randn(width).bfloat16().float(), 1e-5)

    qkv, output = matrix((HEADS + 2 * KV_HEADS) * SIZE, hidden), matrix(hidden, HEADS * SIZE)
    mlp = norm(hidden), matrix(2 * inner, hidden), matrix(hidden, inner)
    return cpu.Block(
        norm(hidden), qkv, norm(SIZE), norm(SIZE), output, *mlp, SIZE, 0.2, 6, 9.0, torch.randn(HEADS)
    )


@pytest.fixture
def block():
    return new_block()


def operands(lengths, new, hidden=HIDDEN, dtype=torch.float32):
    batch, depths = len(lengths), torch.arange(new)
    mask = (depths[:, None] >= depths).expand(batch, -1, -1)
    layout = Layout(torch.arange(batch), torch.tensor(lengths), mask, depths.expand(batch, -1), max(lengths))
    angles, caches = torch.randn(2, batch, new, SIZE), torch.randn(2, batch, KV_HEADS, 40, SIZE)
    return torch.randn(batch, new, hidden).to(dtype), *angles.to(dtype), *caches.to(dtype), layout


def one_by_one(block, x, cos, sin, k_cache, v_cache, layout):
    def norm(inputs, which):
        return cpu.rms_norm(inputs, which.weight.to(x.dtype), which.eps)

    def linear(inputs, matrix):
        return matrix(inputs.float()).to(x.dtype)

    projected = linear(norm(x, block.attention_norm), block.qkv).unflatten(2, (-1, SIZE))
    q, k, v = projected.split([HEADS, KV_HEADS, KV_HEADS], 2)
    q = cpu.rope_store(norm(q, block.q_norm), norm(k, block.k_norm), v, cos, sin, k_cache, v_cache, layout)
    mixed = cpu.tree_attention(
        q, k_cache, v_cache, layout, block.scale, block.window, block.softcap, block.sinks
    )
    x = x + linear(mixed.flatten(2), block.output)
    return x + linear(cpu.silu_mul(linear(norm(x, block.mlp_norm), block.gate_up)), block.down)


@pytest.mark.parametrize(
    ("quantize", "dtype"), [(None, torch.bfloat16), ("int8", torch.float32), ("int4", torch.bfloat16)]
)
def test_every_format_equals_the_separate_kernels(quantize, dtype):
    block = new_block(96, 192, quantize=quantize, narrow=dtype == torch.bfloat16)
    x, cos, sin, k_cache, v_cache, layout = operands([0, 20], 7, 96, dtype)
    caches = k_cache.clone(), v_cache.clone()
    expected = one_by_one(block, x, cos, sin, *caches, layout)
    found = block(x, cos, sin, k_cache, v_cache, layout)
    torch.testing.assert_close((found, k_cache, v_cache), (expected, *caches), rtol=0, atol=0)
    assert torch.equal(cpu.Stack([block], [caches])(x, cos, sin, layout)[0], expected)


@pytest.mark.parametrize(("lengths", "new"), [([9], 1), ([0, 20, 7], 18)])
@pytest.mark.parametrize("parallel", [launch._parallel, launch._python_parallel])
def test_equals_the_separate_kernels_on_any_number_of_threads(monkeypatch, block, lengths, new, parallel):
    x, cos, sin, k_cache, v_cache, layout = operands(lengths, new)
    caches = k_cache.clone(), v_cache.clone()
    expected = one_by_one(block, x, cos, sin, *caches, layout)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(launch, "_parallel", parallel)
    for _ in range(5):
        found = block(x, cos, sin, k_cache, v_cache, layout)
        torch.testing.assert_close((found, k_cache, v_cache), (expected, *caches), rtol=0, atol=0)


def test_a_full_cache_raises(block):
    with pytest.raises(IndexError):
        block(*operands([38], 3))


def test_mismatched_parts_raise(block):
    for change in ({"down": block.output}, {"q_norm": block.mlp_norm}, {"qkv": block.gate_up}):
        with pytest.raises(ValueError, match="CPU kernels need"):
            replace(block, **change)
    x, *rest = operands([3], 2)
    with pytest.raises(ValueError, match="to match the layout"):
        block(x[:, :1], *rest)


def test_a_stack_equals_its_blocks_in_turn_for_any_pass(block):
    other = replace(
        block, down=cpu.PackedMatrix(torch.randn(HIDDEN, INNER) / 8), window=None, sinks=None, scale=0.1
    )
    blocks = [block, other, block]
    caches = [tuple(torch.randn(2, 2, KV_HEADS, 40, SIZE)) for _ in blocks]
    copies = [(k.clone(), v.clone()) for k, v in caches]
    stack = cpu.Stack(blocks, caches)
    for lengths, new in (([9], 1), ([3, 20], 5)):
        x, cos, sin, _, _, layout = operands(lengths, new)
        for each, cache, found in zip(blocks, copies, stack(x, cos, sin, layout), strict=True):
            x = each(x, cos, sin, *cache, layout)
            assert torch.equal(found, x)
    torch.testing.assert_close(caches, copies, rtol=0, atol=0)
    with pytest.raises(ValueError, match="blocks of one size"):
        cpu.Stack([block, replace(block, q_norm=None)], caches[:2])
