"""The layouts of HaluEval, RAGTruth, SQuAD and JSON tables. Their own fields are kept."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from flowjax.data.columns import folded
from flowjax.data.rows import Row, UnreadableRow

# The field that marks each HaluEval task -> its name, and its word for an answer.
_HALUEVAL_TASKS = {
    "dialogue_history": ("dialogue", "response"),
    "document": ("summarization", "summary"),
    "user_query": ("general", "chatgpt_response"),
    "knowledge": ("qa", "answer"),
}
_HALUEVAL_FIELDS = {
    "ID": "id",
    "knowledge": "context",
    "document": "context",
    "dialogue_history": "question",
    "user_query": "question",
    "hallucination": "label",
    "right_answer": "gold",
}


def unwrapped(record: Row, known: Collection[str]) -> list[Row]:
    """The rows of a JSON object that stands for many. A single row comes back as it is."""
    parts = list(record.values())
    if not any(folded(name) in known for name in record):
        lists = [part for part in parts if part and isinstance(part, list)]
        if len(lists) != 1 or not all(isinstance(row, dict) for row in lists[0]):
            return [record]
        try:  # SQuAD
            return [
                {"title": article.get("title"), "context": paragraph["context"], **question}
                for article in lists[0]
                for paragraph in article["paragraphs"]
                for question in paragraph["qas"]
            ]
        except (KeyError, TypeError):
            return lists[0] if any(folded(name) in known for name in lists[0][0]) else [record]
    if len(parts) < 2 or "messages" in record:
        return [record]
    # Column by column, as pandas and Ragas write tables.
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return [{name: part[key] for name, part in record.items()} for key in parts[0]]
    if all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return [dict(zip(record, cells, strict=True)) for cells in zip(*parts, strict=True)]
    return [record]


def halueval_rows(row: Row, pairs: bool) -> list[Row]:
    """The rows that a HaluEval line stands for. Any other row comes back as it is."""
    marker = next((name for name in _HALUEVAL_TASKS if name in row), None)
    if marker is None:
        return [row]
    task, noun = _HALUEVAL_TASKS[marker]
    added = {ours: row[theirs] for theirs, ours in _HALUEVAL_FIELDS.items() if theirs in row}
    if task == "dialogue":
        added["task"] = task

    if "answer" in row:  # its own answer, or one that flowjax wrote
        variants: list[dict[str, Any]] = [{}]
        if "original_label" in row:  # the line's label was about another answer
            added.pop("label", None)
    elif f"right_{noun}" in row and f"hallucinated_{noun}" in row:
        kinds = enumerate(["right", "hallucinated"])
        variants = [{"answer": row[f"{kind}_{noun}"], "label": label} for label, kind in kinds]
        variants = variants if pairs else [{}]
    else:
        variants = [{"answer": row[noun], **_located_spans(row, row[noun])} if noun in row else {}]
    return [
        {**row, **{name: value for name, value in (added | variant).items() if name not in row}}
        for variant in variants
    ]


def _located_spans(row: Row, answer: Any) -> dict[str, Any]:
    """HaluEval quotes its spans. They are used only if each occurs exactly once."""
    quotes = row.get("hallucination_spans")
    if not isinstance(quotes, list) or not isinstance(answer, str):
        return {}
    if row.get("hallucination") == "no":
        return {"spans": []}
    if not all(isinstance(quote, str) and quote and answer.count(quote) == 1 for quote in quotes):
        return {}
    return {"spans": [[answer.index(quote), answer.index(quote) + len(quote)] for quote in quotes]}


def is_ragtruth_response(row: Row) -> bool:
    return {"source_id", "response", "labels"} <= row.keys() and "answer" not in row


def ragtruth_row(response: Row, sources: Mapping[str, Row]) -> Row:
    """Join a response to its source."""
    try:
        source = sources[str(response["source_id"])]
        task, info = source["task_type"], source["source_info"]
        if task == "QA":
            prompt = {"question": info["question"], "context": info["passages"]}
        elif task == "Summary":
            prompt = {"context": info}
        else:
            prompt = {
                "question": "Write an objective overview of the business that this data describes.",
                "context": json.dumps(info, ensure_ascii=False),
            }
        spans = [[label["start"], label["end"]] for label in response["labels"]]
    except (KeyError, TypeError) as error:
        unreadable = UnreadableRow(f"The RAGTruth response or its source lacks {error}.")
        unreadable.update(response)
        return unreadable
    judged = {"answer": response["response"], "label": int(bool(spans)), "spans": spans}
    return {"group": task, **response, **prompt, **judged}
