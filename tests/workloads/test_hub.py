"""Folders laid out like hub repositories stand in for the hub."""

import json

import pytest

from harness.errors import UserError
from harness.workloads import load_workload


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def repository(tmp_path):
    def repository(shards, subset="main", split="test"):
        folder = tmp_path / "repository"
        folder.mkdir()
        card = {"configs": [{"config_name": subset, "data_files": [{"split": split, "path": "*.jsonl"}]}]}
        (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
        for number, records in enumerate(shards):
            (folder / f"{number}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        return folder

    return repository


@pytest.mark.parametrize(
    ("name", "subset", "split", "record", "expected"),
    [
        ("gsm8k", "main", "test", {"question": "q", "answer": "a"}, ("0", "all", ("q",))),
        (
            "humaneval",
            "default",
            "test",
            {"task_id": "T/0", "prompt": "def f():"},
            ("T/0", "all", ("Complete this Python function.\n\ndef f():",)),
        ),
        (
            "mt_bench",
            "default",
            "train",
            {"prompt_id": 81, "category": "writing", "prompt": ["a", "b"]},
            ("81", "writing", ("a", "b")),
        ),
        (
            "cnn_dailymail",
            "3.0.0",
            "test",
            {"id": "f0", "article": "News.", "highlights": "h"},
            ("f0", "all", ("Summarize this article.\n\nNews.",)),
        ),
    ],
)
def test_presets_read_their_subset_split_and_field(repository, preset, name, subset, split, record, expected):
    folder = repository([[record]], subset, split)
    (each,) = load_workload(preset(name, f"dataset.origin={folder}")).conversations
    assert (each.prompt_id, each.category, each.turns) == expected


def test_the_hub_and_a_local_copy_give_one_sample(repository, preset):
    folder = repository([[{"question": f"q{number}"} for number in range(50)]])
    hub = load_workload(preset("gsm8k", f"dataset.origin={folder}", "dataset.limit=5"), 3)
    assert hub == load_workload(preset("gsm8k", f"dataset.path={folder}/0.jsonl", "dataset.limit=5"), 3)
    assert [each.turns for each in hub.conversations] == [
        (f"q{each.prompt_id}",) for each in hub.conversations
    ]


def test_a_large_dataset_is_sampled_from_a_pool_that_spans_its_shards(repository, preset, monkeypatch):
    monkeypatch.setattr("harness.workloads.hub.POOL_ROWS", 20)
    folder = repository([[{"body": f"{shard} {row}"} for row in range(30)] for shard in "abc"])
    keys = ["dataset.subset=main", "dataset.split=test", "dataset.field=body", "dataset.limit=12"]
    config = preset("hub", f"dataset.name={folder}", *keys)
    first, again, other = (load_workload(config, seed).conversations for seed in (0, 0, 1))
    assert first == again != other
    assert {each.turns[0][0] for each in first} == {"a", "b", "c"}
    assert max(int(each.prompt_id) for each in first) < 20


@pytest.mark.parametrize(("key", "offered"), [("split", "test"), ("subset", "main")])
def test_a_wrong_split_or_subset_names_the_right_ones(repository, preset, key, offered):
    config = preset("gsm8k", f"dataset.origin={repository([[{'question': 'q'}]])}", f"dataset.{key}=wrong")
    with pytest.raises(UserError, match=rf"(?s)\['{offered}'\].*dataset.{key}"):
        load_workload(config)


def test_an_unreachable_hub_suggests_a_local_copy(preset, monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("datasets.load_dataset", unreachable)
    with pytest.raises(UserError, match=r"(?s)openai/gsm8k.*no route.*dataset\.path"):
        load_workload(preset("gsm8k"))
