import pytest
import torch
import torch.nn.functional as F

from spec_kernels.cpu import PackedMatrix, launch

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (77, 33), (368, 64), (1100, 7)])
@pytest.mark.parametrize("biased", [False, True])
def test_equals_a_float64_matmul(dtype, outputs, inputs, biased):
    weight, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs) * biased
    matrix = PackedMatrix(weight, bias if biased else None)
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 13, 48, 49, 101):
        x = torch.randn(rows, inputs)
        expected = F.linear(x.double(), weight.double(), bias.double()).float()
        torch.testing.assert_close(matrix(x), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_keeps_the_narrowest_exact_form(dtype):
    weight = torch.randn(37, 20).to(dtype)
    matrix = PackedMatrix(weight.float())
    rows = torch.tensor([36, 0, 17, 8, 8])
    assert matrix.unpack().dtype == dtype
    assert torch.equal(matrix.unpack(), weight)
    assert torch.equal(matrix.unpack(rows), weight[rows])


def test_one_inexact_value_keeps_a_matrix_in_float32():
    weight = torch.randn(32, 8).bfloat16().float()
    weight[-1, -1] = 1 + 2**-20
    assert torch.equal(PackedMatrix(weight).unpack(), weight)


def test_a_row_does_not_depend_on_its_neighbours():
    matrix, x = PackedMatrix(torch.randn(200, 300).bfloat16()), torch.randn(60, 300)
    together = matrix(x)
    for rows in (1, 2, 5, 11):
        assert torch.equal(matrix(x[:rows]), together[:rows])


@pytest.mark.parametrize("parallel", [launch._parallel, launch._python_parallel])
def test_the_result_does_not_depend_on_the_threads(monkeypatch, parallel):
    matrix, x = PackedMatrix(torch.randn(1000, 300).bfloat16()), torch.randn(2, 300)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected = matrix(x)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(launch, "_parallel", parallel)
    assert torch.equal(matrix(x), expected)


def test_takes_strided_inputs_of_any_rank():
    weight, x = torch.randn(20, 9), torch.randn(9, 3, 2).permute(2, 1, 0)
    torch.testing.assert_close(PackedMatrix(weight)(x), F.linear(x, weight))
    torch.testing.assert_close(PackedMatrix(weight)(x[0, 0]), F.linear(x[0, 0], weight))


@pytest.mark.parametrize(("first", "dtype"), [(64, torch.bfloat16), (5, torch.bfloat16), (64, torch.float32)])
def test_joining_puts_the_outputs_side_by_side(first, dtype):
    parts = [
        PackedMatrix(torch.randn(first, 12).to(dtype), torch.randn(first)),
        PackedMatrix(torch.randn(7, 12).bfloat16(), torch.randn(7)),
    ]
    x = torch.randn(3, 12)
    assert torch.equal(PackedMatrix.join(parts)(x), torch.cat([part(x) for part in parts], 1))


@pytest.mark.parametrize(
    "x", [torch.ones(2, 9), torch.ones(2, 8).bfloat16(), torch.ones(2, 8, device="meta")]
)
def test_a_wrong_input_raises(x):
    with pytest.raises(ValueError, match="CPU kernels need"):
        PackedMatrix(torch.ones(4, 8))(x)


@pytest.mark.parametrize("row", [-1, 4])
def test_padding_cannot_be_read_as_a_row(row):
    with pytest.raises(IndexError):
        PackedMatrix(torch.ones(4, 8)).unpack(torch.tensor([row]))
