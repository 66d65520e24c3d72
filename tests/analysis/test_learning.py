"""Acceptance against the number of requests seen."""

import pytest
from matplotlib.figure import Figure

from harness.analysis import figures, load, plots
from tests.analysis import synthetic


@pytest.fixture
def learnt(tmp_path):
    """Conversations begin in another order than their ids sort in. The second has three turns."""
    accepted = [("z", 0, 0), ("y", 0, 1), ("y", 1, 1), ("y", 2, 4), ("10", 0, 2), ("9", 0, 3)]
    turns = [
        synthetic.turn(name, [(4, count, count + 1)] * 2, turn=turn, repeat=repeat)
        for repeat in range(2)
        for name, turn, count in accepted
    ]
    return load(synthetic.store(tmp_path, "suffix", turns, repeats=2, remembers=True))


def test_a_conversation_counts_the_requests_before_it_in_its_own_repeat(learnt):
    columns = ["seen_from", "seen_to", "conversations", "accepted_length", "acceptance_rate"]
    expected = [[0, 0, 1, 1, 0], [1, 1, 1, 3, 0.5], [4, 5, 2, 3.5, 0.625]]
    assert learnt.seen[columns].to_numpy().tolist() == expected
    ax = plots.acceptance_by_requests_seen(learnt, Figure().subplots())
    assert ax.lines[0].get_ydata().tolist() == [1, 3, 3.5]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "1", "4-5"]


def test_only_a_run_with_memory_publishes_the_figure(learnt, small):
    drawn = ["acceptance_by_requests_seen" in dict(figures.draw(results)) for results in (learnt, small)]
    assert drawn == [True, False]
