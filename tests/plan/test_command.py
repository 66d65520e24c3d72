"""`python -m harness.plan`, on the tiny target."""

import itertools
import json
import shlex
import shutil
import sys
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import harness
from harness.analysis import plan_text
from harness.config.composer import Composer, quote
from harness.errors import UserError
from harness.experiment import sweep
from harness.export import __main__ as export
from harness.plan import measure_costs, recorder
from harness.plan.__main__ import main
from harness.plan.config import read_command
from harness.plan.costs import read_costs
from harness.plan.ranks import read_ranks
from harness.plan.replay import Replay
from harness.plan.round_timer import RoundTimer
from harness.plan.run import without_absent
from tests.tiny import CONFORMANCE

TINY = [
    *(f"model.{key}={quote(str(CONFORMANCE / 'target'))}" for key in ("path", "drafters.draft")),
    *(f"model.drafters.{name}={quote(str(CONFORMANCE / name))}" for name in ("eagle3", "medusa")),
    *("model.dtype=float32", "device=cpu", "max_new_tokens=16", "dataset=file"),
    f"dataset.path={quote(str(CONFORMANCE / 'prompts.jsonl'))}",
]
# Trees are free up to 4 nodes at batch size 1, and never pay at batch size 4.
SERVER = """step,batch_size,context,depth,nodes,ms
verify,1,50,,0,10
verify,1,50,,4,10
verify,1,50,,8,40
verify,4,50,,0,10
verify,4,50,,8,400
eagle3,1,50,1,1,0
eagle3,1,50,3,3,0
eagle3,4,50,1,1,0
eagle3,4,50,3,3,0
"""


def plan(out, line):
    assert main([*TINY, f"output_dir={quote(str(out))}", *shlex.split(line)]) == 0
    return harness.load(out)


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr(sweep, "publish", lambda folder, **_: harness.load(folder))
    monkeypatch.setattr(measure_costs, "MOST", 3)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("costs") / "server.csv"
    path.write_text(SERVER)
    return f"strategy=eagle3 draft_length=3 plan.costs={path}"


@pytest.fixture(scope="module")
def planned(tmp_path_factory, server):
    out = tmp_path_factory.mktemp("plan")
    return out, plan(out, server)


def test_the_best_tree_runs_and_accepts_what_was_replayed(planned, tmp_path, undrawn):
    out, results = planned
    best = json.loads((out / "best_tree.json").read_text())
    assert (best["strategy"], best["paths"]) == ("eagle3", results.plan.best.paths)
    assert 1 < len(best["paths"]) <= 4 and best["predicted"] == pytest.approx(best["accepted_length"])
    tree = ["strategy=eagle3", "tree=paths", f"tree.file={out / 'best_tree.json'}"]
    real = harness.run([*TINY, *tree, f"output_dir={tmp_path}"]).select(strategy="eagle3")
    assert real.summary["accepted_length"].item() == pytest.approx(best["accepted_length"], abs=1e-12)
    joint = dict(zip(map(tuple, best["paths"]), results.plan.stored.best_joint, strict=True))
    assert joint == pytest.approx(dict(zip(map(tuple, real.nodes["path"]), real.nodes["joint"], strict=True)))


def test_each_half_has_its_own_figures(planned):
    _, results = planned
    stored, best = results.plan.stored, results.plan.best
    assert len(stored.chosen) == len(stored.held_out) == 3 and not {*stored.chosen} & {*stored.held_out}
    totals = results.conversations[results.conversations["cell"] == best.cell]
    for ids, length in (
        (stored.chosen, "accepted_length_chosen"),
        (stored.held_out, "accepted_length_held_out"),
    ):
        sums = totals[totals["prompt_id"].isin(ids)].sum(numeric_only=True)
        assert best[length] == pytest.approx(sums["tokens"] / sums["rounds"])
    assert best.measured_held_out == pytest.approx(sums["baseline_s"] / sums["share_s"])
    assert best.predicted_chosen == results.plan.candidates["predicted_chosen"].max()
    assert results.plan.candidates["measured"].count() == 3


def test_predictions_from_this_devices_costs_are_held_against_the_real_runs(planned):
    made, rows = planned[1].plan, planned[1].plan.candidates.head(4)
    rows = rows.assign(predicted=[1.09, 1.5, 1.11, 9], measured=[1, 2, 1, None])
    line = "1 of 3 predictions came within 10% of the measured speed-up. The furthest was off by -25%."
    assert line in plan_text.caveats(
        replace(made, stored=replace(made.stored, own_costs=False), candidates=rows)
    )
    assert line not in plan_text.caveats(replace(made, candidates=rows))


