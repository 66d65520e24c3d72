"""The captured round against the eager one.

Without a GPU, a trace of the round's operations stands in for a CUDA graph. Like a graph it refuses a host
read, freezes every shape and Python value, and replays on the same buffers.
"""

import copy
import gc
import weakref
from contextlib import contextmanager
from unittest.mock import MagicMock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.engine import Engine, Request, Sampling, load_model, shapes
from harness.engine.graphs import CudaCapture
from strategies.dflash import DFlash, DSpark
from strategies.draft import DraftModel
from strategies.eagle import Eagle
from strategies.eagle3 import Eagle3
from strategies.medusa import Medusa
from strategies.mtp import Mtp
from strategies.ngram import NGram
from tests.tiny import CONFORMANCE, PROMPTS, TARGET, decode, outputs, plain, random_model, traces

ON_GPU = torch.cuda.is_available()
SAMPLED = Sampling(1.2, top_k=20, top_p=0.9)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with self:  # `bool(tensor)` and its like show what they do only in their parts.
            if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                return result
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(
            func.tags
        ) and not by_index(func, args):
            raise RuntimeError(f"{func} reads the device")
        if "grouped_mm" in str(func):
            raise RuntimeError(f"{func} reads its offsets back on most GPUs")
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result


def by_index(func, args):
    return func is torch.ops.aten.index.Tensor and all(i is None or i.dtype == torch.long for i in args[1])


def record(work):
    work()
    with Tape() as tape:
        result = work()

    def replay():
        fresh = {}

        def current(value):
            return tree_map_only(torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), value)

        for func, args, kwargs, old in tape.calls:
            new = func(*current(args), **current(kwargs))
            fresh.update(zip(map(id, tree_leaves(old)), tree_leaves(new), strict=True))
        return current(result)

    return replay


@pytest.fixture(scope="module")
def models():
    """On a CPU, with plain layers and the twins: what native kernels and NumPy do would escape the trace."""
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            patch.setattr("harness.engine.linear.pack", lambda *_: None)
            patch.setattr("spec_kernels.host.readable", lambda tensor: False)
        target = load_model(TARGET, dtype="float32", backend="auto" if ON_GPU else "torch")
        yield (
            target,
            {
                "baseline": None,
                "draft": DraftModel(target, TARGET),
                "ngram": NGram(target),
                "dflash": DFlash(target, str(CONFORMANCE / "dflash")),
                "dflash2": DFlash(target, str(CONFORMANCE / "dflash2")),
                "dspark": DSpark(target, str(CONFORMANCE / "dspark")),
                "medusa": Medusa(target, str(CONFORMANCE / "medusa")),
                "eagle3": Eagle3(target, str(CONFORMANCE / "eagle3")),
                "eagle": Eagle(target, str(CONFORMANCE / "eagle")),
                "mtp": Mtp(target, str(CONFORMANCE / "mtp")),
            },
        )


CASES = [
    ("baseline", None, None),
    ("draft", shapes.sparse(2, 3), SAMPLED),
    ("ngram", shapes.kary(2, 2), None),
    ("dflash", shapes.dynamic(3, 7), None),
    ("dflash2", shapes.sparse(2, 3), SAMPLED),
    ("dspark", shapes.adaptive(3, 0.5), SAMPLED),
    ("medusa", shapes.sparse(3, 6), SAMPLED),
    ("eagle3", shapes.dynamic(3, 7), None),
    ("eagle3", shapes.adaptive(3, 0.6), SAMPLED),
    ("eagle", shapes.chain(2), None),
    ("mtp", shapes.sparse(2, 3), SAMPLED),
]


