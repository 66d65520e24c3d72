"""The part of a plan that needs models: each drafter's ranks and costs, from the folder or made anew."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from harness.analysis.stored_plan import is_damaged, seal_of
from harness.config.sweep import baseline_of
from harness.engine import Completion, Drafter, Engine, Request, Shape
from harness.engine.shapes import sparse
from harness.engine.verifier import choose_rule
from harness.errors import IncompatibleError
from harness.experiment.inputs import reads_answers
from harness.experiment.jobs import Job
from harness.experiment.loader import Parts
from harness.experiment.memory import fits, is_out_of_memory, release_memory
from harness.plan.config import REPLAY, Command
from harness.plan.costs import Cost, Costs, read_costs, write_costs
from harness.plan.measure_costs import Reach, measure, on_scale_of
from harness.plan.ranks import RankedTurn, contexts, read_ranks, write_ranks
from harness.plan.record import record
from harness.plan.replay import Replay
from harness.plan.round_timer import Point, RoundTimer, Setting, Subject
from harness.plan.search import search
from harness.runners.replay import RECORDED, ReplayRunner

log = logging.getLogger(__name__)

MOST_SLOTS, MOST_CACHED = 16, 16_384  # requests and tokens that recording keeps in a cache at once


@dataclass(frozen=True)
class Recording:
    """One drafter, ready to replay."""

    name: str
    job: Job
    turns: list[RankedTurn]
    exact: bool  # whether a real run accepts just what the replay does
    trimmed: bool  # whether the target is spared the nodes that the drafter has nothing for
    shallower: Sequence[list[RankedTurn]] = ()  # from depth 1 on, where a tree's depth changes the ranks

    @property
    def depth(self) -> int:
        return self.turns[0].ranks.shape[1]

    def at(self, depth: int) -> list[RankedTurn]:
        """The ranks that hold for a tree of that depth."""
        return self.shallower[depth - 1] if depth <= len(self.shallower) else self.turns


@dataclass
class Recorder:
    command: Command
    costs_file: Path
    costs: list[Cost] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    left_to_measure: list[str] = field(default_factory=list)
    _completions: list[Completion] = field(default_factory=list)
    _lasting: bool = True  # whether the costs may serve a later plan

    def __post_init__(self) -> None:
        if self._is_stored(self.costs_file):
            self.costs = list(read_costs(self.costs_file).rows)

    def _is_stored(self, path: Path) -> bool:
        if is_damaged(path):
            log.warning("%s has changed since it was stored, so it is made again.", path)
            return False
        return path.exists() and seal_of(path).exists()

    def record(self, name: str, parts: Parts, drafter: Drafter, report: Callable[[float], None]) -> Recording:
        job, depth = parts.job, min(self.command.depth, drafter.max_depth or self.command.depth)
        rule = choose_rule(job.cell.verify, parts.sampling, drafter, sparse(1, 1))
        slots = max(job.cell.batch_size, min(MOST_SLOTS, MOST_CACHED // parts.prompts.max_length))
        slots = min(slots, len(parts.prompts.first_turns))

        def ranks(kind: str, deepest: int) -> list[RankedTurn]:
            path = self.costs_file.with_name(f"{kind}-{name}-{job.fingerprint}.parquet")
            if not self._is_stored(path):
                self._completions = self._completions or _decode(parts, slots)
                write_ranks(path, record(parts.target, drafter, self._completions, deepest, slots, report))
            self.files.append(path)
            return read_ranks(path)

        turns = ranks("ranks", depth)
        shallower = [ranks(f"depth{each}", each) for each in range(1, depth) if drafter.sees_depth]
        graphed = parts.target.device.type == "cuda" and job.cell.cuda_graphs
        trimmed = not (drafter.capturable or graphed or rule == "rejection" or self.command.options.costs)
        if not any(len(turn.ranks) for turn in turns):
            raise IncompatibleError("Every output ends at its first token. Raise max_new_tokens.")
        coarse = parts.target.dtype != torch.float32 or job.cell.model.quantize
        exact = rule in ("greedy", "match") and not coarse
        if self.command.options.costs_are_a_run:  # A server scores only what its lookup finds.
            trimmed = not (drafter.samples or drafter.taps)
        elif self.command.options.costs and not drafter.capturable:
            self.notes.append(
                f"With your costs, {name} pays for its whole tree, even where it proposes less."
            )
        if reads_answers(job.cell) and RECORDED not in self.notes:
            self.notes.append(RECORDED)
        return Recording(name, job, turns, exact, trimmed, shallower)

    def time(self, recording: Recording, parts: Parts, drafter: Drafter, named: Sequence[Shape]) -> None:
        """Add a drafter's costs at each batch size, for a short and a long context of the workload."""
        step = recording.name.lower()
        if self.costs_file not in self.files:
            self.files.append(self.costs_file)
        if any(row.step == step for row in self.costs):
            return
        replay, lengths = Replay(recording.turns), contexts(recording.turns)
        depth, options = replay.ranks.shape[1], self.command.options
        max_nodes = min(depth, options.max_nodes) if options.chains_only else options.max_nodes
        ceiling = max(
            float(
                each.accepted_lengths(search(each, each.ranks.shape[1], max_nodes, options.chains_only)).max()
            )
            for each in (replay, *map(Replay, recording.shallower))
        )
        text = [token for turn in recording.turns for token in turn.output_ids]
        short, long = np.percentile(lengths, [10, 90])
        spread = sorted({int(min(short, lengths.mean())), int(max(long, lengths.mean()))})
        subject = Subject(parts.target, drafter, parts.job.cell, parts.sampling, text)
        reaches = {}
        for size in self.command.batch_sizes:
            least = max([1, *(shape.nodes for shape in named if size in self.command.run_sizes)])
            # A lone request's tree may shrink so much that a large one pays after all.
            limit = math.inf if recording.trimmed and size == 1 else ceiling
            reaches[size] = Reach(limit, least, max(max_nodes, least))
        rows, notes = _measure_what_fits(subject, step, depth, reaches, spread)
        self.notes += [f"In timing {recording.name}: {note}" for note in notes]
        if rows:
            self.costs += on_scale_of(self.costs, rows)
            write_costs(self.costs_file, Costs(self.costs))
        # Memory may be free and a capture may succeed next time, and the file could not say what went wrong.
        self._lasting &= not notes and {row.batch_size for row in rows} == reaches.keys()
        if not self._lasting:
            seal_of(self.costs_file).unlink(missing_ok=True)
        release_memory()