def test_the_report_shows_the_plan(planned):
    out, _ = planned
    page = (out / "report.html").read_text()
    for text in (
        "plan_frontier",
        "plan_break_even",
        "plan_throughput",
        "best_tree.json",
        "to stop paying by 4",
        "you supplied",
    ):
        assert text in page
    assert (out / "tables" / "plan.csv").exists()


def test_new_costs_reuse_the_ranks_and_plain_decoding_can_win(
    planned, server, tmp_path, undrawn, monkeypatch
):
    out = shutil.copytree(planned[0], tmp_path / "out")
    monkeypatch.setattr(recorder, "record", None)
    (tmp_path / "slow.csv").write_text(SERVER.replace(",0\n", ",500\n"))
    results = plan(out, f"{server} plan.costs={tmp_path / 'slow.csv'} plan.confirm=0")
    assert plan_text.advice(results.plan, results.summary)[0].startswith(
        "Plain decoding is predicted to beat"
    )
    assert list(results.summary["strategy"]) == ["baseline"]
    assert json.loads((out / "best_tree.json").read_text())["paths"]


def test_another_sweep_in_the_folder_does_not_show_the_plan(planned, tmp_path, undrawn):
    out = shutil.copytree(planned[0], tmp_path / "out")
    assert harness.run([*TINY, "dataset.limit=1", f"output_dir={out}"]).plan is None


@pytest.mark.slow
def test_all_four_are_planned_on_measured_costs_and_the_plan_resumes(tmp_path, undrawn, monkeypatch, capsys):
    line = "draft_length=2 plan.max_nodes=3 plan.batch_sizes=[2] plan.confirm=1 dataset.limit=2"
    first = plan(tmp_path, line).plan
    leaders = first.leaders
    assert sorted(zip(leaders["drafter"], leaders["batch_size"], strict=True)) == [
        (name, size) for name in ("draft", "eagle3", "medusa", "ngram") for size in (1, 2)
    ]
    assert all((tmp_path / "plan" / name).exists() for name in first.stored.files)
    costs = read_costs(next(tmp_path.glob("plan/costs-*")))
    assert (
        0
        <= costs.draft("ngram", 1, 0, 1, 1)
        <= costs.draft("ngram", 1, 0, 2, 2)
        <= costs.draft("ngram", 1, 0, 2, 3)
    )
    monkeypatch.setattr(recorder, "record", None)
    monkeypatch.setattr(recorder, "RoundTimer", None)
    assert plan(tmp_path, line).plan.stored == first.stored
    assert "Running 0 of" in capsys.readouterr().out


def test_without_a_strategy_every_drafter_of_the_target_is_planned():
    def strategies(*overrides):
        cells = without_absent(read_command(Composer([*TINY, *overrides], "plan"))).sweep.cells
        return {cell.strategy.name for cell in cells} - {"baseline", "draft", "ngram", "medusa", "eagle3"}

    assert strategies("model.drafters.dflash=mine") == {"dflash"}
    assert strategies(f"model.path={quote(str(CONFORMANCE / 'mtp'))}") == {"mtp"}


@pytest.mark.slow
def test_a_block_drafter_is_recorded_at_each_depth(tmp_path, undrawn):
    (tmp_path / "costs.csv").write_text(SERVER.replace("eagle3", "dflash"))
    drafter = f"strategy=dflash strategy.path={quote(str(CONFORMANCE / 'dflash'))} runner=replay"
    line = f"{drafter} plan.costs={tmp_path / 'costs.csv'} draft_length=1,2,3 tree=chain plan.confirm=0"
    results = plan(tmp_path / "out", f"{line} max_new_tokens=32")
    ran = results.plan.candidates.dropna(subset="cell").set_index("cell")["accepted_length"]
    real = results.summary.set_index("cell")["accepted_length"]
    assert len(ran) == 3 and list(ran) == pytest.approx(list(real[ran.index]))
    deepest = Replay(read_ranks(next(tmp_path.glob("out/plan/ranks-*"))))
    assert list(deepest.accepted_lengths([[(0,)], [(0,), (0, 0)]])) != pytest.approx(list(ran)[:2])


@pytest.mark.slow
def test_the_other_strategies_go_from_a_plan_to_a_command(tmp_path, undrawn, capsys):
    names = "eagle", "mtp", "dflash", "dspark"
    drafters = shlex.join(f"model.drafters.{name}={quote(str(CONFORMANCE / name))}" for name in names)
    line = f"strategy={','.join(names)},suffix {drafters} tree=adaptive draft_length=2 dataset.limit=3"
    results = plan(tmp_path, f"{line} plan.max_nodes=3 plan.batch_sizes=[2] plan.confirm=4")
    assert set(results.summary["status"]) == {"ok"}
    ran = results.plan.candidates.dropna(subset="cell").set_index("cell")
    real = results.summary.set_index("cell")["accepted_length"][ran.index]
    assert set(ran["drafter"]) == set(names) and list(ran["accepted_length"]) == pytest.approx(list(real))
    assert {"suffix adaptive K=2", "mtp adaptive K=2"} <= set(results.plan.throughput["setup"])
    for cell in results.summary.query("tree == 'adaptive'").itertuples():
        capsys.readouterr()
        assert export.main([str(tmp_path), "--to", "vllm", "--cell", cell.cell]) == 0
        script = capsys.readouterr().out
        assert f'"method": "{cell.strategy}"' in script and "no such option" not in script


