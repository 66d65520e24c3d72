"""Compile, with no GPU, exactly what the wrappers launch: Triton's own launch path, on meta tensors."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch

from spec_kernels import Backend, launch, splits
from tests.kernels.workload import Workload, small

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(os.getenv("TRITON_INTERPRET") == "1", reason="Triton cannot compile")

# Per block. For sm_80 this is the limit of the consumer cards of its family, which is lower than an A100's.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


@pytest.fixture(params=[80, 90], ids=["sm_80", "sm_90"])
def arch(request):
    return request.param


@pytest.fixture
def compiled(arch, monkeypatch):
    """compiled(workload, *names) -> the binaries of its launches."""
    target = triton.backends.compiler.GPUTarget("cuda", arch, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: f"sm_{arch}",
        get_current_stream=lambda _: 0,
    )
    binaries = []

    def compile_only(kernel, device, grid, args, options):
        binaries.append(kernel.warmup(*args, grid=grid, **options))

    def collect(workload, *names):
        binaries.clear()
        with monkeypatch.context() as patch:
            patch.setattr(triton.runtime.driver, "_active", driver)
            patch.setattr(splits, "processors", lambda device: 132)
            patch.setattr(launch, "_start", compile_only)
            workload.run(Backend("triton", "meta"), *names)
        for binary in binaries:
            assert binary.asm["cubin"]
            assert f".target sm_{arch}" in binary.asm["ptx"]
            assert binary.metadata.shared <= SHARED_BYTES[arch], binary.name
        return list(binaries)

    return collect


def test_every_kernel_compiles_after_the_interpreter_has_run(compiled):
    small("cpu").run(Backend("triton", "cpu"), "norm", "attention")
    defined = {
        name
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("spec_kernels.")
        for name, value in vars(module).items()
        if name.endswith("_kernel") and isinstance(value, triton.JITFunction)
    }
    assert {binary.name for binary in compiled(Workload())} == defined


def test_a_root_alone_compiles(compiled):
    assert len(compiled(Workload(new=1, vocabulary=50257, dtype=torch.float16), "attention", "greedy")) == 4


@pytest.mark.parametrize(
    "workload",
    [
        Workload(size=256, extras=True),
        Workload(size=80, dtype=torch.float16),
        Workload(size=256, dtype=torch.float32),
    ],
    ids=["256 with window, cap and sinks", "80", "256 in float32"],
)
def test_attention_fits_other_heads_and_uses_tensor_cores_only_in_16_bits(compiled, workload):
    ptx = compiled(workload, "rope and attention")[-2].asm["ptx"]
    assert ("mma.sync" in ptx or "wgmma" in ptx) == (workload.dtype != torch.float32)  # no TF32


def test_a_new_prompt_length_or_node_count_compiles_nothing_new(compiled):
    """The warm-up's contexts are too short to be split."""
    warm = {binary.hash for new in (1, 17) for binary in compiled(Workload(new=new, bound=0))}
    for new, bound in [(2, 4096), (3, 0), (16, 0), (33, 16), (1025, 1024)]:
        assert {
            binary.name for binary in compiled(Workload(new=new, bound=bound)) if binary.hash not in warm
        } == set()
