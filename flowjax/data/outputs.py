"""Adds a command's fields to an input row. A user's own field is never lost."""

from collections.abc import Collection
from typing import Any

from flowjax.data.rows import Row

_STATUS = {"status", "status_detail"}
_AUDIT = _STATUS | {"score", "flagged", "culprit", "flagged_spans", "event_scores"}
_GENERATION = _STATUS | {"answer_ids", "answer_model", "stop_reason", "generation"}


def with_verdict(row: Row, fields: dict[str, Any]) -> dict[str, Any]:
    """An earlier audit's fields are replaced."""
    stale = _written_by_flowjax(row) & _AUDIT
    return _merged(row, fields, stale, displaced=_AUDIT)


def with_answer(row: Row, fields: dict[str, Any]) -> dict[str, Any]:
    """What described the old answer moves aside with it."""
    described = {name for name in row if str(name).strip().lower() in ("answer", "label", "spans")}
    return _merged(row, fields, _written_by_flowjax(row), displaced=_GENERATION | described)


def _written_by_flowjax(row: Row) -> set[str]:
    audited = _AUDIT if {"status", "score", "flagged", "culprit"} <= row.keys() else set()
    generated = _GENERATION if {"status", "answer_model", "stop_reason"} <= row.keys() else set()
    return audited | generated


def _merged(
    row: Row, fields: dict[str, Any], stale: Collection[str], displaced: Collection[str]
) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for name, value in row.items():
        if name in stale:
            continue
        if name in displaced:
            while name in row or name in kept:
                name = f"original_{name}"
        kept[name] = value
    return kept | fields
