import pytest

from harness.config.composer import Composer
from harness.config.exits import as_user_errors
from harness.config.sweep import baseline_of, expand
from harness.errors import UserError

DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sweep(line, *more):
    with as_user_errors():
        return expand(Composer([*line.split(), *more]))


def drafted(line, *more):
    return [cell for cell in sweep(line, *more).cells if not cell.is_baseline]


def test_a_single_run_is_its_cell_and_a_baseline_with_the_documented_defaults():
    result = sweep("strategy=draft")
    baseline, cell = result.cells
    assert result.single
    assert baseline == baseline_of(cell) and baseline.tree is None
    assert (cell.max_new_tokens, cell.batch_size, cell.repeats, cell.seed, cell.ignore_eos) == (
        128,
        1,
        1,
        0,
        False,
    )
    assert (cell.model.path, cell.drafter_path) == ("HuggingFaceTB/SmolLM2-360M-Instruct", DRAFT)
    assert result.output_dir.parent.as_posix() == "results/runs"


def test_the_baseline_appears_once_for_each_setting_that_affects_it():
    cells = sweep("-m strategy=baseline,ngram tree=chain,kary draft_length=2,3 batch_size=1,4").cells
    assert [cell.batch_size for cell in cells if cell.is_baseline] == [1, 4]
    assert len(cells) == 2 + 8


def test_keys_that_greedy_decoding_ignores_make_no_more_cells():
    cells = drafted("-m sampling.temperature=0,1 verify=match,rejection sampling.top_k=5")
    found = [(cell.sampling.temperature, cell.sampling.top_k, cell.verify) for cell in cells]
    assert found == [(0, 0, "auto"), (1, 5, "match"), (1, 5, "rejection")]


def test_a_key_applies_to_the_trees_and_strategies_that_have_it():
    cells = drafted("-m strategy=draft,ngram tree=chain,dynamic tree.nodes=7,15 strategy.quantize=int8")
    assert [cell.tree.options.get("nodes") for cell in cells] == [None, 7, 15] * 2
    assert [cell.strategy.options.get("quantize") for cell in cells] == ["int8"] * 3 + [None] * 3


def test_an_experiment_sweeps_without_the_flag_and_a_typed_value_replaces_its_axis():
    assert len(drafted("+experiment=quickstart")) == 8
    cells = drafted("+experiment=quickstart strategy=ngram draft_length=3,5 max_new_tokens=9")
    assert [(c.strategy.name, c.draft_length, c.max_new_tokens) for c in cells] == [
        ("ngram", 3, 9),
        ("ngram", 5, 9),
    ]


def test_every_shipped_experiment_and_model_expands():
    composer = Composer([])
    for name in composer.options("experiment"):
        assert drafted(f"+experiment={name} tree=chain strategy=draft")
    models = composer.options("model")
    assert len({cell.model.path for cell in drafted(f"-m model={','.join(models)}")}) == len(models) >= 6


def test_an_experiment_can_give_each_strategy_its_own_tree_and_the_user_has_the_last_word():
    _, ngram, medusa = drafted("+experiment=spec_bench")
    assert (ngram.tree.name, ngram.draft_length, ngram.strategy.options["max_match"]) == ("chain", 10, 3)
    assert (medusa.tree.name, medusa.model.chat_template) == ("medusa63", "vicuna_v1.1")
    assert {
        (c.tree.name, c.draft_length) for c in drafted("+experiment=spec_bench tree=kary draft_length=2")
    } == {("kary", 2)}


def test_the_dspark_papers_experiment_has_its_checkpoints_and_settings():
    cells = drafted("+experiment=dspark_paper")
    names = ("eagle3_qwen3_8b_ttt7", "dflash_qwen3_8b_block7", "dspark_qwen3_8b_block7")
    assert [(cell.drafter_path, cell.dataset.name) for cell in cells] == [
        (f"deepseek-ai/{name}", dataset) for name in names for dataset in ("gsm8k", "humaneval", "mt_bench")
    ]
    for cell in cells:
        assert (cell.model.path, cell.draft_length, cell.sampling.temperature) == ("Qwen/Qwen3-8B", 7, 1)
        assert (cell.dataset.turns, dict(cell.dataset.template_args)) == (1, {"enable_thinking": False})


def test_every_presets_drafters_are_for_strategies_that_exist():
    composer = Composer([])
    for name in composer.options("model"):
        assert set(composer.preset("model", name)["drafters"]) <= set(composer.options("strategy"))


def test_an_experiment_joins_its_parts_and_reads_a_copy_of_each_dataset():
    cells = drafted("+experiment=study copies.gsm8k=sums.jsonl copies.spec_bench=bench.jsonl")
    large = [cell for cell in cells if "1.7B" in cell.model.path]
    assert (len(cells), len(large)) == (10 + 20 + 3, 3)
    assert {(c.dataset.name, c.dataset.path, c.dataset.limit) for c in cells if c not in large} == {
        ("spec_bench", "bench.jsonl", 24),
        ("gsm8k", "sums.jsonl", 12),
        ("humaneval", None, 12),
    }
    selves = [cell.strategy.options["quantize"] for cell in large if cell.drafter_path == cell.model.path]
    assert selves == ["int4"]
    assert {cell.dataset.limit for cell in drafted("+experiment=study dataset.limit=2")} == {2}
    assert drafted("dataset=gsm8k copies.gsm8k=a dataset.path=b")[0].dataset.path == "b"


