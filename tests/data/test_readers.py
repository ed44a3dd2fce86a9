import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowjax import read_rows
from flowjax.data.labels import read_label
from flowjax.data.rows import RowError, UnreadableRow, read_answer, read_request
from flowjax.data.writing import json_line
from flowjax.errors import DataError
from tests.support.rows import write_lines

ROWS = [{"question": "é?", "answer": "a\u2028b"}, {"question": "q", "answer": "c"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\n \n" + "\n\n".join(LINES) + "\n\n",
        "".join(f"\ufeff{line}\n" for line in LINES),
        ",\n".join(LINES) + ",",
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "[\n" + ",\n".join(LINES) + "\n]",
    ],
)
def test_files_as_people_save_them_give_the_clean_rows(tmp_path, text):
    (tmp_path / "rows").write_bytes(text.encode())
    assert list(read_rows(tmp_path / "rows")) == ROWS


@pytest.mark.parametrize("bad", ['{"question": "cut', "[1, 2]", "My export", "[" * 100_000])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_bad_line_keeps_its_place_and_its_text(tmp_path, bad, place):
    (tmp_path / "rows").write_text("\n".join([*LINES[:place], bad, *LINES[place:]]), "utf-8")
    rows = list(read_rows(tmp_path / "rows"))
    unreadable = rows.pop(place)
    assert (
        rows == ROWS
        and unreadable == {"unreadable": bad}
        and f"Line {place + 1} " in unreadable.reason
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no rows"),
        (b"some notes\nof mine\n", "not JSON Lines"),
        (b"PK\x03\x04", "Excel"),
        (b"PAR1 and no more", "not readable Parquet"),
        (LINES[0].encode("utf-16"), "not UTF-8"),
        (json.dumps(ROWS, indent=2)[:-5].encode(), "nor valid JSON"),
        (None, "No such file"),
    ],
)
def test_an_unreadable_file_names_the_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "rows").write_bytes(content)
    with pytest.raises(DataError, match=message):
        list(read_rows(tmp_path / "rows"))


FIELDS = (
    "question Answer answer context messages role content text label spans start knowledge "
    "document summary user_query chatgpt_response hallucination_spans source_id response labels"
)
NAMES = st.sampled_from(FIELDS.split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=6),
)


PIECES = [
    "question",
    "answer",
    ",",
    ";",
    "\t",
    '"',
    "\n",
    "\r",
    "\0",
    "{",
    "[",
    "]",
    "}",
    ":",
    "PAR1",
]
CONTENTS = (
    st.binary()
    | st.lists(st.sampled_from(PIECES) | st.text(max_size=2)).map(lambda p: "".join(p).encode())
    | st.lists(st.sampled_from(PIECES)).map(lambda p: "".join(["question,answer\n", *p]).encode())
    | (st.dictionaries(NAMES, VALUES) | VALUES).map(lambda row: json.dumps(row).encode())
)


@settings(max_examples=400)
@given(CONTENTS, st.sampled_from(["any", "any.csv", "any.json", "any.parquet"]))
def test_any_bytes_give_rows_or_a_clear_error(tmp_path_factory, content, name):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(content)
    try:
        for row in read_rows(path):
            assert json.loads(json_line(row)).keys() == row.keys()
            read_request(row), read_answer(row), read_label(row)
    except (DataError, RowError) as error:
        assert str(error)


@pytest.mark.parametrize(
    ("line", "task", "expected"),
    [
        (
            {"knowledge": "k", "question": "q", "right_answer": "r", "hallucinated_answer": "h"},
            "qa",
            [("r", (0, None)), ("h", (1, None))],
        ),
        (
            {
                "knowledge": "k",
                "dialogue_history": "d",
                "right_response": "r",
                "hallucinated_response": "h",
            },
            "dialogue",
            [("r", (0, None)), ("h", (1, None))],
        ),
        (
            {"document": "d", "right_summary": "r", "hallucinated_summary": "h"},
            "summarization",
            [("r", (0, None)), ("h", (1, None))],
        ),
        (
            {"document": "d", "summary": "s", "hallucination": "Yes"},
            "summarization",
            [("s", (1, None))],
        ),
        (
            {
                "user_query": "q",
                "chatgpt_response": "a b c",
                "hallucination": "yes",
                "hallucination_spans": ["b"],
            },
            "general",
            [("a b c", (1, ((2, 3),)))],
        ),
        (
            {
                "user_query": "q",
                "chatgpt_response": "b b",
                "hallucination": "yes",
                "hallucination_spans": ["b"],
            },
            "general",
            [("b b", (1, None))],
        ),
    ],
)
def test_halueval_files(tmp_path, line, task, expected):
    rows = list(read_rows(write_lines(tmp_path / "data.json", [line])))
    assert [(read_answer(row), read_label(row)) for row in rows] == expected
    assert all(read_request(row).task == task and line.items() <= row.items() for row in rows)
    assert list(read_rows(write_lines(tmp_path / "again.jsonl", rows))) == rows
    assert len(list(read_rows(tmp_path / "data.json", pairs=False))) == 1


def test_ragtruth_responses_join_their_sources(tmp_path):
    responses = [
        {
            "source_id": index,
            "response": "an answer",
            "labels": [{"start": 3, "end": 9}] * (index == 1),
        }
        for index in range(4)
    ]
    with pytest.raises(DataError, match="source_info.jsonl beside"):
        list(read_rows(write_lines(tmp_path / "response.jsonl", responses)))
    infos = {
        "QA": {"question": "q", "passages": "p"},
        "Summary": "text",
        "Data2txt": {"name": "Café"},
    }
    sources = [
        {"source_id": str(index), "task_type": task, "source_info": info}
        for index, (task, info) in enumerate(infos.items())
    ]
    write_lines(tmp_path / "source_info.jsonl", sources)
    *rows, orphan = read_rows(tmp_path)
    assert [read_request(row).context for row in rows] == ["p", "text", '{"name": "Café"}']
    assert [read_label(row) for row in rows] == [(0, ()), (1, ((3, 9),)), (0, ())]
    assert isinstance(orphan, UnreadableRow) and orphan == responses[3]
