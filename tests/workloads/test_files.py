import gzip
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness.errors import UserError
from harness.workloads import Conversation, DatasetConfig, load_workload

RECORDS = [
    {"id": "007", "category": "NA", "prompt": "2024-01-01"},
    {"id": "1.10", "category": "null", "prompt": 'Grüße, "Ada"; a\tb\u2028c\n  second line'},
]
EXPECTED = tuple(Conversation(each["id"], each["category"], (each["prompt"],)) for each in RECORDS)
JSONL = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in RECORDS)


def table(delimiter, header=("id", "category", "prompt")):
    quoted = '"' + RECORDS[1]["prompt"].replace('"', '""') + '"'
    rows = [header, ("007", "NA", "2024-01-01"), ("1.10", "null", quoted)]
    return "".join(delimiter.join(row) + "\n" for row in rows)


def parquet():
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(RECORDS), buffer)
    return buffer.getvalue()


SAVED = {
    "clean.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "numeric-id.jsonl": JSONL.replace('"1.10"', "1.10"),
    "run[1]*.jsonl.gz": JSONL,
    "lines.json": JSONL,
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "clean.csv": table(","),
    "padded.csv": table(", "),
    "excel.csv": "\ufeff"
    + (";;\n" + table(";", ("ID", "Category ", "PROMPT")) + ";;\n").replace("\n", "\r\n"),
    "clean.tsv.gz": table("\t"),
    "clean.parquet": parquet(),
    "clean.parquet.gz": gzip.compress(parquet()),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_format_keeps_ids_and_text_as_written(read, name):
    assert read(SAVED[name], name).conversations == EXPECTED


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "\ufeff007\r\n\r\n \r\nNA"), ("a.json", '["007", "NA"]'), ("a.csv", "text\n007\n\nNA\n")],
)
def test_rows_without_ids_are_numbered_past_blank_lines(read, name, content):
    expected = (Conversation("0", "all", ("007",)), Conversation("1", "all", ("NA",)))
    assert read(content, name).conversations == expected


def test_a_cell_may_hold_a_very_long_prompt(read):
    assert read("prompt\n" + "x" * 200_000, "a.csv").conversations[0].turns == ("x" * 200_000,)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_an_edited_file_is_read_afresh(read, name):
    assert [read(text, name).conversations[0].turns for text in ("one", "two")] == [("one",), ("two",)]


REFUSED = {
    "empty.jsonl": ("", "is empty"),
    "empty.json": ("[]", "is empty"),
    "header.csv": ("id,prompt\n", "is empty"),
    "cut.jsonl": ('{"prompt": "a"}\n{"prompt": "b', "not valid JSON.*line 2"),
    "comma.csv": ('id,prompt\n1,"a\nb"\n2,Hello, world\n', "line 4 has 3 cells"),
    "title.csv": ("My prompts,\nid,prompt\n1,a\n", "first row must be its header"),
    "title.txt": ("Report\t\n\nid\tprompt\n1\ta\n", "line 3 looks like a header"),
    "hint.csv": ("sep=;\nid;prompt\n1;a\n", "line 2 looks like a header"),
    "kinds.csv": ("kind,body\nquestion,Why so?\n", "no prompt field"),
    "quote.csv": ('id,prompt\n1,"never closed\n2,b\n', "line 2 has a stray quote"),
    "twice.csv": ("prompt,Prompt\na,b\n", "two columns are called 'prompt'"),
    "latin.txt": ("Grüße".encode("cp1252"), "Save it as UTF-8"),
    "wide.csv": ("prompt\na".encode("utf-16"), "Save it as UTF-8"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:30], "file is whole"),
    "cut.parquet": (parquet()[:100], "file is whole"),
    "sheet.xlsx": ("", r"End it in .*\.csv"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(read, name):
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=message):
        read(content, name)


@pytest.mark.parametrize(("name", "message"), [("absent.jsonl", "does not exist"), ("", "is a folder")])
def test_a_wrong_path_is_refused(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        load_workload(DatasetConfig(name="file", path=str(tmp_path / name)))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = JSONL.encode()
        self.send_response(404 if "absent" in self.path else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: body.index(b"\n")] if "dropped" in self.path else body)


@pytest.fixture
def origin(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_preset_reads_its_url(origin, preset):
    assert load_workload(preset("spec_bench", f"dataset.origin={origin}/a.jsonl")).conversations == EXPECTED


@pytest.mark.parametrize(("name", "cause"), [("absent", "404"), ("dropped", "ended .* bytes early")])
def test_a_failed_download_suggests_a_local_copy(origin, name, cause):
    with pytest.raises(UserError, match=f"{cause}.*give a local copy"):
        load_workload(DatasetConfig(path=f"{origin}/{name}.jsonl"))
