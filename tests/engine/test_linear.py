import copy
import sys

import psutil
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from harness.engine.linear import PackedLinear, auto_dtype, dense_weight, join, prepare

CPU = torch.device("cpu")
IDS = torch.tensor([[3, 49, 0]])


class Subclassed(nn.Linear):
    pass


@pytest.fixture
def module():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Embedding(50, 24), nn.LayerNorm(24), Subclassed(24, 24), nn.Linear(24, 50))
    layers[3].weight = layers[0].weight
    layers.bfloat16().requires_grad_(False)
    layers.register_buffer("inv_freq", torch.tensor([1 / 3]))
    return layers


def test_a_bfloat16_checkpoint_computes_in_float32_from_16_bit_weights(module):
    expected = copy.deepcopy(module).float()(IDS)
    prepare(module, torch.float32, CPU)
    prepare(module, torch.float32, CPU)
    torch.testing.assert_close(module(IDS), expected)
    assert module[3].matrix.unpack().dtype == module[0].table.dtype == torch.bfloat16
    assert type(module[2]) is Subclassed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_arithmetic_leaves_float32_buffers_alone(module, dtype):
    expected = copy.deepcopy(module).float()(IDS)
    prepare(module, dtype, CPU)
    torch.testing.assert_close(module(IDS), expected.to(dtype), atol=0.15, rtol=0.03)
    assert torch.equal(module.inv_freq, torch.tensor([1 / 3]))


def test_model_code_can_still_read_a_weight(module):
    expected, x = module[0].weight.float(), torch.randn(2, 24)
    prepare(module, torch.float32, CPU)
    for weight in (module[0].weight, module[3].weight):
        assert (weight.dtype, weight.device, weight.shape) == (torch.float32, CPU, (50, 24))
        assert torch.equal(F.linear(x, weight.float()), F.linear(x, expected))
        assert weight.T.tolist() == expected.T.tolist()
    assert torch.equal(dense_weight(module[3], IDS[0]), expected[IDS[0]])
    assert torch.equal(dense_weight(module[2], torch.tensor([5])), module[2].weight[5:6])


def test_gradients_reach_the_input_of_a_packed_layer(module):
    prepare(module, torch.float32, CPU)
    x = torch.randn(24, requires_grad=True)
    module[3](x).sum().backward()
    torch.testing.assert_close(x.grad, dense_weight(module[3]).sum(0))


def test_off_the_cpu_layers_stay_plain(module):
    prepare(module, torch.float16, torch.device("meta"))
    assert type(module[3]) is nn.Linear
    assert module(IDS.to("meta")).dtype == torch.float16


def test_a_quantised_layer_keeps_its_float32_scales():
    layer = nn.Module()
    layer.weight = nn.Parameter(torch.ones(4, 4, dtype=torch.int8), requires_grad=False)
    layer.scale = nn.Parameter(torch.tensor([1 / 3]))
    prepare(layer, torch.bfloat16, CPU)
    assert (layer.weight.dtype, layer.scale.dtype) == (torch.int8, torch.float32)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "bias", "single"),
    [(nn.Linear, True, True), (nn.Linear, False, False), (Subclassed, True, False)],
)
def test_joined_layers_give_their_outputs_side_by_side(packed, kind, bias, single):
    layers, x = nn.ModuleList([nn.Linear(8, 32), kind(8, 5, bias)]).requires_grad_(False), torch.randn(3, 8)
    expected = torch.cat([layer(x) for layer in layers], 1)
    if packed:
        prepare(layers, torch.float32, CPU)
    joined = join(layers)
    torch.testing.assert_close(joined(x), expected)
    assert (type(joined) is (PackedLinear if packed else nn.Linear)) == single


@pytest.mark.skipif(sys.platform != "linux", reason="pages are released on Linux only")
@pytest.mark.parametrize("edited", [False, True])
def test_packing_releases_a_files_pages_unless_they_were_edited(tmp_path, edited):
    path = tmp_path / "model.safetensors"
    save_file({"weight": torch.ones(2048, 1024).bfloat16()}, path)
    stored, weight = path.read_bytes(), load_file(path)["weight"]
    if edited:
        weight += 1
    layer = nn.Linear(1024, 2048, bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    prepare(layer, torch.float32, CPU)
    resident = sum(region.rss for region in psutil.Process().memory_maps() if region.path == str(path))
    assert (resident >= weight.nbytes) if edited else (resident < weight.nbytes / 10)
    assert (weight == 1 + edited).all()
    assert path.read_bytes() == stored


def test_auto_dtype():
    assert auto_dtype(torch.bfloat16, "cpu") == torch.float32
    assert auto_dtype(torch.float16, "cuda") == torch.float16
    assert auto_dtype(torch.float32, "cuda") == torch.float32
