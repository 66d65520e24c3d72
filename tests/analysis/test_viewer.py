"""`results.tokens`, and the report's viewer of the same."""

import json
from dataclasses import replace

import pytest

from harness.analysis import load, page, viewer
from harness.errors import UserError
from tests.analysis.synthetic import counted, large_sweep, store, turn

HOSTILE = "</script><!--<img src=x onerror=alert(1)>\u2028\"'&amp;"


def answer(name="7", pieces="abcdef"):
    request, rounds = turn(name, [(4, 2, 3), (0, 0, 1), (4, 1, 1)], category=HOSTILE)
    rounds[0] = replace(rounds[0], rejected=9, rejected_text=pieces and HOSTILE)
    return replace(request, output_pieces=pieces and list(pieces), prompt_text=HOSTILE), rounds


def test_each_token_has_its_round_and_what_was_rejected_in_its_place(tmp_path):
    tokens = load(store(tmp_path, "ngram", [answer()])).tokens("ngram", 7)
    assert list(tokens["text"]) == list("abcdef") and list(tokens["token"]) == list(range(6))
    assert list(tokens["round"].fillna(-1)) == [-1, 0, 0, 0, 1, 2]
    assert list(tokens["drafted"]) == [False, True, True, False, False, True]
    assert tokens[["rejected", "rejected_text"]].dropna().T.to_dict("list") == {3: [9, HOSTILE]}


def test_tokens_name_what_is_missing(tmp_path):
    store(tmp_path, "ngram", [answer(pieces=None)])
    results = load(store(tmp_path, "draft", counted([answer()])))
    assert results.tokens("ngram", "7")["text"].isna().all()
    for cell, prompt, message in (
        ("x", 7, "No measured"),
        ("ngram", 8, "no prompt 8"),
        ("draft", 7, "no rounds"),
    ):
        with pytest.raises(UserError, match=message):
            results.tokens(cell, prompt)


def test_the_viewer_keeps_to_its_size_with_a_prompt_of_each_category(small, monkeypatch):
    whole = len(json.dumps(viewer.viewer_data(small), separators=(",", ":")))
    monkeypatch.setattr(viewer, "MOST_BYTES", whole // 2)
    (dataset,) = viewer.viewer_data(small)["datasets"]
    assert len(dataset["prompts"]) < dataset["total"] == 9
    assert len({prompt["name"].split()[1] for prompt in dataset["prompts"]}) == 3


def test_two_of_sixty_cells_side_by_side_by_keyboard_with_hostile_text(tmp_path, browse):
    large_sweep(tmp_path, prompts=3, tokens=12)
    store(
        tmp_path, "mine", [answer(HOSTILE, [HOSTILE, *"bcdef"]), answer("bare", None)], dataset_hash="other"
    )
    results = load(tmp_path)
    (tmp_path / "report.html").write_text(page.report(results, {}), encoding="utf-8")
    tab = browse(tmp_path / "report.html")
    panes = tab.locator(".pane")

    def texts(pane, kind):
        return panes.nth(pane).locator(f"pre .{kind}").all_text_contents()

    def choose(side, name):
        (label,) = [
            text for text in tab.locator(f"#viewer-{side} option").all_text_contents() if name in text
        ]
        tab.select_option(f"#viewer-{side}", label=label)

    assert tab.locator("#viewer-left option").count() == 61
    choose("left", "eagle3 chain K=2")
    choose("right", "draft dynamic K=4")
    tab.focus("#viewer-prompt")
    for keys, prompt, cells in (
        (["ArrowRight"], "1", ["eagle3-chain-k2", "draft-dynamic-k4"]),
        (["ArrowDown", "Tab", "Tab", "Tab", "ArrowDown"], "2", ["eagle3-chain-k4", "draft-dynamic-k4"]),
    ):
        for key in keys:
            tab.keyboard.press(key)
        for pane, cell in enumerate(cells):
            tokens = results.tokens(cell, prompt)
            assert texts(pane, "accepted") == list(tokens[tokens["drafted"]].groupby("round")["text"].sum())
            assert texts(pane, "bonus") == list(tokens["text"][~tokens["drafted"]][1:])
            assert texts(pane, "rejected") == list(tokens["rejected_text"].dropna())

    choose("left", "mine")
    assert texts(0, "prefill") == texts(0, "rejected") == [tab.text_content("#viewer-question")] == [HOSTILE]
    assert not tab.locator("#viewer img").count()
    tab.get_by_role("button", name="Next").press("Enter")
    assert texts(0, "accepted") == ["▪▪", "▪"]
