from harness import check


def test_check_says_what_would_run_and_why_not_and_stores_nothing(argv, out, capsys):
    assert check.main(argv("-m strategy=medusa,eagle3 draft_length=4,5 model.drafters.eagle3=null")) == 0
    text = capsys.readouterr().out
    rows = {line.split()[0]: line.split()[1:] for line in text.splitlines()}
    assert rows["medusa-chain-k4"][:4] == ["runs", "2", "of", "2"] and rows["medusa-chain-k4"][-1].endswith(
        "iB"
    )
    assert rows["medusa-chain-k5"] == rows["eagle3-chain-k4"] == ["skipped"]
    assert (
        "reaches depth 4" in text
        and "no drafter for strategy=eagle3" in text
        and "2 of 5 cells would run" in text
    )
    assert not out.exists()


def test_check_fails_where_the_run_would(argv):
    assert check.main(argv("strategy=medusa draft_length=5")) == 1
