import math

import pytest

from harness.errors import UserError
from harness.plan.costs import read_costs, write_costs

CLEAN = """step,batch_size,context,depth,nodes,ms
verify,1,100,,0,10
verify,1,100,,8,14
verify,1,300,,0,12
verify,1,300,,8,20
verify,5,100,,0,30
eagle3,1,100,1,1,1
eagle3,1,100,3,3,3
eagle3,1,100,3,7,5
"""


@pytest.fixture
def costs_from(tmp_path):
    def read(content):
        path = tmp_path / "costs.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_costs(path)

    return read


def test_costs_are_linear_between_rows(costs_from):
    costs = costs_from(CLEAN)
    assert costs.verify(1, 200, 4) == 14
    assert costs.verify(3, 100, 0) == 20
    assert costs.draft("eagle3", 1, 100, 2, 5) == 2.5


def test_only_context_and_a_drafts_nodes_reach_past_the_rows(costs_from):
    costs = costs_from(CLEAN)
    assert (costs.verify(1, 9000, 8), costs.draft("eagle3", 1, 1, 3, 60)) == (20, 5)
    beyond = [costs.verify(1, 100, 9), costs.verify(8, 100, 0), costs.verify(3, 100, 1)]
    beyond += [costs.draft("eagle3", 1, 100, 4, 4), costs.draft("medusa", 1, 100, 1, 1)]
    assert all(map(math.isnan, beyond))


def test_what_is_written_reads_back(costs_from, tmp_path):
    write_costs(tmp_path / "again.csv", costs := costs_from(CLEAN))
    assert read_costs(tmp_path / "again.csv").rows == costs.rows


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.upper().replace(",", ", "),
        CLEAN + "\n,,,,,\n",
        CLEAN.replace("\n", ",note\n"),
        CLEAN.replace(",8,", ",8.0,"),
    ],
)
def test_a_file_as_people_save_it(costs_from, saved):
    assert costs_from(saved).rows == costs_from(CLEAN).rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",", ";"), "semicolons"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("", "columns"),
        pytest.param(CLEAN + "verify,1,100,,0,10\n" * 60_000, "bytes", id="huge"),
        (CLEAN.replace(",ms", ",seconds"), "ms column"),
        (CLEAN.replace(",14", ",fast"), "Row 2 .* ms='fast'"),
        (CLEAN.replace(",14", ",14,5"), "Row 2|line 3"),
        (CLEAN.replace(",14", ",nan"), "finite"),
        (CLEAN.replace(",14", ",-1"), "greater"),
        (CLEAN.replace(",14", ",0"), "no time"),
        (CLEAN.replace(",,0,", ",,1,"), "plain decoding"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(costs_from, content, message):
    with pytest.raises(UserError, match=message):
        costs_from(content)
