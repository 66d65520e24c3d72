import json
import shutil

import pandas as pd
import pytest

from harness.config.composer import quote
from harness.engine import Model
from harness.engine.round import Round
from harness.errors import IncompatibleError, UserError
from harness.experiment import group, saved

ROUND = ["prompt_id", "turn", "repeat", "round", "drafted", "depth", "accepted", "emitted", "context"]
ROUND += ["path", "rejected", "live"]
REQUEST = ["prompt_id", "turn", "repeat", "prompt_tokens", "output_ids", "finish_reason", "reused_tokens"]
RECORDED = "runner=replay runner.answers=recorded"
TALKS = [["Who sent ropes to Lima?", "And to Riga?"], ["List: Ivo."], ["Who sent ropes to Lima?", "Why?"]]

MEMORY = '''
import torch
from harness.engine import Draft, Drafter


class Memory(Drafter):
    """What last followed each token, in any request."""

    def __init__(self, target):
        super().__init__(target)
        self.after = {}

    def observe(self, commit):
        for tokens, following, count in zip(commit.tokens, commit.next_tokens, commit.counts):
            self.after.update(zip(tokens[:count].tolist(), following.tolist()))

    def propose(self, tree):
        rows = [[root] for root in tree.roots.tolist()]
        for row in rows:
            for _ in range(tree.depth):
                row.append(self.after.get(row[-1], 0))
        return Draft.chain(tree.roots, torch.tensor(rows)[:, 1:])
'''


def assert_replay_equals_engine(results, cells):
    summary = results.summary
    assert set(summary["status"]) == {"ok"}
    keys = ["strategy", "tree", "draft_length", "batch_size"]
    pairs = [
        dict(zip(each["runner"], each["cell"], strict=True))
        for _, each in summary.groupby(keys, dropna=False)
    ]
    assert len(pairs) == cells
    for pair in pairs:
        for table, columns in ((results.rounds, ROUND), (results.requests, REQUEST)):
            engine, replay = (
                table.loc[table["cell"] == pair[runner], columns].reset_index(drop=True)
                for runner in ("engine", "replay")
            )
            assert len(engine)
            pd.testing.assert_frame_equal(replay, engine, obj=pair["replay"])


@pytest.fixture
def weightless(fixtures, tmp_path):
    """The override for a folder with the target's tokenizer and config files."""
    shutil.copytree(
        fixtures / "target", tmp_path / "tokenizer", ignore=shutil.ignore_patterns("*.safetensors")
    )
    return f"model.path={quote(str(tmp_path / 'tokenizer'))}"


@pytest.fixture
def log(tmp_path):
    """Overrides for a ShareGPT file, from each conversation's messages."""

    def write(*conversations):
        rows = [
            {
                "id": f"c{i}",
                "conversations": [{"from": ("human", "gpt")[n % 2], "value": v} for n, v in enumerate(talk)],
            }
            for i, talk in enumerate(conversations)
        ]
        (tmp_path / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return f"dataset.path={quote(str(tmp_path / 'log.jsonl'))}", "dataset.limit=null", "max_new_tokens=64"

    return write


def chatter(count):
    return [[f"Say {i}: red, green", f"red, green, {i * 37} red, blue " * (1 + i % 2)] for i in range(count)]


@pytest.mark.parametrize("strategy", ["draft", "ngram", "medusa", "eagle3"])
def test_greedy_rounds_equal_the_engines_for_every_shape(run, strategy, drafters):
    trees = f"tree=chain,kary,sparse,dynamic,eagle25 draft_length={2 if strategy == 'medusa' else 3}"
    noisy = f"model.drafters.draft={quote(drafters['draft'].model.path)}"
    line = f"runner=engine,replay strategy={strategy} {trees} dataset.limit=null max_new_tokens=24"
    results = run(line, noisy)
    assert_replay_equals_engine(results, 6)
    assert 0 < results.summary["acceptance_rate"].min() <= results.summary["acceptance_rate"].max() < 1


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["eagle", "mtp", "dflash", "dspark", "suffix"])
def test_the_other_strategies_equal_the_engines_too(run, fixtures, strategy):
    path = [f"strategy.path={quote(str(fixtures / strategy))}"] * (strategy != "suffix")
    line = f"runner=engine,replay strategy={strategy} tree=chain,sparse,dynamic,adaptive draft_length=3"
    assert_replay_equals_engine(run(line, *path, "dataset.limit=null", "max_new_tokens=24"), 5)


