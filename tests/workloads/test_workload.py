import json
import subprocess
import sys
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError

from harness.errors import UserError
from harness.workloads import DatasetConfig, load_workload

MT_BENCH = ["writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"]
GROUPS = ["mt_bench", "translation", "summarization", "qa", "math_reasoning", "rag"]
RECORDS = [{"question_id": 1, "turns": ["a", "b"]}, {"question_id": 2, "turns": ["c"]}]


def categories(workload):
    return Counter(each.category for each in workload.conversations)


def test_builtin_prompts(preset):
    assert preset("builtin") == DatasetConfig()
    workload = load_workload(preset("builtin"))
    names = ["chat", "code", "maths", "summary", "extraction", "translation"]
    assert categories(workload) == dict.fromkeys(names, 8)
    assert len({each.turns for each in workload.conversations}) == 48
    assert workload.model_written
    assert categories(load_workload(preset("builtin", "dataset.limit=12"))) == dict.fromkeys(names, 2)
    assert categories(load_workload(preset("builtin", "dataset.categories=code"))) == {"code": 8}


def test_local_prompts_need_no_slow_import(tmp_path):
    pq.write_table(pa.table({"prompt": ["a"]}), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text("prompt\na")
    code = (
        "import sys, harness.workloads as w\n"
        "for path in [None, *sys.argv[1:]]: w.load_workload(w.DatasetConfig(path=path))\n"
        "print({'datasets', 'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, *tmp_path.iterdir()], text=True) == "set()\n"


def test_a_path_alone_reads_the_file_and_drops_the_builtin_label(tmp_path, preset):
    (tmp_path / "a.txt").write_text("mine")
    workload = load_workload(preset("builtin", f"dataset.path={tmp_path}/a.txt"))
    assert (workload.name, workload.model_written, workload.conversations[0].turns) == (
        "file",
        False,
        ("mine",),
    )


def test_filler_is_labelled_in_the_name():
    assert load_workload(DatasetConfig(context_tokens=1024)).name == "builtin+synthetic1024"


@pytest.mark.parametrize(("name", "key"), [("file", "dataset.path"), ("hub", "dataset.name")])
def test_a_dataset_without_a_source_names_the_key(preset, name, key):
    with pytest.raises(UserError, match=key):
        load_workload(preset(name))


@pytest.mark.parametrize("keys", [{"limit": 0}, {"limit": True}, {"turns": -1}, {"limt": 3}])
def test_wrong_keys_and_values_are_refused(keys):
    with pytest.raises(ValidationError, match=next(iter(keys))):
        DatasetConfig(**keys)


def test_template_arguments_from_the_command_line(preset):
    config = preset(
        "builtin", "dataset.template_args.enable_thinking=false", "+dataset.template_args.mood=calm"
    )
    assert config.template_args == {"enable_thinking": False, "mood": "calm"}


def test_turns_cuts_questions_and_answers(read):
    chat = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)
    ]
    (conversation,) = read([{"messages": chat}], turns=1).conversations
    assert (conversation.turns, conversation.answers) == (("a",), ("b",))


def test_references_of_mixed_nesting_and_own_categories(read):
    records = [
        {"question_id": 1, "category": "math", "turns": ["a"], "reference": ["x"]},
        {"question_id": 2, "category": "rag", "turns": ["b"], "reference": [["y"]]},
    ]
    assert categories(read(records)) == {"math": 1, "rag": 1}
    assert categories(read(records, spec_bench_groups=True)) == {"mt_bench": 1, "rag": 1}


def test_spellings_of_one_category_are_merged(read):
    records = [{"category": name, "prompt": "a"} for name in ("Café", "CAFÉ ", "cafe\u0301", "cafe")]
    assert categories(read(records)) == {"Café": 3, "cafe": 1}


def test_the_digest_ignores_what_leaves_the_prompts_alone(read):
    annotated = [{**each, "reference": ["x"]} for each in RECORDS]
    assert read(RECORDS).digest == read(annotated, "other.json.gz", seed=5, limit=9, turns=2).digest
    assert read(RECORDS, system="s").digest == read([{**each, "system": "s"} for each in RECORDS]).digest


def test_the_digest_follows_all_that_changes_the_prompts(read, tmp_path):
    changes = [{}, {"limit": 1}, {"turns": 1}, {"system": "s"}, {"instruction": "s"}, {"context_tokens": 64}]
    changes += [{"template": "plain"}, {"template_args": {"enable_thinking": False}}]
    digests = [read(RECORDS, **keys).digest for keys in changes]
    digests.append(read([RECORDS[0], {"question_id": 2, "turns": ["d"]}]).digest)
    for source in ("{{ 1 }}", "{{ 2 }}"):
        (tmp_path / "chat.jinja").write_text(source)
        digests.append(read(RECORDS, template=str(tmp_path / "chat.jinja")).digest)
    assert len(set(digests)) == len(digests)


@pytest.fixture
def spec_bench(tmp_path):
    """A file with Spec-Bench's ids, categories and fields."""
    names = [name for name in MT_BENCH for _ in range(10)] + [name for name in GROUPS[1:] for _ in range(80)]
    rows = [
        {"question_id": id_, "category": name, "turns": [f"Ask {id_}.", "Go on."][: 1 + (id_ < 161)]}
        | {"reference": [["a"]] if name == "rag" else ["a"]}
        for id_, name in enumerate(names, start=81)
    ]
    (tmp_path / "question.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"dataset.path={tmp_path}/question.jsonl"


@pytest.mark.parametrize("name", ["file", "spec_bench"])
def test_spec_bench_has_six_groups(spec_bench, preset, name):
    assert categories(load_workload(preset(name, spec_bench))) == dict.fromkeys(GROUPS, 80)


def test_spec_benchs_file_serves_as_a_copy_of_mt_bench(spec_bench, preset):
    workload = load_workload(preset("mt_bench", spec_bench))
    assert categories(workload) == dict.fromkeys(MT_BENCH, 10)
    assert {len(each.turns) for each in workload.conversations} == {2}
