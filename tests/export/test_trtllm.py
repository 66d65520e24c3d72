"""The options file, against the rules in TensorRT-LLM's manual."""

from pathlib import Path

import pytest
import yaml

from harness.analysis.stored_plan import PlannedDrafter
from tests.export.conftest import checkpoint

GUIDE = Path(__file__).parents[2] / "docs" / "export.md"
TAPS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture
def served(export):
    def served(*arguments):
        commands, comments = export("trtllm", *arguments)
        assert all(words[0] == "trtllm-serve" for words in commands)
        files = (Path(words[words.index("--config") + 1]) for words in commands)
        return [yaml.safe_load(file.read_text()) for file in files], comments

    return served


@pytest.mark.parametrize(
    ("strategy", "drafter", "expected"),
    [
        ("draft", "org/small", {"decoding_type": "Draft_Target", "speculative_model": "org/small"}),
        ("ngram", None, {"decoding_type": "NGram", "max_matching_ngram_size": 6, "is_public_pool": False}),
        ("mtp", "org/target", {"decoding_type": "MTP"}),
        ("dflash", "org/block", {"decoding_type": "DFlash", "speculative_model": "org/block"}),
        ("dspark", "org/block", {"decoding_type": "DSpark", "speculative_model": "org/block"}),
    ],
)
def test_chains(run, served, strategy, drafter, expected):
    run.chain(strategy, 2, 3, drafter=drafter)
    [options], _ = served()
    assert options["speculative_config"] == {"max_draft_len": 3} | expected
    assert options.get("disable_overlap_scheduler", False) == (strategy in ("draft", "ngram"))
    assert served("--cell", "baseline")[0] == [{"dtype": "float32"}]


def test_a_dynamic_tree_has_at_most_width_times_depth_nodes(run, served):
    run.dynamic("eagle3", 2)
    run.add("eagle3-big", 1.5, tree="dynamic", draft_length=3, nodes=9, tree_width=2, drafter="org/other")
    keys = "use_dynamic_tree", "max_draft_len", "dynamic_tree_max_topK", "max_total_draft_tokens"
    for cell, expected in (("eagle3", [True, 5, 3, 15]), ("eagle3-big", [True, 3, 2, 6])):
        [options], comments = served("--cell", cell)
        assert [options["speculative_config"][key] for key in keys] == expected
        assert ("neither measured nor predicted" in comments) == (cell == "eagle3-big")


@pytest.mark.parametrize(
    ("config", "branches"),
    [
        ({"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}, False),
        ({"sliding_window": 128}, False),
        ({"sliding_window": 128, "use_sliding_window": False}, True),
        ({"kv_lora_rank": 512}, False),
    ],
)
def test_windows_and_latent_attention_get_a_chain(run, served, config, branches):
    run.dynamic("eagle3", 2, model=checkpoint("target", **config))
    assert ("use_dynamic_tree" in served()[0][0]["speculative_config"]) == branches


@pytest.mark.parametrize(("first", "schedule"), [(4, {1: 4, 4: 3, 8: 2, 64: 0}), (2, {8: 2, 64: 0})])
def test_a_plan_becomes_upper_bounds_that_start_at_the_greatest_length(run, served, first, schedule):
    run.chain("eagle3-b1", 2, first).dynamic("eagle3-tree", 3)
    later = ("ours", 4, 3, 3, 1.5, None), ("ours", 8, 2, 2, 1.2, None), ("ours", 64, 1, 1, 0.7, None)
    run.plan(("ours", 1, first, first, 2, "eagle3-b1"), *later)
    [options], comments = served()
    config = options["speculative_config"]
    assert (config["max_draft_len"], config["draft_len_schedule"]) == (first, schedule)
    assert "use_dynamic_tree" not in config and "varies only a chain's length" in comments


def test_ngram_gets_no_schedule(run, served):
    run.chain("ngram", 2, 3).plan(("another", 1, 3, 3, 2, "ngram"), ("another", 4, 1, 1, 1.5, None))
    assert "draft_len_schedule" not in served()[0][0]["speculative_config"]


def test_the_manual_s_example(run, export, tmp_path, monkeypatch):
    """With stand-in configs in the hub's cache."""
    target, head = "openai/gpt-oss-120b", "nvidia/gpt-oss-120b-Eagle3-long-context"
    layout = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": None}
    cached = {
        target: checkpoint("target", num_hidden_layers=36, sliding_window=128),
        head: checkpoint("head", ["fc.weight"], eagle_config={TAPS: [1, 17, 32]}, **layout),
    }
    monkeypatch.setattr(
        "harness.export.checkpoints.try_to_load_from_cache", lambda name, file, *_: f"{cached[name]}/{file}"
    )
    facts = {"model": target, "drafter": head, "dtype": "bfloat16"}
    run.chain("eagle3-b1", 2, 4, **facts).chain("eagle3-b4", 1.4, 2, batch_size=4, **facts)
    rows = (
        ("ours", 1, 4, 4, 2, "eagle3-b1"),
        ("ours", 4, 2, 2, 1.4, "eagle3-b4"),
        ("ours", 16, 1, 1, 0.8, None),
    )
    run.plan(*rows, drafters={"ours": PlannedDrafter("eagle3", head, {})})
    [words], _ = export("trtllm")
    guide = " ".join(GUIDE.read_text().replace("\\\n", "").split())
    assert " ".join(words) in guide and " ".join(Path(words[-1]).read_text().split()) in guide
