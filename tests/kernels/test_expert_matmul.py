import pytest
import torch

from tests.kernels.cases import assert_close


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 7, 5), (4, 70, 33), (290, 20, 67)])
@pytest.mark.parametrize("transposed", [False, True])
def test_each_row_meets_its_own_expert(backend, rows, inputs, outputs, transposed, dtype, device):
    x = torch.randn(rows, inputs + 1, dtype=dtype, device=device)[:, 1:] / inputs**0.5
    weights = torch.randn(5, inputs, outputs, dtype=dtype, device=device)
    weights = weights.mT.contiguous().mT if transposed else weights
    weights[2] = torch.nan  # No row asks for it.
    experts = torch.tensor([4, 0, 0, 3], device=device)[torch.randint(4, (rows,))]
    expected = [row.double() @ weights[expert].double() for row, expert in zip(x, experts, strict=True)]
    assert_close(backend.expert_matmul(x, weights, experts), torch.stack(expected).to(dtype))
