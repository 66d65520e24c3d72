import os
import subprocess
import sys
from itertools import groupby

import pandas as pd
import pytest
import torch

import harness
from harness.config.composer import quote
from harness.engine import Engine
from harness.engine.round import Round
from harness.experiment import memory, saved
from harness.experiment.group import Member


@pytest.fixture
def prefills(monkeypatch):
    """The tree's depth and the prompt at each prefill after the warm-ups."""
    seen, prefill, steps = [], Round.prefill, Member.steps

    def noted(self, slot, ids, *rest):
        seen.append((self.shape.depth, ids))
        return prefill(self, slot, ids, *rest)

    def starting(self, baseline):
        seen.clear()
        return steps(self, baseline)

    monkeypatch.setattr(Round, "prefill", noted)
    monkeypatch.setattr(Member, "steps", starting)
    return seen


def test_cells_take_turns_on_each_prompt_with_one_baseline(run, prefills):
    results = run("strategy=ngram,eagle3 draft_length=2,3 dataset.limit=3")
    by_prompt = [
        sorted(depth for depth, _ in part) for _, part in groupby(prefills, key=lambda each: each[1])
    ]
    assert by_prompt == [[0, 2, 2, 3, 3]] * 3
    summary = results.summary.set_index("cell")
    ratios = summary["tokens_per_s"] / summary.loc["baseline", "tokens_per_s"]
    assert summary["speedup"].tolist() == pytest.approx(ratios.tolist())


def test_cells_beyond_the_memory_budget_wait_and_get_a_baseline_of_their_own_time(run, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda device: 2**40)
    monkeypatch.setattr(
        memory.Meter, "held", property(lambda self: 2**30, lambda self, _: None), raising=False
    )
    pairs = run(f"draft_length=1,2,3 memory_share={3.5 / 1024}").pairs
    times = pairs.groupby("cell")["decode_s"].sum()
    assert times["ngram-chain-k1"] == times["ngram-chain-k2"] != times["ngram-chain-k3"]


def test_a_cell_that_runs_out_of_memory_beside_others_is_tried_alone(run, monkeypatch):
    steps, advance, started = Member.steps, Engine.advance, []

    def crowded(self, *args):
        if self.shape.depth == 3 and len(started) == 3:
            started.append("ran out")
            raise torch.OutOfMemoryError
        return advance(self, *args)

    monkeypatch.setattr(
        Member, "steps", lambda self, other: started.append(self.job.name) or steps(self, other)
    )
    monkeypatch.setattr(Engine, "advance", crowded)
    assert set(run("draft_length=2,3").summary["status"]) == {"ok"}
    assert started[3:] == ["ran out", "baseline", "ngram-chain-k3"]


def test_an_interrupted_group_goes_on_from_its_finished_conversations(
    run, prefills, prompts_file, monkeypatch, tmp_path, out
):
    dataset = prompts_file(["Who sent ropes?", "And to Riga?"], ["List: Ivo."], ["Who sent ropes to Lima?"])
    line, advance = "strategy=ngram,eagle3 keep_text=false", Engine.advance

    def interrupted(self, *args):
        if len(prefills) == 10 and self.batch_size == 1 and saves:  # in the last conversation
            raise KeyboardInterrupt
        return advance(self, *args)

    saves, save = [], saved.SavedProgress.save
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(saved, "SAVE_EVERY_S", 0)
        patch.setattr(saved.SavedProgress, "save", lambda self, cells: saves.append(1) or save(self, cells))
        patch.setattr(Engine, "advance", interrupted)
        run(line, *dataset)
    resumed = run(line, *dataset)
    assert len(prefills) == 3 and not list(out.glob(".progress/*/*"))
    unbroken = run(line, *dataset, f"output_dir={quote(str(tmp_path / 'unbroken'))}")
    for table, columns in (("requests", ["prompt_tokens", "output_ids"]), ("rounds", ["accepted"])):
        pd.testing.assert_frame_equal(getattr(resumed, table)[columns], getattr(unbroken, table)[columns])
    assert set(resumed.summary["lossless"]) == {"exact"}


@pytest.mark.parametrize(
    ("between", "resumed", "depths"),
    [("draft_length=2", "draft_length=2,3", [0, 3]), (None, "draft_length=1,2,3", [0, 2, 3])],
)
def test_saved_work_outlasts_a_narrower_or_a_wider_command(
    run, prefills, monkeypatch, out, between, resumed, depths
):
    advance, ended = Engine.advance, []

    def interrupted(self, *args):
        if ended and len(prefills) == 6:  # Every cell has begun the second prompt.
            raise KeyboardInterrupt
        return advance(self, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(saved.SavedProgress, "restore", lambda *_: ended.append("the warm-ups"))
        patch.setattr(Engine, "advance", interrupted)
        run("draft_length=2,3 ignore_eos=true")
    if between:
        run(f"{between} ignore_eos=true")
    assert set(run(f"{resumed} ignore_eos=true").summary["lossless"]) == {"exact"}
    assert sorted(depth for depth, _ in prefills) == depths  # the second prompt alone, in the last group
    assert not list(out.glob(".progress/*/*"))


def test_a_cells_peak_memory_holds_what_capture_reserved_and_no_other_cells(monkeypatch):
    gpu = {"reserved": 1000 + 300, "allocated": 1300, "most": 0}  # the target, and another cell
    for name, key in (
        ("memory_reserved", "reserved"),
        ("memory_allocated", "allocated"),
        ("max_memory_allocated", "most"),
    ):
        monkeypatch.setattr(torch.cuda, name, lambda _, key=key: gpu[key])
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: gpu.update(most=gpu["allocated"]))
    meter = memory.Meter(torch.device("cuda"), others=300)
    with meter.building():  # a cache of 100, and a graph pool of 50 in which no tensor is alive
        gpu.update(reserved=1450, allocated=1400, most=1420)
    with meter.working():  # a prefill
        gpu.update(most=1407)
    assert meter.peak == 1000 + 100 + 50 + 7


def test_a_finished_sweep_reruns_without_torch_and_a_report_can_be_skipped(tiny, out):
    arguments = [*tiny, f"output_dir={quote(str(out))}", "report=false"]
    harness.run(arguments)
    assert (out / "summary.csv").exists() and not (out / "report.html").exists()
    command = [sys.executable, "-X", "importtime", "-m", "harness", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, check=True, env=os.environ)
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "Running 0 of 2 cells" in ended.stdout
    assert not imported & {"torch", "transformers", "datasets"}


def test_without_interleaving_no_cell_is_compared_with_a_baseline_from_an_earlier_run(run):
    run("interleave=false draft_length=1")
    pairs = run("interleave=false draft_length=1,2,3").pairs
    assert set(pairs["cell"]) == {"ngram-chain-k2", "ngram-chain-k3"}
