"""Adds a command's fields to an input row. A user's own field is never lost."""

from collections.abc import Collection
from typing import Any, NamedTuple

from flowjax.data.rows import Row


class Fields(NamedTuple):
    """What a command writes. Its output is known by the fields that every row of it has."""

    always: frozenset[str]
    sometimes: frozenset[str] = frozenset()

    @property
    def names(self) -> frozenset[str]:
        return self.always | self.sometimes

    def found_in(self, row: Row) -> frozenset[str]:
        return self.names if self.always <= row.keys() else frozenset()


AUDIT = Fields(
    frozenset({"status", "score", "flagged", "culprit", "flagged_spans"}),
    frozenset({"status_detail", "event_scores"}),
)
GENERATION = Fields(
    frozenset({"status", "answer_ids", "answer_model", "stop_reason", "generation"}),
    frozenset({"status_detail"}),
)
LABELLING = Fields(frozenset({"label", "label_status", "labelled_by", "label_detail"}))


def with_verdict(row: Row, fields: dict[str, Any]) -> dict[str, Any]:
    """An earlier audit's fields are replaced, and so is the status that generation gave."""
    stale = AUDIT.found_in(row) | (GENERATION.found_in(row) & AUDIT.names)
    return _merged(row, fields, stale, AUDIT.names)


def with_answer(row: Row, fields: dict[str, Any]) -> dict[str, Any]:
    """What described the old answer moves aside with it."""
    described = _named(row, "answer", "label", "spans") | LABELLING.found_in(row)
    stale = AUDIT.found_in(row) | GENERATION.found_in(row)
    return _merged(row, fields, stale, GENERATION.names | described)


def with_label(row: Row, fields: dict[str, Any]) -> dict[str, Any]:
    """An earlier label moves aside whoever gave it, and so do spans, which might contradict."""
    return _merged(row, fields, (), LABELLING.names | _named(row, "label", "spans"))


def _named(row: Row, *names: str) -> set[str]:
    return {name for name in row if str(name).strip().lower() in names}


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
