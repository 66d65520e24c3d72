import random
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

import harness
from harness.__main__ import main
from harness.engine import Engine
from harness.engine.clock import PHASES
from harness.engine.round import Round
from harness.errors import IncompatibleError, UserError
from harness.experiment.group import Group
from harness.experiment.loader import Loader
from harness.runners import engine
from spec_kernels.cpu.launch import Task

PLUG_INS = """
import torch

from harness.engine import Draft, Drafter, Ranking
from strategies.ngram import NGram

SHARED = {}


class Remembering(Drafter):
    '''Proposes what last followed the last few tokens, in any request.'''

    size = 3

    def __init__(self, target):
        super().__init__(target)
        self.index, self.texts = self.new_index(), {}

    def new_index(self):
        return {}

    def observe(self, commit):
        for row, slot in enumerate(commit.slots.tolist()):
            start, count = int(commit.starts[row]), int(commit.counts[row])
            text = self.texts.get(slot, [])[:start] + commit.tokens[row, :count].tolist()
            text.append(int(commit.next_tokens[row, count - 1]))
            self.texts[slot] = text
            self.index.update({tuple(text[:i][-self.size :]): text[i] for i in range(1, len(text))})

    def propose(self, tree):
        rows = []
        for slot in tree.slots.tolist():
            text = list(self.texts[slot])
            for _ in range(tree.depth):
                text.append(self.index.get(tuple(text[-self.size :]), 0))
            rows.append(text[-tree.depth :])
        return Draft.chain(tree.roots, torch.tensor(rows))


class Inheriting(Remembering, NGram):
    '''Takes `replayable` from a class that has no memory.'''

    allocate = Drafter.allocate


class Global(Remembering):
    def new_index(self):
        return SHARED


class Declaring(Remembering):
    '''Copied `replayable` from the example, and matches only long runs.'''

    replayable, size = True, 16


class Late(Remembering):
    '''Learns from a request only when the next one begins, and shares what it learns.'''

    index = {}

    def __init__(self, target):
        super().__init__(target)
        self.pending = self.index
        del self.index

    def observe(self, commit):
        if int(commit.starts[0]) == 0:
            self.index.update(self.pending)
        self.index = self.pending
        super().observe(commit)
        del self.index


class Slots(Drafter):
    '''Keeps each slot's last token in its class, where cells that take turns would overwrite it.'''

    last = {}

    def observe(self, commit):
        self.last.update(zip(commit.slots.tolist(), commit.last(commit.tokens).tolist()))

    def propose(self, tree):
        return Draft.chain(tree.roots, torch.tensor([self.last[slot] for slot in tree.slots.tolist()]))


class Wrong(Drafter):
    def __init__(self, target, mistake: str):
        super().__init__(target)
        self.mistake = mistake

    def rank(self, frontier):
        size, width = frontier.tokens.shape
        vocabulary = self.target.vocab_size
        return {
            "flat": lambda: Ranking(torch.zeros(size, vocabulary)),
            "narrow": lambda: Ranking(torch.zeros(size, width, 7)),
            "beyond": lambda: Ranking(torch.zeros(size, width, 1), torch.tensor([vocabulary + 5])),
            "list": lambda: Ranking(torch.zeros(size, width, 1), [1]),
            "bare": lambda: torch.zeros(size, width, vocabulary),
            "empty": lambda: Ranking(torch.zeros(size, width, 0), torch.zeros(0).long()),
        }[self.mistake]()

    def propose(self, tree):
        root = int(tree.roots[0])
        return {
            "lists": lambda: Draft([[root]], [[-1]]),
            "orphan": lambda: Draft(torch.tensor([[root, 1]]), torch.tensor([[-1, 77]])),
            "long": lambda: Draft.chain(tree.roots, torch.ones(1, 9).long()),
        }.get(self.mistake, lambda: tree.grow(self.rank))()
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_drafters", raising=False)
    (tmp_path / "mine/strategy").mkdir(parents=True)
    (tmp_path / "mine/my_drafters.py").write_text(PLUG_INS)
    for name in ("Remembering", "Inheriting", "Declaring", "Global", "Late", "Slots", "Wrong"):
        keys = "mistake: null\n" if name == "Wrong" else ""
        (tmp_path / f"mine/strategy/{name.lower()}.yaml").write_text(f"_target_: my_drafters.{name}\n{keys}")
    return "--config-dir", str(tmp_path / "mine")


@pytest.fixture(autouse=True)
def same_warm_ups(monkeypatch):
    """The made-up requests are random, and an unlucky draw hides a leak."""
    chance = random.Random(0)
    monkeypatch.setattr(engine, "random", SimpleNamespace(Random=lambda: chance))


def members(jobs):
    group = Group(Loader())
    added = [group.add(job) for job in jobs]
    group.run()
    return added


def test_phases_add_up_to_the_cells_own_rounds(plan):
    _, cell = members(plan("strategy=eagle3"))
    facts, decoding = cell.runner.facts(), sum(completion.share_s for completion in cell.completions[0])
    assert sum(facts[f"{phase}_s"] for phase in (*PHASES, "host")) == pytest.approx(decoding, rel=1e-6)
    assert set(cell.runner.profile()) == {*PHASES, "host"}


def test_kernels_of_the_other_cells_are_not_the_cells(plan, monkeypatch):
    run = Round.run

    def launching(self, *args):
        self.target.backend.ran.add("compact_kv" if self.shape.nodes else "sampled_verify")
        return run(self, *args)

    monkeypatch.setattr(Round, "run", launching)
    kernels = [member.runner.facts()["kernels"] for member in members(plan("strategy=ngram"))]
    assert kernels == ["sampled_verify", "compact_kv"]


@pytest.mark.parametrize("strategy", ["draft", "ngram", "medusa", "eagle3"])
def test_the_warm_up_runs_every_cpu_kernel_so_none_compiles_on_the_clock(plan, monkeypatch, strategy):
    group, seen = Group(Loader()), set()
    for name in ("run", "stage"):
        method = getattr(Task, name)
        monkeypatch.setattr(Task, name, lambda self, *args, call=method: seen.add(self) or call(self, *args))
    group.add(plan(f"strategy={strategy} tree=dynamic")[1])
    warmed = set(seen)
    group.run()
    assert warmed and seen == warmed


@pytest.mark.parametrize("strategy", ["remembering", "inheriting", "declaring"])
def test_a_drafter_with_memory_scores_the_same_alone_as_a_later_cell_and_in_each_repeat(
    run, mine, out, strategy
):
    def accepted(line):
        shutil.rmtree(out, ignore_errors=True)
        rounds = run(f"strategy={strategy} max_new_tokens=24 {line}", *mine).rounds
        own = rounds[rounds["cell"].str.contains("k4")]
        return [part["accepted"].tolist() for _, part in own.groupby("repeat")]

    (alone,) = accepted("")
    assert accepted("draft_length=3,4 memory_share=0") == accepted("draft_length=3,4") == [alone]
    assert accepted("repeats=3") == [alone] * 3
    assert len(alone) > 2 * 23 / 4  # A drafter that knew the answers would need fewer rounds.


@pytest.mark.parametrize("strategy", ["global", "late", "slots"])
def test_a_drafter_whose_instances_share_their_state_is_refused(run, mine, strategy):
    with pytest.raises(IncompatibleError, match="Keep its memory on the instance"):
        run(f"strategy={strategy}", *mine)


def test_a_second_config_dir_in_one_process_runs_its_own_module(run, mine, tmp_path):
    other = shutil.copytree(tmp_path / "mine", tmp_path / "other")
    (other / "my_drafters.py").write_text(PLUG_INS.replace("vocabulary + 5", "vocabulary + 6"))
    for folder, token in ((mine[1], 265), (other, 266), (mine[1], 265)):
        with pytest.raises(UserError, match=f"token id {token}"):
            run("strategy=wrong strategy.mistake=beyond", "--config-dir", str(folder))


def test_the_warm_up_shows_no_measured_prompt(plan, monkeypatch):
    shown, prefill = [], Round.prefill
    monkeypatch.setattr(
        Round, "prefill", lambda self, slot, ids, *a: shown.append(ids) or prefill(self, slot, ids, *a)
    )
    prompts = Group(Loader()).add(plan("")[1]).parts.prompts.first_turns
    pieces = {tuple(r.prompt_ids[i : i + 4]) for r in prompts for i in range(len(r.prompt_ids) - 3)}
    assert shown and not any(tuple(ids[i : i + 4]) in pieces for ids in shown for i in range(len(ids)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("flat", r"Wrong.rank returned .* shape \[1, 260\]"),
        ("narrow", r"Wrong.rank returned .* shape \[1, 1, 7\]"),
        ("beyond", "Wrong.rank returned the token id 265"),
        ("list", "Wrong.rank returned its tokens as a list"),
        ("empty", r"Wrong.rank returned .* shape \[1, 1, 0\]"),
        ("lists", "Wrong.propose must return a Draft"),
        ("orphan", "Wrong.propose returned a malformed tree"),
        ("long", "Wrong.propose must return at most"),
        ("bare", "Wrong.rank returned a Tensor"),
    ],
)
def test_a_wrong_ranking_is_named_during_the_warm_up(run, mine, out, mistake, message):
    with pytest.raises(UserError, match=message):
        run(f"strategy=wrong strategy.mistake={mistake}", *mine)
    assert not out.exists()


@pytest.mark.parametrize(
    ("error", "reason", "baseline"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), "Out of memory", "failed"),
        (RuntimeError("operation not permitted when stream is capturing"), "slower route", "ok"),
    ],
)
def test_a_cell_fails_if_its_baseline_was_not_captured(argv, out, monkeypatch, error, reason, baseline):
    def failing(work):
        raise error

    def build(target, drafter, *args, graphs=True, **options):
        capture = (lambda work: work) if drafter else failing
        return Engine(target, drafter, *args, graphs=graphs and capture, **options)

    monkeypatch.setattr(engine.EngineRunner, "build", staticmethod(build))
    assert main(argv("strategy=eagle3")) == 1
    summary = harness.load(out).summary.set_index("strategy")
    assert summary["status"].to_dict() == {"baseline": baseline, "eagle3": "failed"}
    assert reason in summary.loc["eagle3", "reason"] and summary["speedup"].isna()["eagle3"]


def test_an_error_that_the_baseline_shares_is_a_fault_in_every_cell(argv, out, plan, monkeypatch):
    target = Loader().prepare(plan("")[0]).target  # first, or the probe at loading would find the fault
    score = type(target).score

    def wrong(self, tokens, *args, **options):
        return score(self, torch.where(tokens == ord("e"), ord("x"), tokens), *args, **options)

    monkeypatch.setattr(type(target), "score", wrong)
    assert main(argv("")) == 1
    results = harness.load(out)
    assert results.summary["lossless"].tolist() == ["fault", "fault"] and results.divergences.empty
