import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

from spec_kernels import Backend, BackendError, backend, launch, silu_mul
from tests.kernels.workload import Workload, small

needs_triton = pytest.mark.skipif(not launch.HAVE_TRITON, reason="Triton is not installed")


def test_ran_lists_only_the_kernels_that_were_launched(kernels, device):
    fresh = Backend("triton", device)
    small(device).run(fresh, "greedy", "compact")
    assert fresh.ran == {"greedy_verify", "compact_kv"}
    twins = Backend("torch", device)
    small(device).run(twins)
    assert twins.ran == set()


@pytest.mark.parametrize("name", ["torch", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("extras", [False, True])
def test_nothing_is_read_back_to_the_host(name, extras):
    """A meta tensor has no values to read, so every shape here is fixed."""
    meta = Backend(name, "meta")
    results = Workload(new=6, extras=extras).run(meta)
    assert results["attention"].shape == results["rope"].shape == (1, 6, 32, 128)
    assert results["norm"].shape == (1, 6, 4096)
    assert results["gate"].shape == (1, 6, 14336)
    for rule in ("greedy", "match", "rejection"):
        assert [tuple(part.shape) for part in results[rule]] == [(1, 5), (1,), (1,)]
    assert meta.ran == set()


def test_twins_give_the_same_without_their_host_shortcuts(monkeypatch):
    with_shortcuts = small("cpu").run(Backend("torch", "cpu"))
    monkeypatch.setattr("spec_kernels.host.readable", lambda tensor: False)
    torch.manual_seed(0)
    torch.testing.assert_close(small("cpu").run(Backend("torch", "cpu")), with_shortcuts, atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize(
    "name", [name for name in Workload().calls() if not name.startswith(("compact", "keep"))]
)
def test_a_replayed_graph_equals_the_eager_launch(name):
    operation, args = Workload("cuda").calls()[name]
    call = getattr(Backend("triton", "cuda"), operation)
    call(*args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = call(*args)
    args[0].normal_()
    graph.replay()
    assert all(map(torch.equal, tree_leaves(captured), tree_leaves(call(*args))))


def test_auto_on_a_cpu_sends_only_float32_layers_to_the_cpu_kernels(monkeypatch):
    monkeypatch.setattr(backend, "_cpu_kernel", lambda operation: lambda *args: operation)
    auto = Backend("auto", "cpu")
    names = small("cpu").calls().keys() - {"rope and attention"}  # which is two of the others
    native = {result for result in small("cpu").run(auto, *names).values() if isinstance(result, str)}
    recurrent = {"tree_conv", "tree_scan", "keep_scan"}
    assert native == {"tree_attention", "rope_store", "rms_norm", "silu_mul", *recurrent}
    narrow = small("cpu", torch.float16).run(auto).values()
    assert {result for result in narrow if isinstance(result, str)} == {"keep_scan"}  # a float32 state
    assert auto.ran == set()


@needs_triton
def test_a_failed_kernel_gives_way_under_auto_and_never_under_triton(monkeypatch):
    def broken(gate_up):
        raise launch.LaunchError("ptxas is missing")

    monkeypatch.setattr(silu_mul, "launch", broken)
    auto, x = Backend("auto", "cuda"), torch.randn(2, 6)
    with pytest.warns(UserWarning, match="ptxas is missing"):
        assert torch.equal(auto.silu_mul(x), silu_mul.twin(x))
    auto.silu_mul(x)
    assert len(auto.notes) == 1
    assert auto.ran == set()
    with pytest.raises(launch.LaunchError):
        Backend("triton", "cuda").silu_mul(x)


@needs_triton
@pytest.mark.parametrize(("capability", "replaced"), [((7, 5), True), ((8, 0), False)])
def test_without_tensor_cores_auto_takes_pytorchs_attention_and_says_so(monkeypatch, capability, replaced):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        auto, strict = Backend("auto", "cuda"), Backend("triton", "cuda")
    small("cpu").run(auto, "rope and attention", "attention")
    assert auto.ran == {"rope_store" if replaced else "tree_attention"}
    assert ["older than sm_80" in note for note in auto.notes] == [True] * replaced
    assert strict.notes == []


@pytest.mark.parametrize(("name", "device"), [("cuda", "cpu"), ("triton", "mps")])
def test_an_impossible_backend_is_refused_with_a_remedy(name, device):
    with pytest.raises(BackendError, match=r"[Uu]se .*auto"):
        Backend(name, device)


def test_without_triton_auto_has_the_twins_and_triton_says_why_not():
    script = """
import sys
sys.modules["triton"] = None
from spec_kernels import Backend, tree_attention
assert Backend("auto", "cuda").tree_attention is tree_attention.twin
Backend("triton", "cpu")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "BackendError: backend=triton needs Triton" in result.stderr