def test_accepted_counts_equal_upstreams(run, fixtures):
    expected = json.loads((fixtures / "expected.json").read_text())
    name, method = next(
        (n, m) for n, m in expected["methods"].items() if m["drafter"] == "eagle3" and m["top_k"] == 1
    )
    line = f"runner=replay strategy=eagle3 draft_length={method['max_depth']} max_new_tokens=72"
    rounds = run(line, "dataset.limit=null").rounds.query("strategy == 'eagle3'")
    for number, prompt in enumerate(expected["prompts"], 1):
        wanted = prompt["accepted"][name]
        assert rounds.loc[rounds["prompt_id"] == str(number), "accepted"].tolist()[: len(wanted)] == wanted


@pytest.mark.parametrize(
    "settings", ["batch_size=1", "batch_size=2 sampling.temperature=1.5 sampling.top_k=20 verify=match"]
)
def test_later_turns_and_batches_equal_the_engines(run, prompts_file, settings):
    line = f"runner=engine,replay strategy=draft,ngram,eagle3 {settings}"
    assert_replay_equals_engine(run(line, *prompts_file(*TALKS)), 4)


def test_a_drafter_with_memory_learns_what_it_would_on_the_engine(run, prompts_file, tmp_path):
    (tmp_path / "conf/strategy").mkdir(parents=True)
    (tmp_path / "conf/replay_memory.py").write_text(MEMORY)
    (tmp_path / "conf/strategy/memory.yaml").write_text("_target_: replay_memory.Memory\n")
    line = "runner=engine,replay strategy=memory batch_size=1,2 repeats=2 max_new_tokens=9"
    results = run(line, *prompts_file(*TALKS, *TALKS), "--config-dir", str(tmp_path / "conf"))
    assert_replay_equals_engine(results, 4)
    accepted = results.rounds.query("turn == 0").groupby("prompt_id")["accepted"].sum()
    assert accepted["4"] != accepted["1"]  # the same prompt


def test_the_target_answers_once_and_nothing_is_timed_or_judged(run, monkeypatch):
    scored, score = [], Model.score

    def counting(self, tokens, layout, cache, taps=(), last_only=False):
        scored.append((len(tokens), tokens[0].tolist(), bool(taps)))
        return score(self, tokens, layout, cache, taps, last_only)

    run("runner=replay strategy=baseline max_new_tokens=1")  # loads and probes
    monkeypatch.setattr(Model, "score", counting)
    results = run("runner=replay strategy=ngram,eagle3 draft_length=1,2,3")
    requests = results.requests.query("strategy == 'baseline'")
    assert sum(batch for batch, _, taps in scored if not taps) == requests["output_tokens"].sum()
    tapped = [ids for _, ids, taps in scored if taps]  # The warm-up's are of made-up text.
    for row in requests.itertuples():
        assert sum(ids[row.prompt_tokens :][:8] == row.output_ids[:8] for ids in tapped) == 1
    times = [
        "tokens_per_s",
        "speedup",
        "ttft_median_s",
        "round_s",
        "draft_s",
        "peak_memory_bytes",
        "lossless",
    ]
    assert results.summary[times].isna().all().all() and results.pairs.empty
    assert results.requests[["prefill_s", "decode_s", "share_s"]].isna().all().all()
    assert results.rounds["seconds"].isna().all()


def test_a_failure_to_answer_fails_the_cells_with_its_cause(run, monkeypatch):
    def broken(*args):
        raise RuntimeError("the device is lost")

    run("runner=replay strategy=baseline max_new_tokens=1")  # loads and probes
    monkeypatch.setattr(Round, "judge", broken)
    summary = run("runner=replay strategy=ngram draft_length=1,2").summary
    assert summary["status"].tolist() == ["failed"] * 3 and summary["reason"].str.contains("is lost").all()


