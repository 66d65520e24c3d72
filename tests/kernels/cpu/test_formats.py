"""Each format on each route. One that this CPU lacks is compiled, and run on imitated instructions."""

import re

import pytest
import torch
from llvmlite import binding, ir

from spec_kernels import quantised
from spec_kernels.cpu import PackedMatrix, formats, matmul, routes
from spec_kernels.cpu.tile import emit_tile
from spec_kernels.cpu.vectors import F32, I8, I32, I64, emit_call, emit_fma, emit_shuffle, filled, recast

SHAPES = [(1, 32), (77, 96), (130, 192)]  # int4's groups: one, of 32, and of 64
ROWS = (0, 1, 2, 3, 4, 5, 6, 7, 16, 17, 32, 41, 101)
ROUNDING = [{"quantize": "int8"}, {"quantize": "int4"}, {"narrow": True}]
OTHERS = [pytest.param(name, marks=pytest.mark.slow) for name in routes.available()[1:] if name != "avx2"]
RUNNABLE = [name for name in routes.available() if name in (routes.available()[0], "avx2")] + OTHERS


def dequantised(weight, scheme):
    return quantised.quantise(weight, scheme).weight()


def extremes(outputs, inputs):
    """Weights and inputs whose codes are all at their limits, which would saturate a sum in 16 bits."""
    weight, x = torch.ones(outputs, inputs), torch.ones(2, inputs)
    weight[::2] = -1
    weight[:, ::64] *= -1
    x[1] = -1
    return weight, x


@pytest.mark.parametrize("route", RUNNABLE)
@pytest.mark.parametrize("scheme", quantised.SCHEMES)
def test_equals_a_float64_matmul_of_the_rounded_operands(scheme, route):
    for outputs, inputs in SHAPES:
        weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
        matrix = PackedMatrix(weight, bias, quantize=scheme, route=route)
        for rows in ROWS:
            x = torch.randn(rows, inputs) * torch.rand(inputs) ** 4
            expected = quantised.round_inputs(x).double() @ dequantised(weight, scheme).double().T + bias
            torch.testing.assert_close(matrix(x), expected.float(), atol=2e-5, rtol=1e-5)
            torch.testing.assert_close(matrix.twin(x), expected.float())
    weight, x = extremes(20, 128)
    matrix = PackedMatrix(weight, quantize=scheme, route=route)
    torch.testing.assert_close(matrix(x), matrix.twin(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("route", RUNNABLE)
@pytest.mark.parametrize("inputs", [33, 36, 96])  # Each suits another of a route's formats.
def test_narrow_rounds_as_a_bfloat16_layer(route, inputs):
    """On integers, whose sums are exact in any order."""
    weight, bias = torch.randint(-9, 9, (77, inputs)).bfloat16(), torch.randint(-9, 9, (77,)).float()
    matrix = PackedMatrix(weight, bias, narrow=True, route=route)
    x = torch.randint(-999, 999, (max(ROWS), inputs)).float()
    expected = (x.bfloat16().float() @ weight.float().T + bias).bfloat16().float()
    assert all(torch.equal(matrix(x[:rows]), expected[:rows]) for rows in ROWS)


@pytest.mark.parametrize("options", ROUNDING)
def test_a_row_depends_on_neither_its_neighbours_nor_the_threads(monkeypatch, options):
    matrix, x = PackedMatrix(torch.randn(700, 320).bfloat16(), **options), torch.randn(max(ROWS), 320)
    x[1] *= 1e4
    alone = torch.cat([matrix(row) for row in x.split(1)])
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert all(torch.equal(matrix(x[:rows]), alone[:rows]) for rows in ROWS)


@pytest.mark.parametrize("options", ROUNDING)
def test_zeros_stay_zero_and_what_is_not_finite_stays_so(options):
    weight, x = torch.randn(9, 64).bfloat16(), torch.zeros(3, 64)
    x[1, 40], x[2, 3], weight[8, 0] = torch.nan, torch.inf, torch.nan
    out = PackedMatrix(weight, **options)(x)
    assert not out[0, :8].any()
    assert not out[1:].isfinite().any()
    assert out[0, 8].isnan()


@pytest.mark.parametrize("scheme", quantised.SCHEMES)
@pytest.mark.parametrize("sizes", [(48, 16), (5, 2100)])
def test_joining_and_unpacking_keep_every_code(scheme, sizes):
    weights, x = [torch.randn(size, 96) for size in sizes], torch.randn(3, 96)
    parts = [PackedMatrix(weight, quantize=scheme) for weight in weights]
    joined, expected = PackedMatrix.join(parts), dequantised(torch.cat(weights), scheme)
    assert torch.equal(joined(x), torch.cat([part(x) for part in parts], 1))
    assert torch.equal(joined.unpack(), expected)
    assert torch.equal(joined.unpack(torch.tensor([50, 0, 50])), expected[[50, 0, 50]])


def test_bits_for_each_weight():
    weight = torch.randn(64, 2048)
    sizes = [8 * PackedMatrix(weight, quantize=scheme).nbytes / weight.numel() for scheme in ("int8", "int4")]
    assert sizes == [8 + 32 / 2048, 4.5]


def test_what_cannot_be_packed_raises():
    for options in ({"quantize": "int4"}, {"quantize": "fp8"}, {"route": "none"}):
        with pytest.raises(ValueError, match="CPU kernels need"):
            PackedMatrix(torch.ones(4, 48), **options)
    with pytest.raises(ValueError, match="round alike"):
        PackedMatrix.join([PackedMatrix(torch.ones(4, 32), quantize=each) for each in ("int4", None)])


def test_a_route_that_differs_from_the_twin_gives_way(monkeypatch):
    real, multiplier = matmul.checked_route("int8", False), matmul.multiplier
    monkeypatch.setitem(routes.ROUTES, "broken", routes.ROUTES[real])
    monkeypatch.setattr(routes, "available", lambda: ["broken", real])
    monkeypatch.setattr(
        matmul, "multiplier", lambda form, name: multiplier(form if name == real else "int4", real)
    )
    with pytest.warns(UserWarning, match="broken matmul for int8 differs"):
        assert matmul.checked_route.__wrapped__("int8", False) == real


def test_amx_is_left_alone_where_the_system_forbids_it(monkeypatch):
    monkeypatch.setattr(routes, "FEATURES", routes.ROUTES["amx"].features.split())
    for allowed, first in ((True, "amx"), (False, "avx512_bf16")):
        monkeypatch.setattr(routes, "_may_use_tiles", lambda allowed=allowed: allowed)
        assert routes.available()[0] == first


X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("route", "triple", "forms", "instruction"),
    [
        ("amx", X86, ["bfloat16_tiles"], r"tdpbf16ps\s"),
        ("avx512_bf16", X86, ["bfloat16_pairs"], r"vdpbf16ps\s.*zmm"),
        ("avx512_vnni", X86, quantised.SCHEMES, r"vpdpbusd\s.*zmm"),
        ("avx512", X86, quantised.SCHEMES, r"vpmaddubsw\s"),
        ("avx_vnni", X86, quantised.SCHEMES, r"vpdpbusd\s.*ymm"),
        ("avx2", X86, quantised.SCHEMES, r"vpmaddubsw\s"),
        ("neon", ARM, quantised.SCHEMES, r"sdot\s"),
    ],
)
def test_a_route_compiles_for_a_cpu_with_only_its_features(route, triple, forms, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    chosen = routes.ROUTES[route]
    machine = binding.Target.from_triple(triple).create_target_machine(
        features=chosen.features.replace(" ", ",")
    )
    for form in forms:
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [F32.as_pointer(), *[I64] * 8]), "tile")
        builder = ir.IRBuilder(function.append_basic_block())
        emit_tile(builder, formats.FORMATS[form], chosen, 2, 2, function.args[0], function.args[1:])
        builder.ret_void()
        assert re.search(instruction, machine.emit_assembly(binding.parse_assembly(str(module))))