@pytest.mark.parametrize("refuses", ["the system", "the allocator"])
@pytest.mark.slow
def test_a_batch_size_that_does_not_fit_costs_no_other(tmp_path, undrawn, monkeypatch, refuses):
    class Small(RoundTimer):
        notes = ("A capture failed.",)

        def round_ms(self, setting, point):
            if setting.batch_size > 2 and point.depth:
                raise MemoryError
            return super().round_ms(setting, point)

    asked = itertools.count()
    monkeypatch.setattr(recorder, "RoundTimer", Small)
    monkeypatch.setattr(recorder, "fits", lambda *_: refuses != "the system" or next(asked) > 0)
    line = "strategy=medusa draft_length=1 plan.max_nodes=2 plan.confirm=0 dataset.limit=2"
    planned = plan(tmp_path, f"{line} plan.batch_sizes=[2,4]").plan
    assert set(planned.candidates["batch_size"]) == {1, 2}
    assert planned.stored.notes[0] == "In timing medusa: A capture failed."
    assert "memory ran out" in planned.stored.notes[1]
    monkeypatch.setattr(recorder, "RoundTimer", RoundTimer)
    again = plan(tmp_path, f"{line} plan.batch_sizes=[2,4]").plan
    assert set(again.candidates["batch_size"]) == {1, 2, 4} and not again.stored.notes


def test_all_drafters_are_priced_against_one_plain_step(tmp_path, undrawn):
    line = "strategy=medusa,eagle3 draft_length=1 plan.max_nodes=1 plan.confirm=0 dataset.limit=2"
    plan(tmp_path, f"{line} plan.batch_sizes=[1]")
    rows = read_costs(next((tmp_path / "plan").glob("costs-*"))).rows
    plain = [(row.context, row.ms) for row in rows if not row.nodes]
    assert len(plain) == 2 * len(set(plain)) > 0


@pytest.mark.slow
def test_damaged_ranks_and_costs_are_made_again_and_a_damaged_plan_is_refused(tmp_path, undrawn, caplog):
    line = (
        "strategy=ngram draft_length=2 plan.max_nodes=2 plan.confirm=0 plan.batch_sizes=[1] dataset.limit=2"
    )
    first = plan(tmp_path, line).plan.candidates
    ranks, costs = (next(tmp_path.glob(f"plan/{name}-*")) for name in ("ranks", "costs"))
    table = pq.read_table(ranks)
    zeros = [[[0, 0]] * len(rows) for rows in table["ranks"].to_pylist()]
    pq.write_table(table.set_column(4, table.field("ranks"), pa.array(zeros, table["ranks"].type)), ranks)
    costs.write_text(costs.read_text() + "verify,1,20,0,0,999999\n")
    with pytest.raises(UserError, match="has changed since it was stored"):
        read_ranks(ranks)
    again = plan(tmp_path, line).plan.candidates
    assert list(again["accepted_length"]) == list(first["accepted_length"])
    assert "999999" not in costs.read_text() and caplog.text.count("so it is made again") == 2
    stored = tmp_path / "plan" / "plan.json"
    stored.write_text(stored.read_text().replace('"predicted":', '"predicted":1'))
    with pytest.raises(UserError, match=r"plan\.json has changed"):
        harness.load(tmp_path)


PLUG_IN = """from strategies.ngram import NGram
from {name}_settings import LONGEST

class Mine(NGram):
    {body}

    def __init__(self, target):
        super().__init__(target, LONGEST, LONGEST)
"""


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    def write(name, body, longest=1):
        (tmp_path / "strategy").mkdir(exist_ok=True)
        (tmp_path / "strategy" / f"{name}.yaml").write_text(f"_target_: {name}.Mine\n")
        (tmp_path / f"{name}.py").write_text(PLUG_IN.format(name=name, body=body))
        (tmp_path / f"{name}_settings.py").write_text(f"LONGEST = {longest}\n")
        for module in (name, f"{name}_settings"):  # as in a new process
            monkeypatch.delitem(sys.modules, module, raising=False)
        options = "draft_length=1 plan.max_nodes=1 plan.confirm=0 plan.batch_sizes=[1]"
        return plan(tmp_path / "out", f"strategy={name} {options} --config-dir {tmp_path}").plan

    monkeypatch.syspath_prepend(tmp_path)
    return write


