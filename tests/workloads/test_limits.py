"""Input beyond any real use is refused before it costs time or memory."""

import json
import subprocess
import sys

import pytest
from pydantic import ValidationError

from harness.errors import UserError
from harness.workloads import DatasetConfig

DEEP = "[" * 200_000 + "]" * 200_000
HUGE = "word " * 4_000_000


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", DEEP),
        ("a.json", '{"data": ' + DEEP + "}"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": ' + DEEP + "}\n"),
        ("a.jsonl", '{"a":' * 200_000 + "1" + "}" * 200_000),
        ("a.jsonl", '{"question": "a", "context": ' + "[" * 2000 + "]" * 2000 + "}"),
        ("a.csv", "messages\n" + DEEP),
    ],
    ids=lambda value: value[:12],
)
def test_deep_nesting_is_refused(read, name, content):
    with pytest.raises(UserError, match=r"nested too deeply|not a JSON list"):
        read(content, name)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the cap")
def test_a_20_mb_prompt_is_refused_under_a_2_gb_cap(tmp_path):
    files = {"a.txt": HUGE, "a.csv": f"prompt\n{HUGE}", "a.json": json.dumps([{"turns": ["a", HUGE]}])}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    code = (
        "import resource, sys, harness.errors, harness.workloads as w\n"
        "resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))\n"
        "for path in sys.argv[1:]:\n"
        "    try: w.load_workload(w.DatasetConfig(path=path))\n"
        "    except harness.errors.UserError as error: print(error)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, *tmp_path.iterdir()], text=True)
    assert output.count("20,000,000 characters of text, and the limit is 10,000,000") == len(files)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.gz", "a.csv.gz", "a.txt.gz"])
def test_an_endless_line_is_not_read_to_its_end(read, monkeypatch, name):
    for module in ("values", "json_rows"):
        monkeypatch.setattr(f"harness.workloads.{module}.MOST_READ_CHARACTERS", 1000)
    with pytest.raises(UserError, match="line 1 runs on past the limit"):
        read('["' * (name == "a.json.gz") + "a" * 5000, name)


@pytest.mark.parametrize("keys", [{"context_tokens": 10_000_000}, {"limit": 10**9}])
def test_a_huge_count_is_refused(keys):
    with pytest.raises(ValidationError, match="less than or equal"):
        DatasetConfig(**keys)


def test_a_conversation_of_endless_turns_is_refused_or_cut(read):
    rows = [{"turns": ["a"] * 10_000}]
    with pytest.raises(UserError, match=r"10,000 turns.*dataset\.turns"):
        read(rows)
    assert read(rows, turns=2).conversations[0].turns == ("a", "a")
