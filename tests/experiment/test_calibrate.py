import itertools

import pytest

from harness.experiment import calibrate


def test_the_planted_slowdown_reaches_the_interval_on_a_simulated_clock(tiny, monkeypatch, capsys):
    ticks, rounds = itertools.count(), itertools.count(1)
    advance, spent = calibrate.Engine.advance, [0]

    def costly(self, *args):
        spent[0] += 10_000 + next(rounds) * 37 % 101
        return advance(self, *args)

    monkeypatch.setattr(calibrate.Engine, "advance", costly)
    monkeypatch.setattr("time.perf_counter", lambda: (spent[0] + next(ticks)) * 1e-6)
    summaries, describe = [], calibrate.describe
    monkeypatch.setattr(calibrate, "describe", lambda *args: summaries.append(args[0]) or describe(*args))
    assert calibrate.main(["--trials", "2", "--neighbour", *tiny, "dataset.limit=3"]) == 0
    assert [s["speedup"].mean() for s in summaries] == pytest.approx([1, 1, 1 / 1.1], rel=0.005)
    assert "of 2 trials, and lies below 1 in 2." in capsys.readouterr().out.splitlines()[-1]
