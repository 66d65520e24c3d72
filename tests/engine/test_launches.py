"""What a round would launch and compile on a GPU, found without one."""

from functools import partial

import pytest
import torch

from harness.engine import Engine, Request, Sampling, load_model, shapes
from spec_kernels import Backend
from strategies.draft import DraftModel
from strategies.ngram import NGram
from tests.engine.launches import as_on_a_gpu, eagle3, launches
from tests.hybrids import ROPE, hybrid_model
from tests.tiny import TARGET, random_model

triton = pytest.importorskip("triton")


@pytest.fixture(scope="module")
def deep():
    return as_on_a_gpu(8)


@pytest.mark.parametrize("context", [16, 4096])
def test_a_plain_step_takes_at_most_nine_launches_a_layer(deep, context):
    one, eight = (launches(target, context=context) for target in (as_on_a_gpu(1), deep))
    assert eight["_attention_kernel"] == 8
    assert eight["_combine_kernel"] == (8 if context > 16 else 0)
    assert eight.total() - one.total() <= 7 * 9
    assert eight.total() <= 100


@pytest.mark.parametrize("sampling", [Sampling(1.0), Sampling(0.7, top_k=50, top_p=0.9)], ids=str)
@pytest.mark.parametrize("shape", [shapes.chain(4), shapes.sparse(4, 15), shapes.dynamic(4, 15)])
def test_a_sampled_round_is_within_15_percent_of_a_greedy_one(deep, sampling, shape):
    drafter = eagle3(deep)
    greedy, sampled = (launches(deep, drafter, each, shape=shape) for each in (None, sampling))
    assert greedy["_children_kernel"] == sampled["_children_kernel"] == 4
    assert sampled.total() <= 1.15 * greedy.total()
    assert (sampled["sort"], sampled["topk"]) == (greedy["sort"], greedy["topk"])
    assert shape.nodes > 4 or greedy.total() <= 207


@pytest.fixture
def variants(monkeypatch):
    """The variants that Triton would compile, by its own rule. The twins supply the values."""
    compiler = triton.compiler.make_backend(triton.backends.compiler.GPUTarget("cuda", 90, 32))
    seen, binders, within = set(), {}, []

    def note(kernel, grid, args, options):
        if kernel not in binders:
            binders[kernel] = triton.runtime.jit.create_function_from_signature(
                kernel.signature, kernel.params, compiler
            )
        seen.add((kernel.__name__, repr(binders[kernel](*args, **options)[1:])))

    def both(self, operation, twin, kernel):
        def call(*args, **kwargs):
            if not within:  # A twin may be made of other operations.
                kernel(*args, **kwargs)
            within.append(operation)
            result = twin(*args, **kwargs)
            within.pop()
            return result

        return call

    monkeypatch.setattr("spec_kernels.interpreter.interpret", note)
    monkeypatch.setattr(Backend, "_through_triton", both)
    return seen


@pytest.mark.parametrize(
    ("strategy", "shape", "sampling"),
    [
        ("ngram", shapes.sparse(6, 20), None),
        ("ngram", shapes.chain(5), Sampling(1.0, top_k=2)),
        ("draft", shapes.sparse(3, 6), Sampling(1.0, top_p=0.9)),
        ("eagle3", shapes.dynamic(3, 20), None),
        ("draft", shapes.adaptive(3, 0.06), Sampling(1.0)),
        ("eagle3", shapes.chain(4), Sampling(1.0, top_k=9)),
    ],
)
def test_nothing_compiles_after_the_warm_up(variants, tmp_path, strategy, shape, sampling):
    """n-gram's tree changes size from round to round. Sizes are multiples of 16, as a real model's are."""
    sizes = {"head_dim": 16, "max_position_embeddings": 512}
    path = random_model(tmp_path, "mixtral" if strategy == "draft" else "llama", **sizes)
    target = load_model(TARGET if strategy == "eagle3" else path, "float32", "cpu", "triton")
    drafter = {"ngram": NGram, "draft": partial(DraftModel, path=path), "eagle3": eagle3}[strategy](target)
    done = run_warm(Engine(target, drafter, shape, sampling, batch_size=2, max_length=400), variants)
    assert strategy != "ngram" or len({r.drafted for each in done for r in each.rounds}) > 1


ALIGNED = {
    "qwen3_5_text": {
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "rope_parameters": ROPE | {"partial_rotary_factor": 0.375},
    },
    "kimi_linear": {"head_dim": ..., "linear_head_dim": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
    | {"v_head_dim": 16},
    "nemotron_h": {"mamba_num_heads": 16, "mamba_head_dim": 16, "ssm_state_size": 16},
    "lfm2": {},
}


@pytest.mark.parametrize("strategy", ["draft", pytest.param("ngram", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ALIGNED)
def test_nothing_compiles_after_a_hybrids_warm_up(variants, tmp_path, kind, strategy):
    path = hybrid_model(tmp_path, kind, **{"head_dim": 16, "max_position_embeddings": 512} | ALIGNED[kind])
    target = load_model(path, "float32", "cpu", "triton")
    drafter = DraftModel(target, path) if strategy == "draft" else NGram(target)
    run_warm(Engine(target, drafter, shapes.sparse(3, 6), batch_size=2, max_length=400), variants)
    assert {"_tree_conv_kernel", "_keep_conv_kernel"} <= {name for name, _ in variants}


def run_warm(engine, variants):
    """Prompts of many lengths after the warm-up, which must need no new variant."""
    engine.warm_up(Request("warm", [1, 2, 3], 8))
    warm = set(variants)
    torch.manual_seed(0)
    prompts = [torch.randint(256, (size,)).tolist() for size in (1, 2, 16, 33, 380)]
    done = list(engine.generate(Request(str(len(each)), each, 12, ignore_eos=True) for each in prompts))
    assert len(warm) > 8
    assert variants - warm == set()
    return done
