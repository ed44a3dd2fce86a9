"""What the page shows of each output row."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from flowjax.data.labels import read_label
from flowjax.data.outputs import AUDIT, REPAIR
from flowjax.data.rows import Row, RowError, field, is_blank, read_answer, read_request
from flowjax.errors import DataError


class Entry(NamedTuple):
    """The few facts about a row that totals, sorting and filters need."""

    status: str
    score: float | None
    flagged: bool
    group: str | None
    unfamiliar: bool
    action: str | None  # of a repair
    # The detector never judges its own repairs, so these two are about the first answer.
    first_score: float | None
    first_label: int | None
    culprit_block: int | None
    culprit_place: float | None  # as a share of the answer's characters


def read_entry(row: Row) -> Entry:
    if not AUDIT.found_in(row):
        raise DataError(
            "it has no verdict. A report needs the output of audit, refine or generate --self-check"
        )
    scored, group = row["status"] == "ok", field(row, "group")
    action = row["repair"]["action"] if REPAIR.found_in(row) else None
    replaced, culprit = action == "replaced", row["culprit"]
    first_score = row["original_score" if replaced else "score"]
    return Entry(
        str(row["status"]),
        _probability(row["score"]) if scored else None,
        bool(row["flagged"]),
        None if is_blank(group) else str(group),
        bool(row.get("out_of_distribution")),
        action,
        _probability(first_score) if scored else None,
        _label({"label": row.get("original_label")} if replaced else row),
        int(culprit["block"]) if scored else None,
        culprit["start"] / len(read_answer(row)) if scored else None,
    )


def details(row: Row, prompt_limit: int) -> dict[str, Any]:
    """The row's text and spans. A long prompt is cut; an answer that was scored never is."""

    def cut(text: str) -> str:
        rest = len(text) - prompt_limit
        return text if rest <= 0 else f"{text[:prompt_limit]}… ({rest:,} more characters)"

    shown = {"id": _text(field(row, "id")), "label": _label(row), "why": row.get("status_detail")}
    with suppress(RowError):
        request = read_request(row)
        turns = [f"{role}: {text}" for role, text in request.history]
        shown["question"] = cut(request.question)
        shown["context"] = cut("\n\n".join([*turns, request.context]).strip())
    with suppress(RowError):
        shown["answer"] = read_answer(row) if row["status"] == "ok" else cut(read_answer(row))
    if "unreadable" in row:
        shown["answer"] = cut(_text(row["unreadable"]))
    shown["spans"] = [[s["start"], s["end"], s["score"]] for s in row["flagged_spans"]]
    if REPAIR.found_in(row):
        shown |= {
            "repair": row["repair"],
            "before": [row["original_answer"], row["original_score"]],
        }
    return shown | {"culprit": row["culprit"], "grid": row.get("event_scores")}


def _probability(score: Any) -> float:
    if not 0 <= score <= 1:
        raise DataError(f"its score is {score}, which is not between 0 and 1")
    return float(score)


def _label(row: Row) -> int | None:
    """An audit passes any label through, so one that cannot be read counts as none."""
    with suppress(DataError, RowError):
        if label := read_label(row):
            return label.value
    return None


def _text(value: Any) -> str:
    return (
        "" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)
    )
