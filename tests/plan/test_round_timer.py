"""Rounds of many engines on one cache, eager and captured."""

from types import SimpleNamespace

import pytest
import torch

from harness.engine import Sampling
from harness.engine.model import Model
from harness.plan.round_timer import PLAIN, Point, RoundTimer, Setting, Subject
from strategies.ngram_index import NGramIndex
from tests.engine.test_graphs import ON_GPU, models, record  # noqa: F401
from tests.tiny import PROMPTS

POINTS = [Point(2, 4), PLAIN, Point(0, 5), Point(1, 1)]


def visit(timer, setting, points):
    return [timer.round_ms(setting, point) for point in points]


@pytest.fixture
def build(models):  # noqa: F811
    target, drafters = models

    def timer(strategy, graphs=False, context=20, capture=None if ON_GPU else record):
        cell = SimpleNamespace(verify="auto", cuda_graphs=graphs)
        subject = Subject(target, drafters[strategy], cell, Sampling(), PROMPTS[0])
        made = RoundTimer(subject, Setting(3, context), Point(2, 5), capture if graphs else None)
        made.allocate(point for point in POINTS if point.depth)
        return made

    return timer


@pytest.mark.parametrize("strategy", ["draft", "ngram", "medusa", "eagle3"])
def test_the_target_scores_each_points_whole_tree_on_one_cache(build, models, monkeypatch, strategy):  # noqa: F811
    timer, passes, score = build(strategy), [], Model.score

    def spy(model, tokens, layout, cache, *rest, **keys):
        if model is models[0]:
            passes.append((tuple(tokens.shape), layout.bound, cache))
        return score(model, tokens, layout, cache, *rest, **keys)

    monkeypatch.setattr(Model, "score", spy)
    for setting in (Setting(3, 20), Setting(1, 9), Setting(3, 20)):
        assert min(visit(timer, setting, POINTS)) > 0
        shapes, bounds, _ = zip(*passes[-len(POINTS) :], strict=True)
        assert list(shapes) == [(setting.batch_size, point.nodes + 1) for point in POINTS]
        assert set(bounds) == {setting.context}
    assert len({id(cache) for *_, cache in passes}) == 1


@pytest.mark.parametrize("strategy", ["ngram", "eagle3"])
def test_each_point_is_captured_once_and_for_the_full_batch_alone(build, strategy):
    captured = []
    counting = None if ON_GPU else lambda work: captured.append(work) or record(work)
    timer = build(strategy, graphs=True, capture=counting)
    for context in (20, 9):
        assert min(visit(timer, Setting(3, context), POINTS)) > 0
    whole = [not point.depth or strategy != "ngram" for point in POINTS]
    assert [engine.graphs for engine in timer.engines.values()] == ["round" if w else "target" for w in whole]
    assert ON_GPU or len(captured) == len(POINTS)


def test_no_round_is_timed_eagerly_in_silence(build):
    def failing(error):
        def capture(work):
            raise error

        return build("medusa", graphs=True, capture=capture)

    with pytest.raises(torch.OutOfMemoryError):
        visit(failing(torch.OutOfMemoryError("full")), Setting(3, 20), POINTS)
    timer = failing(RuntimeError("unsupported"))
    visit(timer, Setting(3, 20), POINTS)
    assert len(timer.notes) == 2 and all("runs eagerly: unsupported" in note for note in timer.notes)


def test_an_index_is_built_before_each_drafted_round_and_never_in_it(build, monkeypatch):
    timer, built, write = build("ngram"), [], NGramIndex.write

    def counting(self, slots, starts, *rest):
        built.extend(slots[starts == 0])
        write(self, slots, starts, *rest)

    monkeypatch.setattr(NGramIndex, "write", counting)
    for _ in range(2):
        visit(timer, Setting(3, 20), POINTS)
    visit(timer, Setting(3, 20), [PLAIN])
    assert len(built) == 2 * 2 * 3


def test_a_context_at_the_targets_limit_leaves_room_for_the_rounds(build, models):  # noqa: F811
    limit = models[0].context_limit
    timer = build("ngram", context=limit)
    visit(timer, Setting(1, limit), POINTS)
    assert limit - 5 < timer.engines[1, POINTS[-1]].round.lengths.item() < limit
