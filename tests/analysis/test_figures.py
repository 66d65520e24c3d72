from itertools import combinations

import matplotlib.style
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from harness.analysis import figures, load, plots
from harness.analysis.acceptance import place_nodes
from harness.errors import UserError
from tests.analysis import synthetic
from tests.formats import FORMATS

PLAN_PLOTS = ["frontier", "break_even", "throughput"]


@pytest.mark.parametrize("name", plots.__all__)
def test_every_plot_draws_on_the_axes_that_it_is_given(small, name):
    results = load(FORMATS / "2/planned") if name in PLAN_PLOTS else small
    ax = Figure().subplots()
    assert getattr(plots, name)(results, ax) is ax
    assert ax.has_data()


@pytest.mark.parametrize("name", PLAN_PLOTS)
def test_a_plot_of_a_plan_refuses_a_run_without_one(small, name):
    with pytest.raises(UserError, match="no plan"):
        getattr(plots, name)(small)


def test_bars_and_lines_show_the_summary_in_one_colour_per_strategy(small):
    bars = plots.speedup(small, Figure().subplots()).patches
    assert [bar.get_width() for bar in bars] == list(small.summary["speedup"])
    (line,) = plots.against(small.select(strategy="eagle3"), Figure().subplots(), y="accepted_length").lines
    assert line.get_xydata().tolist() == [[4, small.summary["accepted_length"].iloc[2]]]
    assert to_hex(line.get_color()) == to_hex(bars[2].get_facecolor()) != to_hex(bars[1].get_facecolor())


def test_a_tree_is_laid_out_with_first_children_on_their_parents_row(tmp_path):
    nodes = load(synthetic.sweep(tmp_path, ["eagle3"], ["kary"], [2], prompts=2)).nodes
    placed = [(node.depth, node.row, node.parent_row) for node in place_nodes(nodes, dynamic=False)]
    assert placed == [(1, 0, 0), (2, 0, 0), (2, 1, 0), (1, 2, 0), (2, 2, 2), (2, 3, 2)]


def visible_texts(ax):
    texts = [ax.xaxis.label, ax.yaxis.label, ax.title, *ax.texts]
    for axis in (ax.xaxis, ax.yaxis):
        low, high = sorted(axis.get_view_interval())
        texts += [tick.label1 for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
    return [text for text in texts if text.get_text() and text.get_visible()]


@pytest.mark.parametrize("size", [3, 60])
def test_no_text_overlaps_or_is_cut_off(small, tmp_path, size):
    categories = ["a category with a name far too long for the margin of any figure " * 2, "b"]
    results = small if size == 3 else load(synthetic.large_sweep(tmp_path, prompts=2, categories=categories))
    with matplotlib.style.context(["default", figures.STYLE]):
        drawn = dict(figures.draw(results))
        assert len(drawn) == {3: 8, 60: 11}[size]
        for name, figure in drawn.items():
            figure.draw_without_rendering()
            (legend,) = figure.legends
            assert figure.get_figwidth() in (3.3, 6.9) and not any(ax.get_legend() for ax in figure.axes)
            assert (
                sum(ax.get_position().width for ax in figure.axes if ax.get_subplotspec().is_first_row())
                > 0.4
            )
            texts = [legend.get_title(), *legend.texts, *(t for ax in figure.axes for t in visible_texts(ax))]
            boxes = [(text, text.get_window_extent()) for text in texts]
            for text, box in boxes:
                assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max), (name, text)
            # The box around slanted text is mostly empty.
            upright = [(text, box) for text, box in boxes if text.get_rotation() % 90 == 0]
            for (first, a), (second, b) in combinations(upright, 2):
                assert not a.overlaps(b), (name, first, second)


def test_datasets_get_a_panel_each_and_what_they_share_is_said_once(tmp_path):
    for name, strategies in (("gsm8k", ["eagle3"]), ("mine", ["ngram", "eagle3"])):
        facts = {"model": "owner/tiny", "dataset": name, "dataset_hash": name}
        synthetic.sweep(tmp_path, strategies, depths=(1, 2, 3, 4), prompts=2, suffix=f"-{name}", **facts)
    drawn = dict(figures.draw(load(tmp_path)))
    figure = drawn["speedup_by_draft_length"]
    assert [ax.get_title() for ax in figure.axes] == ["GSM8K", "mine"]
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.texts] == ["N-gram", "EAGLE-3"]
    assert legend.get_title().get_text().replace("\n", " ") == "tiny, float32, greedy, batch size 1, chain"
    colours = [{line.get_label(): line.get_color() for line in ax.lines}["EAGLE-3"] for ax in figure.axes]
    assert colours == [legend.legend_handles[1].get_color()] * 2
    by_depth = drawn["acceptance_by_depth_joint"]
    assert {len(line.get_xdata()) for ax in by_depth.axes for line in ax.lines} == {4}
