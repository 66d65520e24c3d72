"""Which trees are worth running: search on one half of the prompts, and predict on both."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.analysis.plan import best_of, frame, ranked
from harness.analysis.stored_plan import Candidate
from harness.config import Cell, Component
from harness.plan.config import Command
from harness.plan.costs import Costs
from harness.plan.predict import Predictor
from harness.plan.recorder import Recording
from harness.plan.replay import Replay
from harness.plan.search import PathTree, search
from harness.workloads.selection import split_evenly

TREES = "harness.engine.shapes"


def halves(recording: Recording) -> tuple[list[str], list[str]]:
    """The conversations to choose on and to hold out."""
    with_rounds = {turn.prompt_id for turn in recording.turns if len(turn.ranks)}
    conversations = [each for each in recording.job.workload.conversations if each.prompt_id in with_rounds]
    return split_evenly(conversations, recording.job.cell.seed)


def candidates(
    recording: Recording, costs: Costs, command: Command, named: Sequence[PathTree]
) -> Iterator[Candidate]:
    depths = range(1, recording.depth + 1)
    for own in [[depth] for depth in depths] if recording.shallower else [list(depths)]:
        yield from _candidates(recording, own, costs, command, named)


def _candidates(
    recording: Recording,
    depths: Sequence[int],
    costs: Costs,
    command: Command,
    named: Sequence[PathTree],
) -> Iterator[Candidate]:
    """Of `depths` that share their ranks."""
    strategy, every = recording.job.cell.strategy.name, recording.at(depths[-1])
    step = recording.name.lower() if recording.name.lower() in costs.steps else strategy.lower()
    chosen, held_out = ([t for t in every if t.prompt_id in half] for half in map(set, halves(recording)))
    predictors = [Predictor(turns, costs, step) for turns in (every, chosen, held_out) if turns]
    found = search(Replay(chosen), depths[-1], command.options.max_nodes, command.options.chains_only)
    trees = [*found, *(() if command.options.costs_are_a_run else named)]
    for tree in dict.fromkeys(tree for tree in trees if len(tree[-1]) in depths):
        rows = zip(
            *(predict(tree, command.batch_sizes, recording.trimmed) for predict in predictors), strict=True
        )
        for batch_size, (whole, seen, *unseen) in zip(command.batch_sizes, rows, strict=True):
            timed = command.options.costs or len(tree) <= costs.largest(step, batch_size)
            if timed and whole.speedup is not None:
                yield Candidate(
                    drafter=recording.name,
                    strategy=strategy,
                    batch_size=batch_size,
                    depth=len(tree[-1]),
                    nodes=len(tree),
                    paths=tree,
                    searched=tree in found,
                    exact=recording.exact,
                    accepted_length=whole.accepted_length,
                    accepted_length_chosen=seen.accepted_length,
                    accepted_length_held_out=unseen[0].accepted_length if unseen else None,
                    predicted=whole.speedup,
                    predicted_chosen=seen.speedup,
                    predicted_held_out=unseen[0].speedup if unseen else None,
                )


def shortlist(everything: Sequence[Candidate], batch_size: int, count: int) -> list[Candidate]:
    """Each drafter's best tree, best first, and then the runners-up."""
    table = frame(everything)
    table = table[table["batch_size"] == batch_size]
    order = dict.fromkeys([*best_of(table, ["drafter"]).index, *ranked(table).index])
    return [everything[index] for index in list(order)[:count]]


def planned_cell(cell: Cell, candidate: Candidate) -> Cell:
    paths = [list(path) for path in candidate.paths]
    if candidate.nodes == candidate.depth:
        return with_tree(cell, "chain", candidate.depth, candidate.batch_size)
    return with_tree(cell, "paths", candidate.depth, candidate.batch_size, paths=paths, file=None)


def with_tree(cell: Cell, name: str, depth: int, batch_size: int, **options: object) -> Cell:
    """`cell` with another tree, and the overrides that would run it again."""
    kept = (line for line in cell.overrides if not line.lstrip("+").startswith(("tree", "draft_", "batch_")))
    keys = [f"tree.{key}={value}".replace(" ", "") for key, value in options.items() if value is not None]
    overrides = (*kept, f"tree={name}", *keys, f"draft_length={depth}", f"batch_size={batch_size}")
    tree = Component(name, f"{TREES}.{name}", options)
    return replace(cell, tree=tree, draft_length=depth, batch_size=batch_size, overrides=overrides)
