"""`strategy=suffix` in a sweep, where its memory must not outlive a cell or a repeat."""

from tests.experiment.test_replay_runner import (  # noqa: F401
    RECORDED,
    TALKS,
    assert_replay_equals_engine,
    log,
    weightless,
)


def test_each_cell_and_repeat_starts_empty_and_then_learns(run, prompts_file):
    line = "strategy=suffix strategy.max_cached_requests=0,8,9 repeats=2 max_new_tokens=24"
    results = run(line, *prompts_file(*[["Who sent ropes to Lima?"]] * 3))
    cells = results.summary.query("strategy == 'suffix'")
    assert cells["remembers"].tolist() == [False, True, True] and set(cells["lossless"]) == {"exact"}
    rounds = results.rounds.groupby(["cell", "repeat", "prompt_id"])["accepted"].agg(tuple)
    local, first, second = cells["cell"]
    assert len({rounds[cell, repeat, "0"] for cell in cells["cell"] for repeat in (0, 1)}) <= 2
    assert len({tuple(rounds[cell, repeat]) for cell in (first, second) for repeat in (0, 1)}) == 1
    lengths = results.seen.groupby("cell")["accepted_length"].agg(list)
    assert len(set(lengths[local])) == 1
    assert lengths[first][0] < 1.5 * lengths[local][0] < lengths[first][1]


def test_replay_gives_the_engines_rounds(run, prompts_file):
    line = "runner=engine,replay strategy=suffix tree=chain,dynamic batch_size=1,2 max_new_tokens=14"
    assert_replay_equals_engine(run(line, *prompts_file(*TALKS, *TALKS)), 6)


def test_a_log_replays_with_only_a_tokenizer(run, log, weightless):  # noqa: F811
    """No character repeats, so the second answer can come only from the first."""
    talks = [["?", "abcdefghij"], ["!", "abcdefghij"]]
    rounds = run(f"{RECORDED} strategy=suffix", *log(*talks), weightless).rounds
    accepted = rounds.query("strategy == 'suffix'").groupby("prompt_id")["accepted"].agg(list)
    # A match of one token drafts one, and a match of three drafts three. Then four are the limit.
    assert (set(accepted["c0"]), accepted["c1"]) == ({0}, [1, 3, 4])
