"""Sweeps, plans and training on a hybrid target, as their commands run them."""

from pathlib import Path

import pytest

import harness
from harness.config.composer import quote
from harness.engine import load_model
from harness.errors import IncompatibleError, UserError
from harness.plan import measure_costs
from harness.plan.__main__ import main as plan_main
from harness.train.__main__ import main as train_main
from strategies.eagle3.training import Eagle3Trainee
from tests.architectures import KINDS, small_config, small_model
from tests.hybrids import hybrid_model, hybrid_module
from tests.tiny import save

# As in Qwen3.5, a prompt ends by opening the reasoning, which the history then leaves out.
TEMPLATE = (
    "{% for m in messages %}{{ m['role'][0] + ':' + m['content'] + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:<think>{% endif %}"
)
ROUNDS = ["prompt_id", "turn", "round", "drafted", "accepted", "emitted"]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Overrides for a target, and a draft model that is often wrong."""
    modules = [hybrid_module(noise=noise, max_position_embeddings=256) for noise in (0, 0.2)]
    for module in modules:  # so that no answer ends early
        module.lm_head.weight[module.config.eos_token_id] = 0
    target, draft = (save(module, tmp_path_factory.mktemp("hybrid")) for module in modules)
    (Path(target) / "chat_template.jinja").write_text(TEMPLATE)
    return f"model.path={quote(target)}", f"model.drafters.draft={quote(draft)}"


def test_later_turns_resume_before_the_templates_suffix_and_replay_agrees(run, hybrid, prompts_file):
    dataset = prompts_file(["Who sent ropes to Lima?", "And to Riga?", "Why?"], ["List: Ivo."])
    line = "runner=engine,replay strategy=draft tree=sparse tree.nodes=6 draft_length=2 max_new_tokens=8"
    results = run(line, *hybrid, *dataset)
    engine, replay = (results.select(runner=name, strategy="draft") for name in ("engine", "replay"))
    assert engine.summary["lossless"].tolist() == ["exact"]
    assert {0, 2} <= set(engine.rounds["accepted"])
    assert engine.rounds[ROUNDS].to_numpy().tolist() == replay.rounds[ROUNDS].to_numpy().tolist()
    turns = engine.requests[engine.requests["prompt_id"] == "0"].sort_values("turn")
    expected = [0, *(turns["prompt_tokens"][:-1] - len("<think>") - 2)]
    assert turns["reused_tokens"].tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "bamba"])
def test_transformers_runs_a_cell_or_says_that_it_cannot(run, tmp_path, kind):
    path = quote(hybrid_model(tmp_path / "model", kind))
    draft = quote(hybrid_model(tmp_path / "draft", kind, noise=0.2))
    line = "runner=engine,transformers strategy=draft,ngram"
    results = run(line, f"model.path={path}", f"model.drafters.draft={draft}")
    summary = results.summary
    skipped = summary[summary["status"] != "ok"]
    assert (skipped["status"] == "skipped").all() and (skipped["runner"] == "transformers").all()
    assert skipped["reason"].str.contains("transformers cannot").all()
    assert set(summary.drop(skipped.index)["lossless"]) == {"exact"}
    answers = results.requests.groupby("prompt_id")["output_ids"]
    assert all(len({*map(tuple, ids)}) == 1 for _, ids in answers)


@pytest.mark.slow
def test_a_plan_times_its_rounds_and_predicts_the_accepted_length(argv, hybrid, out, monkeypatch):
    monkeypatch.setattr(measure_costs, "MOST", 3)
    assert plan_main(argv("strategy=draft draft_length=2 plan.max_nodes=4 dataset.limit=4", *hybrid)) == 0
    results = harness.load(out)
    planned = results.plan.candidates.dropna(subset="measured").set_index("cell")["accepted_length"]
    real = results.summary.set_index("cell")["accepted_length"][planned.index]
    assert planned.tolist() == pytest.approx(real.tolist()) and 1 < real.min() < 3
    assert set(results.summary["lossless"]) == {"exact"}


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "epochs"), [("eagle3", 30), ("medusa", 30), ("dflash", 60)])
def test_a_drafter_is_trained_for_it_and_decodes_losslessly(run, hybrid, tmp_path, strategy, epochs):
    (tmp_path / "prompts.txt").write_text("Be Mia, who sells kites.\nWrite about Oto in Oslo.")
    dataset = "dataset=file", f"dataset.path={quote(str(tmp_path / 'prompts.txt'))}"
    recipe = (
        f"strategy={strategy} model.dtype=float32 device=cpu data.temperatures=[0] data.max_new_tokens=24 "
        f"data.held_out=0 optimiser.epochs={epochs} optimiser.learning_rate=0.03 "
        "optimiser.sequence_length=128 optimiser.sequences_per_step=1"
    )
    places = f"output_dir={quote(str(tmp_path / 'run'))}", f"cache_dir={quote(str(tmp_path / 'cache'))}"
    train_main([hybrid[0], *dataset, *places, *recipe.split()])
    folder = quote(str(tmp_path / "run" / "drafter"))
    results = run(
        f"strategy={strategy} tree=dynamic batch_size=2", *hybrid, *dataset, f"strategy.path={folder}"
    )
    cell = results.select(strategy=strategy).summary
    assert cell["lossless"].item() == "exact" and cell["accepted_length"].item() > 1.5


@pytest.mark.slow
def test_a_target_with_no_attention_needs_the_drafters_sizes(tmp_path):
    target = load_model(save(small_model(small_config("mamba2")), tmp_path), "float32")
    with pytest.raises(UserError, match=r"no attention layer.*recipe\.kv_heads"):
        Eagle3Trainee(target, heads=4)
    assert Eagle3Trainee(target, heads=4, kv_heads=2, head_size=8).config["num_key_value_heads"] == 2


def test_mamba_1_is_refused_before_any_cell(run, out, tmp_path):
    path = hybrid_model(tmp_path / "jamba", "jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=2)
    with pytest.raises(IncompatibleError, match="Mamba-1"):
        run("strategy=ngram", f"model.path={quote(path)}")
    assert not list(out.rglob("*.parquet"))


@pytest.mark.skipif("qwen4_text" not in KINDS, reason="This transformers has no Qwen4.")
def test_prompts_beyond_a_sparse_budget_are_refused_with_its_name(run, out, tmp_path):
    path = save(small_model(small_config("qwen4_text")), tmp_path / "sparse")
    with pytest.raises(
        IncompatibleError, match=r"too long .* 16 tokens by its sparse attention \(indexer_bud"
    ):
        run("strategy=ngram", f"model.path={quote(path)}")
    assert not list(out.rglob("*.parquet"))