def test_the_studys_dflash_cells_have_the_settings_of_its_other_chains():
    def settings(line):
        chains = [c for c in drafted(line) if c.tree.name == "chain" and "360M" in c.model.path]
        return {(c.dataset.name, c.dataset.limit, c.draft_length, c.max_new_tokens) for c in chains}

    assert {cell.strategy.name for cell in drafted("+experiment=study_dflash")} == {"dflash"}
    assert settings("+experiment=study_dflash") == settings("+experiment=study")


@pytest.mark.parametrize(("name", "per_depth"), [("medusa63", [10, 28, 23, 2]), ("eagle25", [4, 8, 8, 3, 2])])
def test_published_trees_have_their_published_sizes(name, per_depth):
    paths = {tuple(path) for path in drafted(f"tree={name}")[0].tree.options["paths"]}
    assert [sum(len(path) == depth for path in paths) for depth in range(1, len(per_depth) + 1)] == per_depth
    assert all(path[:-1] in paths for path in paths if len(path) > 1)


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("model.path=mine", None),
        ("model.path=mine model.drafters.draft=small", "small"),
        (f"model.path=mine model.drafters.draft={DRAFT}", DRAFT),
        ("model.path=mine model.drafters.draft=small strategy.path=other", "other"),
        ("model.path=HuggingFaceTB/SmolLM2-360M-Instruct", DRAFT),
        (f"+experiment=self_draft model.path={DRAFT}", DRAFT),
        ("+experiment=self_draft model.path=mine", "mine"),
    ],
)
def test_a_presets_drafters_belong_to_its_own_target(line, path):
    assert {cell.drafter_path for cell in drafted(f"strategy=draft {line}")} == {path}


def test_a_presets_template_belongs_to_its_own_target_and_remote_code_is_off():
    model = drafted("model=vicuna-7b model.path=mine")[0].model
    assert (model.chat_template, model.trust_remote_code) == (None, False)


def test_a_quoted_value_survives_a_sweep():
    cells = drafted("-m draft_length=1,2", "dataset.system='Be brief, or else: [é] = 1'")
    assert {cell.dataset.system for cell in cells} == {"Be brief, or else: [é] = 1"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_new_token=5", "no key max_new_token. Did you mean max_new_tokens"),
        ("stratgy=draft", "Did you mean strategy"),
        ("sampling.temprature=1", "no key sampling.temprature. Did you mean temperature"),
        ("temperature=0.7", "no key temperature. Did you mean sampling.temperature"),
        ("temprature=0.7", "Did you mean sampling.temperature"),
        ("min_match=2", "Did you mean strategy.min_match"),
        ("path=x", "Did you mean model.path or dataset.path"),
        ("sampling.seed=1", r"Did you mean seed\?"),
        ("strategy.draft_length=1", "Did you mean draft_length"),
        ("outdir=x", "Did you mean output_dir"),
        ("dataset.limt=1", "Did you mean limit"),
        ("model.drafters.eagel3=x", "Did you mean eagle3"),
        ("tree=chain tree.nodes=15", "no key tree.nodes"),
        ("-m tree=chain,dynamic tree.node=15", "Did you mean nodes"),
        ("strategy=eagel", "(?s)strategy/eagel.*eagle3.*--config-dir"),
        ("+experiment=quick", "(?s)experiment/quick.*quickstart"),
        ("strategy=null", "strategy=null does not name a file. Choose from: baseline"),
        ("-m tree=chain,3", "does not name a file"),
        ("strategy=[draft,ngram]", "add -m"),
        ("experiment=quickstart", r"\+experiment=quickstart"),
        ("-m batch_size=1,0", "batch_size=0 is not valid. It should be greater than or equal to 1"),
        ("draft_length=2.5", "valid integer"),
        ("repeats=true", "valid integer"),
        ("sampling.temperature=nan", "finite"),
        ("sampling.top_p=0", "greater than 0"),
        ("model.dtype=fp16", "'float16'"),
        ("model.path=null", "model.path=None is not valid"),
        ("draft_length=2,4", "Add -m"),
        ("-m output_dir=a,b", "one for the whole sweep"),
        ("-m +experiment=quickstart,strategies", "one for the whole sweep"),
        ("+per_strategy.ngram=[seed]", "experiment files"),
        ("parts=[]", "experiment files"),
        ("copies.gsm8=x", "Did you mean gsm8k"),
        ("copies=x", "copies.gsm8k=FILE"),
        ("seed=${nothing}", "nothing"),
        ("dataset.path=a(b", "quote a value"),
        ("quickstart", "key=value"),
        ("~seed", "null instead"),
        ("--fast", "no flag --fast"),
        ("--config-dir /no/such/folder", "not a folder"),
    ],
)
def test_a_mistake_is_refused_with_its_cause_and_remedy(line, message):
    with pytest.raises(UserError, match=message):
        sweep(line)
