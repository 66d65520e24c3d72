import pytest

from harness.errors import IncompatibleError, UserError


def names(jobs):
    return [job.name for job in jobs]


def test_names_show_the_tree_and_whatever_else_is_swept(plan):
    jobs = plan("-m strategy=ngram tree=chain,dynamic tree.nodes=15 batch_size=1,16")
    assert names(jobs) == [
        *("baseline-b1", "ngram-chain-k4-b1", "baseline-b16", "ngram-chain-k4-b16"),
        *("ngram-dynamic-k4-n15-w4-b1", "ngram-dynamic-k4-n15-w4-b16"),
    ]
    assert [job.baseline for job in jobs] == [f"baseline-b{size}" for size in (1, 1, 16, 16, 1, 16)]


def test_a_name_depends_on_neither_the_drafters_path_nor_the_other_strategies(plan, fixtures):
    alone = plan(f"strategy=eagle3 strategy.path={fixtures}/eagle3-specforge")[1]
    among = plan("-m strategy=draft,eagle3 strategy.quantize=int8,int4")
    assert names(among) == ["baseline", "draft-chain-k4-int8", "draft-chain-k4-int4", alone.name]
    assert among[-1].fingerprint != alone.fingerprint


@pytest.mark.parametrize(
    "line", ["dataset.system='a/b','a:b','A_B'", "tree=paths tree.paths=[[0],[1]],[[0],[2]],[[0],[3]]"]
)
def test_names_are_distinct_on_any_file_system(plan, line):
    found = [name.casefold() for name in names(plan(f"-m {line}")) if name.startswith("ngram")]
    assert len(set(found)) == 3


def test_an_unset_draft_length_is_the_trees_own(plan):
    jobs = plan("-m tree=chain,eagle25 draft_length=null,4")
    assert names(jobs) == ["baseline", "ngram-chain-k4", "ngram-eagle25-k5", "ngram-eagle25-k4"]


def test_a_models_template_counts_in_the_prompts_hash_and_in_resuming(plan, tmp_path):
    template, jobs = tmp_path / "chat.jinja", [plan("")[1]]
    for text in ("{{ messages[0].content }}", "Q: {{ messages[0].content }}"):
        template.write_text(text)
        jobs.append(plan(f"model.chat_template={template}")[1])
    assert len({job.workload.digest for job in jobs}) == len({job.fingerprint for job in jobs}) == 3


def test_sampled_cells_share_the_false_alarm_rate(plan):
    jobs = plan("-m sampling.temperature=0,1 draft_length=1,2,3")
    assert sum(job.alpha for job in jobs if job.cell.sampling.temperature) == pytest.approx(5e-4)


def test_a_missing_drafter_is_an_error_alone_and_an_obstacle_in_a_sweep(plan):
    with pytest.raises(IncompatibleError, match=r"no drafter for strategy=medusa.*model\.drafters\.medusa="):
        plan("strategy=medusa model.drafters.medusa=null")
    jobs = plan("-m strategy=medusa,ngram model.drafters.medusa=null")
    assert [bool(job.obstacle) for job in jobs] == [False, True, False]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("strategy=ngram,draft model.drafters.draft=/no/such/folder", "/no/such/folder is not a folder"),
        ("model.path=/no/such/folder", "/no/such/folder is not a folder"),
        ("dataset.path=/no/such/file.jsonl", "/no/such/file.jsonl"),
        ("strategy.min_match=two", "strategy.min_match='two' is not valid"),
        ("strategy.min_match=2.0", "whole number"),
        ("strategy.min_match=null", "strategy.min_match=None is not valid"),
        ("+strategy.max_mach=2", "Did you mean max_match"),
        ("strategy._target_=nowhere.Drafter", "Cannot import nowhere.Drafter"),
        ("tree=paths tree.paths=[[0],[1,0]]", "lacks its parent"),
        ("tree=sparse tree.nodes=7,99999", "limit"),
    ],
)
def test_a_mistake_anywhere_in_a_sweep_is_found_before_a_model_loads(plan, line, message):
    with pytest.raises(UserError, match=message):
        plan(f"-m {line}")