@pytest.mark.parametrize(("strategy", "shape", "sampling"), CASES)
def test_graphs_equal_eager(models, strategy, shape, sampling, monkeypatch):
    monkeypatch.setattr("harness.engine.graphs.SHORTEST_BUCKET", 32)
    target, drafters = models
    eager = decode(target, drafters[strategy], shape, PROMPTS[:5], 12, sampling=sampling, graphs=False)
    engine = Engine(
        target, drafters[strategy], shape, sampling, batch_size=4, max_length=48, graphs=ON_GPU or record
    )
    assert (engine.graphs, engine.notes) == ("target" if strategy == "ngram" else "round", [])
    done = engine.generate([Request(str(index), prompt, 12) for index, prompt in enumerate(PROMPTS[:5])])
    graphed = sorted(done, key=lambda completion: completion.request.prompt_id)
    assert (outputs(graphed), traces(graphed)) == (outputs(eager), traces(eager))


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1, 1, 2, 3], "long_factor": [2, 4, 8, 16], "factor": 4}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 100.0}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
ONE_KIND_DYNAMIC = {
    "max_position_embeddings": 21,
    "layer_types": ["full_attention", "sliding_attention"],
    "rope_parameters": {"full_attention": DYNAMIC_ROPE, "sliding_attention": PLAIN_ROPE},
}


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 21}),
        ("llama", {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 21}),
        ("gemma3_text", ONE_KIND_DYNAMIC),
        ("mixtral", EXPERTS),
        ("qwen3_moe", {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}),
        ("gpt_oss", EXPERTS | {"sliding_window": 6, "rope_parameters": PLAIN_ROPE}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_changing_rope_and_experts_are_captured(models, tmp_path, kind, config):
    """The output ends at the length where the frequencies change, and the cache reaches beyond it."""
    path = random_model(tmp_path, kind, **config)
    target, prompt = load_model(path, "float32", backend=models[0].backend.name), PROMPTS[0][:9]
    engine = Engine(target, DraftModel(target, path), max_length=21, graphs=ON_GPU or record)
    assert engine.graphs == "round"
    [done] = engine.generate([Request("0", prompt, 12, ignore_eos=True)])
    assert done.output_ids == plain(path, prompt, 12, eos_token_id=None)


def test_free_slots_pad_a_batch_for_as_long_as_it_runs(models):
    target, drafters = models
    engine = Engine(target, drafters["eagle3"], batch_size=4, max_length=64, graphs=ON_GPU or record)
    done = list(engine.generate([Request(str(index), PROMPTS[0], 12) for index in range(3)]))
    assert engine.round.lengths[3] == 1
    assert outputs(done) == outputs(decode(target, prompts=[PROMPTS[0]] * 3, tokens=12, graphs=False))


@pytest.mark.parametrize(("strategy", "shape", "sampling"), [case for case in CASES if case[0] != "ngram"])
def test_the_round_runs_on_tensors_that_have_no_values(models, strategy, shape, sampling):
    target, drafters = models
    if ON_GPU:
        pytest.skip("the real capture shows this")
    engine = Engine(target, drafters[strategy], copy.deepcopy(shape), sampling, batch_size=2, max_length=32)
    engine.round.eager = False
    with torch.inference_mode():
        engine.round.prefill(0, [0], 0, 0)  # as before any capture: it fills the RoPE tables
        with FakeTensorMode(allow_non_fake_inputs=True):
            rows = engine.round.run(torch.arange(2), 32)
    assert rows.shape == (2, 4 + engine.shape.depth + 1 + 2 * (engine.shape.nodes + 1))


class Peeking(Medusa):
    def rank(self, frontier):
        int(frontier.tokens.max())
        return super().rank(frontier)


def test_a_failed_capture_falls_back_and_says_so(models, caplog):
    target, _ = models
    expected = outputs(decode(target, prompts=PROMPTS[:1], tokens=8, graphs=False))

    def broken(work):
        raise RuntimeError("no capture today")

    for capture, scope in ((ON_GPU or record, "target"), (broken, "failed")):
        engine = Engine(target, Peeking(target, str(CONFORMANCE / "medusa")), max_length=48, graphs=capture)
        assert engine.graphs == scope
        assert "runs eagerly" in engine.notes[0]
        assert engine.notes[0] in caplog.text
        assert outputs(engine.generate([Request("0", PROMPTS[0], 8)])) == expected


@pytest.mark.parametrize("graphs", [False, ON_GPU or record], ids=["eager", "graphs"])
def test_an_engines_cache_is_freed_without_the_garbage_collector(models, graphs):
    target, drafters = models
    engine = Engine(target, drafters["ngram"], max_length=48, graphs=graphs)
    engine.warm_up(Request("0", PROMPTS[0], 2))
    cache = weakref.ref(engine.round.cache)
    del engine
    assert cache() is None


def test_a_capture_has_a_workspace_of_its_own_and_no_garbage_collection(monkeypatch):
    """As in PyTorch, a product takes a cuBLAS workspace only if its stream has none, and then keeps it."""
    pools, workspaces, calls = ["common"], [], []

    @contextmanager
    def capturing(*_):
        pools.append("graph")
        yield
        pools.pop()

    def product():
        workspaces[:] = workspaces or pools[-1:]
        calls.append((pools[-1], workspaces[0], gc.isenabled()))

    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", MagicMock(graph=capturing))
        patch.setattr(torch._C, "_cuda_clearCublasWorkspaces", workspaces.clear, raising=False)
        patch.setattr("harness.engine.graphs._capture_stream", MagicMock())
        CudaCapture()(product)
    product()
    assert calls[-2:] == [("graph", "graph", False), ("common", "common", True)]


@pytest.mark.skipif(not ON_GPU, reason="no CUDA device")
@torch.inference_mode()
def test_a_graph_outlives_another_that_was_captured_after_it():
    """A long, narrow product is summed in parts, in cuBLAS's workspace."""
    x = torch.ones(64, 2**15, dtype=torch.bfloat16, device="cuda")
    kept = CudaCapture()(lambda: x @ x.T)
    CudaCapture()(lambda: x @ x.T)()
    torch.cuda.empty_cache()
    assert kept().eq(2**15).all()
