"""A row becomes the prompt that its author meant, or a note names what was left out or is in doubt."""

import json

import numpy as np
import pandas as pd
import pytest

from harness.errors import UserError

QUESTIONS = ["Name a river.", "Why is the sea salty?"]
FRAME = pd.DataFrame({"id": ["a", "b"], "category": ["geo", "sea"], "prompt": QUESTIONS})


def prompts(workload):
    return [turn for each in workload.conversations for turn in each.turns]


def notes(workload):
    return "\n".join(workload.notes)


def chat(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("decoy", "values", "real"),
    [
        ("turns", [1, 2], "prompt"),
        ("turns", [1.0, float("nan")], "prompt"),
        ("messages", [4, 12], "text"),
        ("conversation", ["greeting", "small talk"], "prompt"),
        ("conversation", ["c-17", "c-18"], "question"),
        ("question", [1, 2], "text"),
        ("question", ["Q1", "Q2"], "text"),
        ("prompt", ["zero_shot", "few_shot"], "question"),
        ("prompt", [True, False], "instruction"),
    ],
)
def test_a_count_or_a_label_is_not_taken_for_the_prompt(read, name, decoy, values, real):
    frame = pd.DataFrame({decoy: values, real: QUESTIONS})
    saved = {"a.csv": frame.to_csv(index=False), "a.jsonl": frame.to_json(orient="records", lines=True)}
    workload = read(saved.get(name) or frame.to_parquet(), name)
    assert prompts(workload) == QUESTIONS
    assert f"left out of the prompts: {decoy} (" in notes(workload)


def test_a_count_alone_is_no_prompt_but_a_number_may_be_one(read):
    with pytest.raises(UserError, match=r"no prompt field.*'body'"):
        read("turns,body\n1,Name a river.\n", "a.csv")
    assert prompts(read("prompt\n42\n7\n", "a.csv")) == ["42", "7"]


def test_of_two_fields_of_prose_the_one_left_out_is_named(read):
    workload = read([{"prompt": "Be kind to me.", "question": text} for text in QUESTIONS])
    assert "question (2 of 2 rows)" in notes(workload)
    assert "identical" in notes(workload)


@pytest.mark.parametrize("missing", [float("nan"), None, ""])
def test_a_missing_value_is_never_spelt_out(read, missing):
    rows = [{"id": missing, "category": missing, "system": missing, "prompt": "a b", "context": missing}]
    (each,) = read(rows).conversations
    assert (each.prompt_id, each.category, each.system, each.turns) == ("0", "all", None, ("a b",))
    for row in ({"prompt": missing}, {"turns": ["a", missing]}, {"messages": chat(("user", missing))}):
        with pytest.raises(UserError, match="line 2 has an empty prompt"):
            read([*rows, row])


def test_an_empty_prompt_is_not_replaced_by_another_column(read):
    with pytest.raises(UserError, match="line 3 has an empty prompt"):
        read("prompt,text\nName a river.,a note\n,another note\n", "a.csv")


def test_a_cell_that_spells_a_missing_value_is_named(read):
    assert "'nan' (1 of 2 rows)" in notes(read("prompt\nName a river.\nnan\n", "a.csv"))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"context": "The Po is long."}, "The Po is long.\n\nHow long?"),
        ({"Passage": "The Po is long."}, "The Po is long.\n\nHow long?"),
        ({"documents": ["One is.", "Two is."]}, "One is.\n\nTwo is.\n\nHow long?"),
        ({"ctxs": [{"title": "Po", "text": "It is long."}]}, "Po\n\nIt is long.\n\nHow long?"),
        ({"context": {"title": ["Po"], "sentences": [["It is."]]}}, "Po\n\nIt is.\n\nHow long?"),
        ({"choices": ["1 km", "2 km"]}, "How long?\n\nA. 1 km\nB. 2 km"),
        ({"choices": {"text": ["x", "y"], "label": ["1", "2"]}}, "How long?\n\n1. x\n2. y"),
        ({"A": "x", "B": "y", "C": "z"}, "How long?\n\nA. x\nB. y\nC. z"),
    ],
)
def test_a_question_comes_with_its_document_and_choices(read, row, expected):
    workload = read([{"question": "How long?", **row}])
    assert prompts(workload) == [expected]
    assert "made of the fields" in notes(workload)