def _measure_what_fits(
    subject: Subject, step: str, depth: int, reaches: dict[int, Reach], lengths: Sequence[int]
) -> tuple[list[Cost], list[str]]:
    """Costs and the timer's notes, giving up the largest batch size until memory suffices."""
    target = subject.target
    timer: RoundTimer | None
    while reaches:
        largest, nodes = Setting(max(reaches), max(lengths)), max(each.most for each in reaches.values())
        cache = target.cache_bytes(largest.batch_size, largest.context + depth + nodes, nodes)
        try:
            if fits(2 * cache, target.device):  # the target's and the drafter's
                timer = RoundTimer(subject, largest, Point(depth, nodes))
                return measure(timer, step, depth, reaches, lengths), timer.notes
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        timer = None  # Its cache and graphs go, and so does the drafter's cache.
        with torch.inference_mode():
            subject.drafter.allocate(1, 1)
        release_memory()
        reaches = {size: reach for size, reach in reaches.items() if size < largest.batch_size}
    return [], []


def _decode(parts: Parts, slots: int) -> list[Completion]:
    """The output of every turn, in the dataset's order: decoded plainly, or as replay has it."""
    prompts = parts.prompts
    if parts.job.cell.runner.target == REPLAY:
        return prompts.in_order(_replayed(parts))
    engine = Engine(parts.target, None, None, parts.sampling, "auto", slots, prompts.max_length, graphs=False)
    return prompts.in_order(engine.generate(prompts.first_turns, prompts.follow_up()))


def _replayed(parts: Parts) -> Iterator[Completion]:
    """With their prompts' ids, which replay drops."""
    cell, next_turn = parts.job.cell, parts.prompts.follow_up()
    asked = {(request.prompt_id, request.turn): request for request in parts.prompts.first_turns}

    def follow_up(completion: Completion) -> Request | None:
        if request := next_turn(completion):
            asked[request.prompt_id, request.turn] = request
        return request

    plain = replace(parts, job=replace(parts.job, cell=baseline_of(cell), shape=None))
    for step in ReplayRunner(plain, **cell.runner.options).steps(parts.prompts.first_turns, follow_up):
        for done in step.finished:
            yield replace(done, request=asked[done.request.prompt_id, done.request.turn])