def imitate(builder, name, result, *operands):
    """The instructions that a CPU may lack, as their manuals define them."""
    if "vpdpbusd" in name or "sdot" in name:
        sums, left, right = operands
        wide = ir.VectorType(I32, 4 * result.count)
        extend = builder.sext if "sdot" in name else builder.zext
        products = builder.mul(
            extend(recast(builder, left, I8), wide), builder.sext(recast(builder, right, I8), wide)
        )
        for i in range(4):
            sums = builder.add(sums, emit_shuffle(builder, products, products, [*range(i, wide.count, 4)]))
        return sums
    if "dpbf16ps" in name:
        sums, *pairs = operands
        for shift in (0, 16):
            tops = (builder.shl(each, filled(each.type, shift)) for each in pairs)
            halves = (recast(builder, builder.and_(top, filled(top.type, 0xFFFF0000)), F32) for top in tops)
            sums = emit_fma(builder, *halves, sums)
        return sums
    return emit_call(builder, name, result, *operands)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "scheme"),
    [
        ("avx512_vnni", "int8"),
        ("avx_vnni", "int4"),
        ("avx512", "int4"),
        ("neon", "int8"),
        ("avx512_bf16", None),
    ],
)
def test_with_imitated_instructions_a_route_gives_the_same_bits(monkeypatch, route, scheme):
    if route == "avx512" and "avx2" not in routes.available():
        pytest.skip("It runs AVX2's own instructions.")
    # Integers, where the order of a float sum differs.
    weight, x = (torch.randint(-99, 99, (count, 192)).float() for count in (77, 50))
    weight[:20], x[:2] = extremes(20, 192)
    expected = PackedMatrix(weight, quantize=scheme, narrow=not scheme)(x)
    monkeypatch.setattr(formats.FORMATS[scheme or "bfloat16_pairs"], "max_rows", 2)  # less to compile
    name = f"imitated_{route}"
    monkeypatch.setitem(routes.ROUTES, name, routes.ROUTES[route]._replace(features=""))
    for module in (routes, formats):
        monkeypatch.setattr(module, "emit_call", imitate)
    theirs = PackedMatrix(weight, quantize=scheme, narrow=not scheme, route=name)
    assert theirs.format == (scheme or "bfloat16_pairs")
    assert all(torch.equal(theirs(x[:rows]), expected[:rows]) for rows in ROWS)
