"""Adds flowjax's fields to the rows of HaluEval and RAGTruth. Their own fields are kept."""

import json
from collections.abc import Mapping
from typing import Any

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