def test_requests_side_by_side_give_the_rounds_of_one_at_a_time(run, log, monkeypatch, tmp_path):
    line, dataset = (
        f"{RECORDED} strategy=ngram tree=chain,dynamic",
        log(*chatter(5), ["a b", "a b a", "c", "a b c"]),
    )
    wide = run(line, *dataset)
    monkeypatch.setattr("harness.runners.replay.lanes.ON_HOST", (1, 1))
    narrow = run(line, *dataset, f"output_dir={quote(str(tmp_path / 'narrow'))}")
    pd.testing.assert_frame_equal(wide.rounds[ROUND], narrow.rounds[ROUND])
    pd.testing.assert_frame_equal(wide.requests[REQUEST], narrow.requests[REQUEST])


def test_sampling_takes_the_match_rule_and_says_so(run):
    cell = run("runner=replay strategy=eagle3 sampling.temperature=1").summary.iloc[-1]
    assert cell["verify"] == "match" and "default here is rejection" in cell["notes"]


@pytest.mark.parametrize(
    "line", ["verify=rejection", "verify=typical", "runner.answers=recorded ignore_eos=true"]
)
def test_what_replay_cannot_do_is_refused_before_loading(plan, line):
    with pytest.raises(IncompatibleError, match=r"Use verify=match|Set ignore_eos=false"):
        plan(f"runner=replay strategy=eagle3 sampling.temperature=1 {line}")


def test_recorded_answers_need_only_the_tokenizer(run, log, weightless, target):
    results = run(f"{RECORDED} strategy=ngram draft_length=3", *log(["<1234567>", "1234567"]), weightless)
    ids = [*target.tokenizer.encode("1234567", add_special_tokens=False), target.tokenizer.eos_token_id]
    assert len(ids) == 8 and results.requests["output_ids"].tolist() == [ids, ids]
    # After 1: 234 and the bonus 5. Then 67, and the stop in the place of ">".
    rounds = results.rounds.query("strategy == 'ngram'")
    assert rounds[["accepted", "emitted"]].to_numpy().tolist() == [[3, 4], [2, 3]]
    assert results.summary["notes"].str.contains("Measured on recorded answers").all()
    assert results.summary["lossless"].isna().all()


@pytest.mark.parametrize("config", [None, {"model_type": "unheard_of", "max_position_embeddings": 4096}])
def test_the_architecture_need_not_be_known(run, log, weightless, tmp_path, config):
    (tmp_path / "tokenizer/config.json").unlink()
    if config:
        (tmp_path / "tokenizer/config.json").write_text(json.dumps(config))
        (tmp_path / "tokenizer/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    summary = run(f"{RECORDED} strategy=ngram", *log(*chatter(2)), weightless).summary
    assert summary["status"].tolist() == ["ok", "ok"] and summary["accepted_length"].iloc[-1] > 1


def test_a_strategy_that_reads_states_is_skipped_without_weights(run, log, weightless):
    summary = run(f"{RECORDED} strategy=draft,eagle3", *log(*chatter(2)), weightless).summary.set_index(
        "strategy"
    )
    assert summary["status"].to_dict() == {"baseline": "ok", "draft": "ok", "eagle3": "skipped"}
    assert "Give the whole model" in summary.loc["eagle3", "reason"]


def test_a_log_of_the_targets_answers_gives_the_engines_rounds(run, log, fixtures, target, tmp_path):
    line = "strategy=ngram,eagle3,medusa tree=dynamic draft_length=2"
    engine = run(f"{line} max_new_tokens=24 dataset.limit=null")
    prompts = [json.loads(row)["turns"][0] for row in (fixtures / "prompts.jsonl").read_text().splitlines()]
    answers = engine.requests.query("strategy == 'baseline'")["output_ids"].map(target.tokenizer.decode)
    dataset = (
        *log(*zip(prompts, answers, strict=True))[:2],
        f"output_dir={quote(str(tmp_path / 'replayed'))}",
    )
    replay = run(f"{RECORDED} {line} max_new_tokens=24", *dataset)
    pd.testing.assert_frame_equal(replay.rounds[ROUND[1:]], engine.rounds[ROUND[1:]])


def test_missing_and_long_answers_are_named(run, log):
    results = run(f"{RECORDED} strategy=ngram", *log(["a", "b" * 80, "c"], ["d"], ["e", "f", "g", "h"]))
    requests = results.requests.query("strategy == 'ngram'")
    assert requests[["prompt_id", "turn", "finish_reason"]].to_numpy().tolist() == [
        ["c0", 0, "length"],
        ["c2", 0, "stop"],
        ["c2", 1, "stop"],
    ]
    notes = results.summary["notes"].iloc[-1]
    assert "recorded answer: 2, the first in conversation c0" in notes and "cut at max_new_tokens=64" in notes


def test_a_cut_at_the_requests_own_limit_offers_no_false_remedy(run, tmp_path):
    request = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4}
    response = {"choices": [{"message": {"role": "assistant", "content": "b" * 9}}]}
    (tmp_path / "log.jsonl").write_text(json.dumps({"request": request, "response": response}))
    results = run(f"{RECORDED} strategy=ngram", f"dataset.path={quote(str(tmp_path / 'log.jsonl'))}")
    notes = results.summary["notes"].iloc[-1]
    assert (
        set(results.requests["output_tokens"]) == {4}
        and "own token limit" in notes
        and "Raise it" not in notes
    )


