"""The bundled detector's public data, and the split that each row belongs to."""

from pathlib import Path
from typing import Any

import flowjax
from flowjax.data.examples import labelled_examples

Row = dict[str, Any]

ANSWER_TOKENS = 32
# Ranges of lines in each file.
QA = {"validation": range(0, 500), "train": range(500, 3500), "test": range(8000, 9000)}
CLOSED_BOOK = {"validation": range(0, 150), "train": range(150, 450), "test": range(450, 650)}
GENERAL = {"validation": range(0, 250), "train": range(250, 650), "test": range(650, 950)}


def qa_questions(data: Path, split: str) -> list[Row]:
    rows = list(flowjax.read_rows(data / "halueval" / "qa_questions.jsonl"))
    return [
        {name: rows[line][name] for name in ("question", "context", "gold")}
        | {"id": f"qa-{line}", "group": "own QA", "split": split}
        for line in QA[split]
    ]


def closed_book_questions(data: Path) -> list[Row]:
    trivia = [
        {"question": row["question"], "gold": row["golden_answer"].split("/")}
        for row in flowjax.read_rows(data / "triviaqa" / "EVOUNA_TQ.json")
    ]
    natural = [
        {"question": row["question"], "gold": row["gold"]}
        for row in flowjax.read_rows(data / "nq_open" / "NQ-open.dev.jsonl")
    ]
    return [
        rows[line] | {"id": f"{name}-{line}", "group": "own closed-book", "split": split}
        for split, lines in CLOSED_BOOK.items()
        for line in lines
        for name, rows in (("trivia", trivia), ("natural", natural))
    ]


def ragtruth(data: Path) -> list[Row]:
    rows = list(flowjax.read_rows(data / "ragtruth"))
    return [
        {**(row := rows[example.row_number]), "group": f"RAGTruth {row['group']}"}
        | {"split": example.split}
        for example in labelled_examples(rows)
    ]


def general(data: Path) -> list[Row]:
    rows = list(flowjax.read_rows(data / "halueval" / "general_data.json"))
    # Every fourth line, since the share of hallucinations drifts through the file.
    return [
        {**rows[4 * (line * 7 % 950)], "group": "HaluEval General", "split": split}
        for split, lines in GENERAL.items()
        for line in lines
    ]


def mixed_sources(data: Path) -> set[str]:
    """RAGTruth's sources with a hallucinated answer. The others make its QA look easier."""
    return {row["source_id"] for row in flowjax.read_rows(data / "ragtruth") if row["label"]}