def test_a_document_is_not_added_twice_nor_to_a_chosen_field(read):
    document = "The Po is the longest river of Italy."
    row = {"prompt": f"{document} How long?", "context": document}
    assert prompts(read([row])) == [row["prompt"]]
    chosen = read([{"question": "How long?", "context": document}], field="question")
    assert prompts(chosen) == ["How long?"]
    assert "context (1 of 1 rows)" in notes(chosen)


def test_several_fields_and_nested_ones_can_be_chosen(read):
    row = {"title": "Po", "post": {"body": "How long?", "votes": 3}}
    workload = read([row], field=("title", "post.body"))
    assert prompts(workload) == ["Po\n\nHow long?"]
    assert "post.votes" in notes(workload)


def test_an_unknown_field_is_named_with_its_count(read):
    rows = [{"question": "Which table?", "schema": "CREATE TABLE t"}, {"question": "Why so?"}]
    assert "schema (1 of 2 rows)" in notes(read(rows))


def test_a_clean_file_has_no_notes(read):
    assert read(FRAME.to_csv(index=False), "a.csv").notes == ()


def test_an_image_is_named(read):
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "What is it?"}]
    workload = read([{"messages": chat(("user", parts))}])
    assert prompts(workload) == ["What is it?"]
    assert "image_url parts (1 of 1 rows)" in notes(workload)


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", ["split", "records", "index", "columns", "table", "list"])
def test_every_orient_of_pandas_json_gives_the_same_rows(read, orient, indent):
    saved = (
        json.dumps(FRAME.to_dict("list")) if orient == "list" else FRAME.to_json(orient=orient, indent=indent)
    )
    assert read(saved, "a.json").conversations == read(FRAME.to_csv(index=False), "a.csv").conversations


def test_a_table_without_column_names_is_refused_or_doubted(read):
    with pytest.raises(UserError, match="give a table's columns their names"):
        read(FRAME.assign(id=[1, 2]).to_json(orient="values"), "a.json")
    assert "without roles" in notes(read(FRAME.to_json(orient="values"), "a.json"))


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
def test_a_spreadsheets_text_file_is_a_table(read, delimiter):
    frame = FRAME.assign(prompt=['Say "a, b".', "Two\nlines"])
    saved = frame.to_csv(sep=delimiter, index=False, lineterminator="\r\n")
    assert prompts(read(saved, "a.txt")) == list(frame["prompt"])


def test_a_text_file_that_may_be_something_else(read):
    assert "2 of them hold tabs" in notes(read("1\tName a river.\n2\tWhy?\n", "a.txt"))
    assert prompts(read(FRAME.to_json(orient="records", lines=True), "a.txt")) == QUESTIONS
    assert prompts(read("Text, prompt, question: rank them.\nWhy?", "a.txt"))[1] == "Why?"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "conversation_id,role,content\n7,user,a\n7,assistant,b\n7,user,c\n"),
        ("a.json", json.dumps(chat(("user", "a"), ("assistant", "b"), ("user", "c")))),
        ("a.jsonl", [{"id": "7", "data": ["a", "b", "c"]}]),
        ("a.jsonl", [{"prompt": json.dumps(chat(("user", "a"), ("assistant", "b"), ("user", "c")))}]),
        ("a.jsonl", [{"messages": {"role": ["user", "assistant", "user"], "content": ["a", "b", "c"]}}]),
    ],
)
def test_an_answer_is_never_taken_for_a_prompt(read, name, content):
    (each,) = read(content, name).conversations
    assert (each.turns, each.answers) == (("a", "c"), ("b",))


def test_a_tree_of_replies_gives_its_first_branch(read):
    replies = [{"role": "assistant", "text": text, "replies": []} for text in "bc"]
    nested = [{"message_tree_id": "t", "prompt": {"role": "prompter", "text": "a", "replies": replies}}]
    root = {"message_tree_id": "t", "message_id": "0", "parent_id": None, "role": "prompter", "text": "a"}
    flat = [root, *(root | {"message_id": t, "parent_id": "0", "role": "assistant", "text": t} for t in "bc")]
    for workload in map(read, (nested, flat)):
        assert [(each.prompt_id, each.turns, each.answers) for each in workload.conversations] == [
            ("t", ("a",), ("b",))
        ]
        assert "other_branches" in notes(workload)


def test_questions_nested_under_their_paragraph(read):
    paragraph = {"context": "The Po is long.", "qas": [{"id": "x", "question": "How long?"}]}
    saved = json.dumps({"version": "1.1", "data": [{"paragraphs": [paragraph]}]})
    assert prompts(read(saved, "a.json")) == ["The Po is long.\n\nHow long?"]