def test_a_log_without_answers_names_the_remedy(run, log):
    with pytest.raises(UserError, match=r"no recorded answers\. Use runner\.answers=target"):
        run(f"{RECORDED} strategy=ngram draft_length=1,2", *log(["a"], ["b"]))


def test_answers_count_in_the_fingerprint_only_where_they_are_replayed(plan, log):
    def fingerprints(answer):
        dataset = " ".join(log(["a", answer]))
        return [
            plan(f"runner=replay runner.answers={kind} {dataset}")[-1].fingerprint
            for kind in ("target", "recorded")
        ]

    first, second = fingerprints("b"), fingerprints("c")
    assert first[0] == second[0] and first[1] != second[1]


def test_a_large_log_keeps_a_sample_of_rounds_and_the_same_metrics(run, log):
    results = run(f"{RECORDED} strategy=ngram runner.keep_tokens=200,100000", *log(*chatter(40)))
    cells = results.summary.query("strategy == 'ngram'")
    sampled, whole = (
        cells[cells["notes"].str.contains("kept for a random") == flag].iloc[0] for flag in (True, False)
    )
    metrics = [
        "tokens",
        "rounds",
        "acceptance_rate",
        "acceptance_rate_low",
        "accepted_length",
        "accepted_length_high",
    ]
    metrics += ["vllm_accepted_length", "vllm_acceptance_rate"]
    assert sampled[metrics].tolist() == whole[metrics].tolist() and whole["tokens"] > 1000
    assert 100 < results.rounds.loc[results.rounds["cell"] == sampled["cell"], "emitted"].sum() <= 200


@pytest.mark.parametrize("answers", ["target", "recorded"])
def test_a_killed_replay_resumes_to_the_same_result(run, log, monkeypatch, tmp_path, answers):
    line = f"runner=replay runner.answers={answers} strategy=ngram runner.keep_tokens=60 batch_size=2"
    dataset = *log(*chatter(8))[:2], "max_new_tokens=20"
    whole = run(line, *dataset, f"output_dir={quote(str(tmp_path / 'whole'))}")
    take_turns, restored, restore = group.take_turns, [], saved.SavedProgress.restore

    def interrupted(workers):
        for member, share in take_turns(workers):
            if share > 0.7:
                raise KeyboardInterrupt
            yield member, share

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(group, "take_turns", interrupted)
        run(line, *dataset)
    monkeypatch.setattr(
        saved.SavedProgress,
        "restore",
        lambda *args: (restore(*args), restored.extend(map(len, args[2].values()))),
    )
    resumed = run(line, *dataset)
    assert min(restored) > 0
    pd.testing.assert_frame_equal(resumed.rounds[ROUND[:-1]], whole.rounds[ROUND[:-1]])
    pd.testing.assert_frame_equal(resumed.requests[REQUEST], whole.requests[REQUEST])
