import pytest
import torch

from tests.kernels.cases import assert_close


@pytest.mark.parametrize("shape", [(1, 1, 4099), (2, 3, 7, 80), (5, 960)])
def test_equals_torch(backend, shape, dtype, device):
    x = torch.randn(*shape[:-1], shape[-1] + 3, dtype=dtype, device=device)[..., 3:] * 300
    x[0] /= 3e4  # small enough for eps to matter, while the other rows' squares overflow float16
    weight = torch.randn(shape[-1], dtype=dtype, device=device)
    expected = torch.nn.functional.rms_norm(x.double(), shape[-1:], weight.double(), 1e-4)
    assert_close(backend.rms_norm(x, weight, 1e-4), expected.to(dtype))


@pytest.mark.parametrize("shape", [(1, 1, 4099), (2, 3, 7, 80)])
def test_adding_first_gives_the_very_norm_of_the_sum(backend, shape, dtype, device):
    x, delta = torch.randn(2, *shape[:-1], shape[-1] + 3, dtype=dtype, device=device)[..., 3:]
    weight = torch.randn(shape[-1], dtype=dtype, device=device)
    summed, normed = backend.add_rms_norm(x, delta, weight, 1e-4)
    assert torch.equal(summed, x + delta)
    assert torch.equal(normed, backend.rms_norm(x + delta, weight, 1e-4))


def test_a_float32_weight_is_applied_before_any_rounding(backend, device):
    x, weight = torch.randn(5, 80, dtype=torch.bfloat16, device=device), torch.randn(80, device=device)
    expected = torch.nn.functional.rms_norm(x.float(), (80,), weight, 1e-4).bfloat16()
    found = backend.rms_norm(x, weight, 1e-4)
    assert found.dtype == x.dtype and (found == expected).float().mean() > 0.99
