import pytest
import torch
import torch.nn.functional as F

from spec_kernels import cpu


@pytest.mark.parametrize("width", [1, 16, 70, 2048])
def test_rms_norm_equals_pytorch(width):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 3, width + 1)[..., 1:] * 0.01, torch.randn(width)
    torch.testing.assert_close(cpu.rms_norm(x, weight, 1e-4), F.rms_norm(x, [width], weight, 1e-4))


@pytest.mark.parametrize("width", [5, 16, 4001])
def test_silu_mul_is_right_to_rounding_over_the_whole_range(width):
    gate = torch.linspace(-120, 120, 2 * width).view(2, width)
    up = gate.flip(0).cos()
    expected = (F.silu(gate.double()) * up).float()
    torch.testing.assert_close(cpu.silu_mul(torch.cat([gate, up], 1)), expected, rtol=5e-7, atol=1e-30)


def test_bfloat16_is_float32_with_rounded_results():
    x, weight = torch.randn(3, 70).bfloat16(), torch.randn(70).bfloat16()
    assert torch.equal(cpu.rms_norm(x, weight, 0.1), cpu.rms_norm(x.float(), weight.float(), 0.1).bfloat16())
    assert cpu.rms_norm(x, weight.float(), 0.1).dtype == torch.bfloat16  # as with an offset gain
    assert torch.equal(cpu.silu_mul(x), cpu.silu_mul(x.float()).bfloat16())


def test_mismatched_operands_raise():
    with pytest.raises(ValueError, match="as wide as the input"):
        cpu.rms_norm(torch.ones(2, 8), torch.ones(7), 1e-5)
    with pytest.raises(ValueError, match="of one width"):
        cpu.silu_mul(torch.ones(2, 7))
