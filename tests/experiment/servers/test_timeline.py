import numpy as np
import pytest
from pytest import approx

from harness.analysis.intervals import timing_reach
from harness.engine import Request
from harness.runners.servers.client import Reply
from harness.runners.servers.timeline import Exchange, Timeline


def completions(*exchanges, **counts):
    """Each is when it was sent, and its arrivals."""
    request = Request("a", [1, 2], 99)
    made = [
        Exchange(request, sent, Reply([7] * arrivals[-1][0], False, arrivals, **counts))
        for sent, arrivals in exchanges
    ]
    return Timeline(made, 0).completions(chain=True)


def test_overlapping_requests_divide_the_time_that_they_share():
    done = completions((0, [(1, 2), (2, 4), (3, 6)]), (0, [(1, 2), (2, 4)]), (4, [(1, 5), (2, 8)]))
    assert [each.prefill_s for each in done] == [2, 2, 1]
    assert [each.times.decode_s for each in done] == [4, 2, 3]
    assert [each.times.prefill_share_s for each in done] == [1, 1, 0]
    assert [each.times.share_s for each in done] == [2.5, 1, 2.5]
    assert [sum(each.times.slice_s) for each in done] == [2.5, 1, 2.5]
    assert [[r.live for r in each.rounds] for each in done] == [[2, 2], [2], [1]]


def test_requests_in_flight_together_are_one_sample_of_time():
    def reach(starts):
        done = completions(*((at, [(9, at + 10 + at % 3)]) for at in starts), decode_s=9.0)
        slices = [(t.slice_began[0], *t.slice_s, *t.slice_rounds) for t in (each.times for each in done)]
        return timing_reach([(1, np.array(slices))], 5)

    assert np.isnan(reach([0.01 * index for index in range(16)]))
    assert np.isfinite(reach([20 * index for index in range(5)]))


@pytest.mark.parametrize(
    ("arrivals", "decode_s", "prefill_s"),
    [([(3, 5), (5, 7)], 4.5, 2.5), ([(3, 5), (5, 7)], None, 3), ([(4, 8)], None, 2), ([(1, 3)], 0.1, 3)],
)
def test_a_first_token_that_came_with_others_is_dated_back(arrivals, decode_s, prefill_s):
    (done,) = completions((0, arrivals), decode_s=decode_s)
    assert done.prefill_s == approx(prefill_s)
    assert done.prefill_s + done.times.share_s == approx(arrivals[-1][1])


def test_drafts_that_the_limit_cut_off_did_not_reach_the_output():
    arrivals = [(1, 1), (4, 2), (5, 3), (7, 4)]
    (seen,) = completions((0, arrivals), drafted=12, accepted=6, steps=[(4, 2), (4, 0), (4, 4)])
    (counted,) = completions((0, arrivals), drafted=8, accepted=6, drafting_rounds=2)
    assert [(r.accepted, r.emitted, r.context) for r in seen.rounds] == [(2, 3, 3), (0, 1, 6), (2, 2, 7)]
    assert (counted.counts.rounds, counted.counts.accepted, counted.output_tokens) == (3, 4, 7)