def test_a_prompt_that_holds_a_chats_markup_is_named(read):
    assert "'[INST]' (1 of 1 rows)" in notes(read([{"text": "[INST] Hi [/INST] Hello"}]))


def test_identical_prompts_are_counted(read):
    workload = read([{"prompt": text} for text in ["TODO", "Name a river.", "TODO ", "TODO"]])
    assert "3 of the 4 conversations are identical to another, leaving 2 distinct" in notes(workload)
    assert "ids 0, 2, 3" in notes(workload)


def test_a_saved_index_is_no_prompt(read):
    assert prompts(read(FRAME.to_csv(), "a.csv")) == QUESTIONS


@pytest.mark.parametrize("column", ["prompt", "messages"])
@pytest.mark.parametrize("kind", [list, np.array])
def test_messages_as_pandas_writes_them_into_a_cell(read, column, kind):
    messages = chat(("system", "It's a quiz.\nBe brief."), ("user", QUESTIONS[0]))
    (each,) = read(pd.DataFrame({column: [kind(messages)]}).to_csv(), "a.csv").conversations
    assert (each.system, each.turns) == ("It's a quiz.\nBe brief.", (QUESTIONS[0],))


def test_turns_and_choices_as_pandas_writes_them_into_a_cell(read):
    assert prompts(read(pd.DataFrame({"turns": [QUESTIONS]}).to_csv(), "a.csv")) == QUESTIONS
    quiz = pd.DataFrame({"question": ["Which river?"], "choices": [["Po", "Nile"]]})
    assert prompts(read(quiz.to_csv(), "a.csv")) == ["Which river?\n\nA. Po\nB. Nile"]


@pytest.mark.parametrize(
    "row", [{"turns": "['Why?' 'How?']"}, {"prompt": "[{'role': 'user', 'content': 'Wh..."}]
)
def test_a_printed_list_that_cannot_be_read_back_is_refused(read, row):
    with pytest.raises(UserError, match="not a JSON list"):
        read([row])


def test_a_question_about_messages_stays_text(read):
    question = json.dumps(chat(("user", "Hi"))) + "\nIs this valid JSON?"
    assert prompts(read([{"prompt": question}])) == [question]


def test_parquet_adds_nothing_to_a_tools_schema(read):
    tools = [[{"type": "function", "function": {"name": "f", "parameters": {key: "text"}}}] for key in "xy"]
    frame = pd.DataFrame({"messages": [chat(("user", each)) for each in QUESTIONS], "tools": tools})
    assert [each.logged.chat.tools for each in read(frame.to_parquet(), "a.parquet").conversations] == tools


def test_llama_factorys_history_comes_first(read):
    row = {"instruction": "And this?", "input": "Po", "output": "Short.", "history": [["Nile?", "Long."]]}
    workload = read([row])
    (each,) = workload.conversations
    assert (each.turns, each.answers) == (("Nile?", "And this?\n\nPo"), ("Long.", "Short."))
    assert "left out" not in notes(workload)


def test_turns_that_hold_only_a_content(read):
    assert prompts(read([{"turns": [{"content": each} for each in QUESTIONS]}])) == QUESTIONS


def test_a_column_of_single_words_is_neither_prompt_nor_document(read):
    assert prompts(read(FRAME.assign(context=["work", "school"]).to_csv(), "a.csv")) == QUESTIONS
    styles = pd.DataFrame({"prompt": ["zero_shot", "cot"], "text": QUESTIONS})
    assert prompts(read(styles.to_csv(), "a.csv")) == QUESTIONS


def test_a_lone_rows_lists_of_messages_are_no_columns(read):
    asked = chat(("system", "Be brief."), ("user", QUESTIONS[0]))
    (each,) = read([{"prompt": asked, "chosen": chat(("assistant", "Po"), ("user", "Thanks"))}]).conversations
    assert (each.system, each.turns) == ("Be brief.", (QUESTIONS[0],))


def test_ordinary_files_get_no_note(read):
    assert read(FRAME.to_csv(), "a.csv").notes == read(FRAME.to_json(orient="table"), "a.json").notes == ()
    assert read([{"conversations": chat(("human", "Why?")), "tools": "[]", "chosen": "So."}]).notes == ()


def test_a_spreadsheets_failed_formula_is_named(read):
    assert "'#NAME?' (1 of 2 rows)" in notes(read("prompt\n#NAME?\nWhy?\n", "a.csv"))
