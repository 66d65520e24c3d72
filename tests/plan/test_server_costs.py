"""A plan with the costs of a server's stored run, and acceptance from replay."""

import json
import shlex

import pytest

from harness.config.composer import quote
from harness.export import __main__ as export
from harness.plan.__main__ import main
from tests.analysis import synthetic
from tests.plan.test_command import TINY, plan, undrawn  # noqa: F401
from tests.tiny import CONFORMANCE, TARGET

PLAIN_MS = {1: 10, 4: 20}
ROUND_MS = {(1, 1): 11, (1, 3): 11, (4, 1): 60, (4, 3): 120}  # by batch size and depth
EAGLE3 = {"taps": None, "rope_theta": None, "norm_output": None}
NGRAM = {"min_match": 1, "max_match": 6}


def stored(folder, runner="vllm", model=TARGET):
    """EAGLE-3 emits two tokens a round. N-gram drafts in every second round, which then takes 6 ms more.

    A prefill takes 10 ms, and 12 with EAGLE-3.
    """
    for size, plain_ms in PLAIN_MS.items():
        name = f"baseline-{runner}-b{size}"
        shared = {"runner": runner, "runner_options": {"args": "--tensor-parallel-size 2"}, "model": model}
        shared |= {"batch_size": size, "baseline": name, "dtype": "bfloat16"}
        plain = [
            synthetic.plain(str(n), 4, seconds=plain_ms / 1000, live=size, prefill_s=0.01) for n in range(4)
        ]
        synthetic.store(folder, name, plain, **shared)

        def add(strategy, depth, steps, ms, size=size, plain=plain, shared=shared, **facts):
            times = {"seconds": ms / 1000, "prefill_s": 0.012 if strategy == "eagle3" else 0.01}
            turns = [synthetic.turn(str(n), steps, live=size, **times) for n in range(4)]
            facts |= {"tree": "chain", "draft_length": depth, "nodes": depth, "strategy": strategy}
            synthetic.store(folder, f"{strategy}-{runner}-b{size}-k{depth}", turns, plain, **shared, **facts)

        for depth in (1, 3):
            head = {"drafter": f"/elsewhere/{(CONFORMANCE / 'eagle3').name}", "options": EAGLE3}
            add("eagle3", depth, [(depth, 1, 2)] * 2, ROUND_MS[size, depth], **head)
        add("ngram", 2, [(2, 0, 1), (0, 0, 1)] * 2, plain_ms + 3, options=NGRAM)
    return f"plan.costs={quote(str(folder))}"


def test_a_server_s_rounds_price_the_replayed_chains(tmp_path, capsys, undrawn):  # noqa: F811
    costs = stored(tmp_path / "server")
    stored(tmp_path / "server", "engine")
    results = plan(tmp_path / "plan", f"runner=replay draft_length=4 plan.confirm=1 {costs}")
    rows = results.plan.candidates
    assert set(rows["strategy"]) == {"eagle3", "ngram"} and (rows["nodes"] == rows["depth"]).all()
    heads = rows[rows["strategy"] == "eagle3"].set_index(["batch_size", "depth"])
    expected = ROUND_MS | {(1, 2): 11, (4, 2): 90}
    assert set(heads.index) == set(expected)
    for (size, depth), ms in expected.items():
        row = heads.loc[size, depth]
        assert row["predicted"] == pytest.approx(row["accepted_length"] * PLAIN_MS[size] / ms)
    for row in rows[rows["strategy"] == "ngram"].itertuples():
        ms = row.accepted_length * PLAIN_MS[row.batch_size] / row.predicted - PLAIN_MS[row.batch_size]
        assert row.depth == 2 and 0 < ms < 6
    for row in results.plan.throughput.query("strategy != 'ngram'").itertuples():
        size, decoding = row.batch_size, 4 * PLAIN_MS[row.batch_size] / row.batch_size
        ms = 12 + decoding / heads.loc[size, row.depth]["predicted"] if row.depth else 10 + decoding
        assert row.end_to_end_tokens_per_s == pytest.approx(5000 / ms)
        assert row.end_to_end_speedup == pytest.approx((10 + decoding) / ms)
    best = results.plan.best
    (replayed,) = results.summary["accepted_length"][results.summary["cell"] == best.cell]
    assert replayed == pytest.approx(best.accepted_length)
    notes = " ".join(results.plan.stored.notes)
    assert "no chain of draft, medusa" in notes and "vllm has its own lookup" in notes
    assert "no prediction" not in notes

    capsys.readouterr()
    assert export.main([str(tmp_path / "plan"), "--to", "vllm"]) == 0
    *words, config, flag, gpus = shlex.split(capsys.readouterr().out.replace("\\\n", ""), comments=True)
    assert words[:5] == ["vllm", "serve", TARGET, "--dtype", "bfloat16"]
    assert (flag, gpus) == ("--tensor-parallel-size", "2")
    assert json.loads(config)["num_speculative_tokens_per_batch_size"] == [[1, 1, 3], [2, 4, 0]]
    assert export.main([str(tmp_path / "plan"), "--to", "llama.cpp"]) == 0
    script = capsys.readouterr().out
    assert script.count("llama-server") == 2 and "not the costs of llama.cpp" in script


def test_recorded_answers_need_no_weights(tmp_path, undrawn):  # noqa: F811
    model = tmp_path / "target"
    model.mkdir()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (model / name).write_bytes((CONFORMANCE / "target" / name).read_bytes())
    turns = [{"role": "user", "content": "abcd " * 4}, {"role": "assistant", "content": "abcd " * 3}]
    (tmp_path / "log.jsonl").write_text(
        "".join(json.dumps({"id": n, "messages": turns}) + "\n" for n in "ab")
    )
    line = f"strategy=ngram runner=replay runner.answers=recorded {stored(tmp_path / 'server')}"
    files = [f"model.path={quote(str(model))}", f"dataset.path={quote(str(tmp_path / 'log.jsonl'))}"]
    results = plan(tmp_path / "plan", f"{line} {shlex.join(files)}")
    (replayed,) = results.summary["accepted_length"][results.summary["strategy"] == "ngram"]
    assert results.plan.best.accepted_length == pytest.approx(replayed) and replayed > 2
    assert any("recorded answers" in note for note in results.plan.stored.notes)


def test_a_run_that_cannot_give_the_costs(tmp_path, capsys):
    def refusal(line):
        with pytest.raises(SystemExit):
            main([*TINY, f"output_dir={quote(str(tmp_path / 'plan'))}", *shlex.split(line)])
        return " ".join("".join(capsys.readouterr()).split())

    costs = stored(tmp_path / "server")
    assert "no chain of medusa" in refusal(f"strategy=medusa {costs}")
    assert "no plain step at batch size 8" in refusal(f"batch_size=8 {costs}")
    assert "another output_dir" in refusal(f"{costs} output_dir={quote(str(tmp_path / 'server'))}")
    assert "another target" in refusal(stored(tmp_path / "other", model="org/other"))
    assert "with model.adapter=my/lora" in refusal(f"{costs} model.adapter=my/lora")
    stored(tmp_path / "server", "sglang")
    assert "plan.server" in refusal(costs)
    assert "no chain of medusa" in refusal(f"strategy=medusa plan.server=sglang {costs}")
    assert "give that run as plan.costs" in refusal("runner=replay")
