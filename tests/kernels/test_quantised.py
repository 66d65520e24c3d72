import pytest
import torch
from torch._subclasses import FakeTensorMode

from spec_kernels.quantised import SCHEMES, TorchMatrix, quantise, round_inputs


@pytest.mark.parametrize(
    ("scheme", "inputs", "group"), [("int8", 96, 96), ("int4", 96, 32), ("int4", 128, 64)]
)
def test_a_weight_moves_by_half_a_step_of_its_own_group(scheme, inputs, group):
    groups = (torch.randn(9, inputs // group, group) + 0.3) * torch.rand(9, inputs // group, 1) ** 4
    groups[0] = 0
    steps = groups.abs().amax(2) / 127 if scheme == "int8" else (groups.amax(2) - groups.amin(2)) / 15
    weight = groups.flatten(1)
    before = weight.clone()
    errors = (quantise(weight, scheme).weight() - weight).view_as(groups).abs().amax(2)
    assert (errors <= 0.55 * steps + 1e-11).all()  # A scale and a centre have only 16 bits.
    assert torch.equal(weight, before)


def test_an_outlier_coarsens_only_its_own_group_of_inputs():
    x = torch.rand(2, 96)
    x[0, 40] = 1270
    errors = (round_inputs(x) - x).abs().view(6, 32).amax(1)
    assert (errors[[0, 2, 3, 4, 5]] <= 0.5 / 127).all()
    assert 0.5 < errors[1] <= 5


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 32), (77, 96), (130, 320)])
def test_pytorchs_kernels_multiply_the_same_weights(device, scheme, outputs, inputs):
    weight, bias = torch.randn(outputs, inputs, device=device), torch.randn(outputs, device=device)
    matrix, rounded = TorchMatrix.of(weight, bias, scheme, weight.device), quantise(weight, scheme).weight()
    for rows in (1, 5, 40):
        x = torch.randn(2, rows, inputs, device=device).bfloat16().float()
        torch.testing.assert_close(matrix(x), x @ rounded.T + bias, atol=0.01 * inputs**0.5, rtol=0.01)
    joined, rows = TorchMatrix.join([matrix, matrix]), torch.tensor([outputs, 0])
    assert torch.equal(joined.unpack(), torch.cat([rounded, rounded]))
    assert torch.equal(joined.unpack(rows), rounded[[0, 0]])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_call_needs_no_values_so_a_graph_can_hold_it(scheme):
    meta = torch.device("meta")
    with FakeTensorMode():
        matrix = TorchMatrix.of(torch.empty(77, 128, device=meta), None, scheme, meta)
        out = TorchMatrix.join([matrix, matrix])(torch.empty(2, 3, 128, device=meta, dtype=torch.float16))
    assert (out.shape, out.dtype) == ((2, 3, 154), torch.float16)