@pytest.mark.slow
def test_editing_what_a_plug_in_imports_records_and_times_it_again(plug_in, undrawn):
    before, after = (plug_in("edited", "replayable = True", longest) for longest in (1, 30))
    assert before.best.accepted_length > after.best.accepted_length
    assert not set(before.stored.files) & set(after.stored.files)


def test_a_drafter_that_only_inherits_replayable_may_have_memory_so_it_is_measured(plug_in, undrawn, capsys):
    assert plug_in("heir", "pass") is None
    assert "not replayable" in capsys.readouterr().out


def test_named_trees_run_and_rejection_sampling_is_an_estimate(server, tmp_path, undrawn):
    results = plan(
        tmp_path, f"{server} tree=dynamic,kary draft_length=2 sampling.temperature=1 plan.confirm=0"
    )
    assert set(results.summary["tree"].dropna()) == {"dynamic", "kary"}
    (ran,) = results.plan.candidates.dropna(subset="measured").itertuples()
    assert (ran.nodes, ran.exact) == (6, False) and ran.predicted > 0
    assert any("estimated for eagle3" in line for line in plan_text.caveats(results.plan))


@pytest.mark.slow
def test_a_quantised_target_is_planned_as_an_estimate_and_exported(server, tmp_path, undrawn, capsys):
    results = plan(tmp_path, f"{server} model.quantize=int8 plan.confirm=1")
    best = results.plan.best
    (real,) = results.summary["accepted_length"][results.summary["cell"] == best.cell]
    assert not best.exact and best.accepted_length == pytest.approx(real, rel=0.05)
    capsys.readouterr()
    assert export.main([str(tmp_path), "--to", "vllm"]) == 2
    assert "model.quantize=int8" in capsys.readouterr().err
    assert export.main([str(tmp_path), "--to", "llama.cpp"]) == 0
    assert "-Q8_0.gguf \\\n" in capsys.readouterr().out


def test_export_follows_a_real_plans_costs(planned, capsys):
    out, results = planned
    rows = results.plan.candidates.query("nodes == depth and batch_size == 1")
    assert export.main([str(out), "--to", "vllm"]) == 0
    assert (
        f'"num_speculative_tokens": {rows.loc[rows["predicted"].idxmax(), "depth"]}'
        in capsys.readouterr().out
    )


def test_a_drafter_that_crashes_fails_its_cell_and_leaves_the_rest(server, tmp_path, undrawn, monkeypatch):
    monkeypatch.setattr("strategies.ngram.NGram.rank", lambda self, frontier: 1 / 0)
    line = f"{server} strategy=ngram,eagle3 plan.confirm=0 dataset.limit=2 output_dir={tmp_path}"
    assert main([*TINY, *line.split()]) == 1
    results = harness.load(tmp_path)
    assert results.plan.best.drafter == "eagle3"
    assert results.select(strategy="ngram").summary["status"].item() == "failed"


def test_a_drafter_that_is_not_replayable_is_measured(tmp_path, undrawn, monkeypatch, capsys):
    (tmp_path / "best_tree.json").write_text("{}")
    monkeypatch.setattr("strategies.ngram.NGram.replayable", False)
    results = plan(tmp_path, "strategy=ngram dataset.limit=2")
    assert results.plan is None and list(results.summary["status"]) == ["ok", "ok"]
    assert "not replayable" in capsys.readouterr().out
    assert not (tmp_path / "best_tree.json").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan.nodes=3", "no key plan.nodes"),
        ("plan.max_nodes=0", "plan.max_nodes=0"),
        ("plan.confirm=1000000", "plan.confirm=1000000"),
        ("plan.batch_sizes=[1000000000]", "4096"),
        (f"plan.batch_sizes=[{','.join(map(str, range(1, 99)))}]", "32 batch sizes at most"),
        ("draft_length=1000", "depth of 32 at most"),
        ("plan.confirm=1,2", "several values"),
        ("plan.costs=nowhere.csv", "Cannot read plan.costs"),
        ("strategy=baseline", "no tree to plan"),
        ("runner=engine,transformers", "cannot use runner=transformers"),
        ("seed=1,2", "sweeps seed"),
        ("sampling.temperature=1 verify=match,rejection", "sweeps verify"),
        ("sampling.temperature=1 verify=typical", "no replay holds"),
        ("tree.nodes=5", "plan.max_nodes"),
        ("strategy=medusa model.drafters.medusa=null", "no drafter"),
        ("strategy=ngram max_new_tokens=1", "Raise max_new_tokens"),
    ],
)
def test_a_mistake_is_explained_and_leaves_no_run(tmp_path, capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        plan(tmp_path / "out", line)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out" / "cells").exists()
