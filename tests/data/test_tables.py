import io
import json

import pandas
import pyarrow
import pytest

from flowjax import read_rows
from flowjax.data.labels import read_label
from flowjax.data.rows import read_answer, read_golds, read_request
from flowjax.errors import DataError
from tests.support.rows import write_lines

ROWS = [
    {"question": "Where; and, why?", "context": ["a", "b"], "answer": 'Two\n"lines"', "label": 1},
    {"question": "é?", "context": ["c"], "answer": "007", "label": 0},
]
FRAME = pandas.DataFrame(ROWS)
CLEAN = FRAME.to_csv(index=False)


def meanings(rows, **options):
    return [(read_request(r), read_answer(r), read_label(r)) for r in read_rows(rows, **options)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        FRAME.to_csv(),
        "\ufeff" + FRAME.to_csv(index=False, sep=";", lineterminator="\r\n"),
        FRAME.rename(columns=str.upper).to_csv(index=False, sep="\t"),
        f"Answers, March\n,,,\n{CLEAN}\n,,,\n",
        FRAME.assign(label=["Yes", "no"]).to_csv(index=False),
        FRAME.assign(label=[True, False]).to_csv(index=False),
        FRAME.to_json(),
        json.dumps({"version": 1, "data": ROWS}, indent=1),
    ],
)
@pytest.mark.parametrize("name", ["rows.csv", "rows"])
def test_tables_as_people_save_them_give_the_clean_rows(tmp_path, text, name):
    (tmp_path / name).write_bytes(text.encode())
    assert meanings(tmp_path / name) == meanings(ROWS)


def test_parquet_frames_pipes_and_large_lists(tmp_path, monkeypatch):
    FRAME.to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    monkeypatch.setattr("flowjax.data.formats.jsonl._STREAMED_BYTES", 0)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    for source in (*tmp_path.iterdir(), FRAME, pyarrow.table(FRAME), iter(ROWS), "-"):
        assert meanings(source) == meanings(ROWS)


def test_extra_columns_pass_through_unchanged(tmp_path):
    (tmp_path / "rows.csv").write_text("question,answer,Zip code,note\nq,a,00120,NA\n")
    [row] = read_rows(tmp_path / "rows.csv")
    assert row == {"question": "q", "answer": "a", "Zip code": "00120", "note": "NA"}


@pytest.mark.parametrize(
    "row",
    [
        {"user_input": "q", "retrieved_contexts": ["c"], "response": "a", "reference": "g"},
        {"question": "q", "contexts": ["c"], "answer": "a", "ground_truth": "g"},
        {
            "input": "q",
            "retrieval_context": ["c"],
            "context": ["ideal"],
            "actual_output": "a",
            "expected_output": "g",
        },
        {
            "question": "q",
            "context": "c",
            "answer": "a",
            "answers": {"text": ["g"], "answer_start": [0]},
        },
    ],
)
def test_other_tools_column_names(row):
    [read] = read_rows([row])
    assert meanings([read]) == meanings([{"question": "q", "context": "c", "answer": "a"}])
    assert read_golds(read) == ["g"] and all(value in read.values() for value in row.values())


def test_squads_nested_file(tmp_path):
    paragraph = {"context": "c", "qas": [{"question": "q", "answers": [{"text": "g"}]}] * 2}
    path = write_lines(tmp_path / "dev.json", [{"data": [{"paragraphs": [paragraph]}]}])
    assert [(row["context"], read_golds(row)) for row in read_rows(path)] == [("c", ["g"])] * 2


def test_a_mapped_column_wins_and_hides_nothing():
    [row] = read_rows(
        [{"question": "q", "answer": "gold", "Reply": "a"}], columns={"answer": "reply"}
    )
    assert (row["answer"], row["original_answer"]) == ("a", "gold")


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("question,answer\nq,a\nq,one, two\n", {}, r"rows.csv, line 3: 3 cells under 2"),
        ('question,answer\nq,"open\nq,a\n', {}, r"rows.csv, line 2: its quotes"),
        ("question,answer,answer\nq,a,b\n", {}, r"line 1: the column 'answer' appears twice"),
        ("question,answer,response\nq,a,b\n", {}, r"rows.csv, row 1: both 'answer' and 'response'"),
        ("frage,antwort\nq,a\n", {}, "--column"),
        ("question,answer\nq,a\n", {"answer": "reply"}, "no column 'reply'"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_place(tmp_path, text, columns, message):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        list(read_rows(tmp_path / "rows.csv", columns=columns))
