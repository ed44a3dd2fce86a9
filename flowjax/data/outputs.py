"""Adds a command's fields to an input row. A user's own field is never lost."""

import json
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

    def wrote(self, start: bytes) -> bool:
        """Whether a file that starts so is this command's output, and not a later command's."""
        try:
            row = json.loads(start.partition(b"\n")[0])
        except (ValueError, RecursionError):
            return False
        return isinstance(row, dict) and next(reversed(row), None) in self.found_in(row)


AUDIT = Fields(
    frozenset({"status", "score", "flagged", "culprit", "flagged_spans"}),
    frozenset({"status_detail", "flag_threshold", "out_of_distribution", "event_scores"}),
)
GENERATION = Fields(
    frozenset({"status", "answer_ids", "answer_model", "stop_reason", "generation"}),
    frozenset({"status_detail"}),
)
LABELLING = Fields(frozenset({"label", "label_status", "labelled_by", "label_detail"}))
REPAIR = Fields(frozenset({"repair", "original_answer", "original_score"}))


def written_by_flowjax(row: Row) -> bool:
    return any(fields.found_in(row) for fields in (AUDIT, GENERATION, LABELLING))


def with_verdict(row: Row, fields: dict[str, Any]) -> dict[str, Any]:
    """An earlier audit's fields are replaced, and so is the status that generation gave."""
    stale = AUDIT.found_in(row) | (GENERATION.found_in(row) & AUDIT.names)
    return set_aside(_without(row, stale), AUDIT.names) | fields


def with_answer(row: Row, fields: dict[str, Any]) -> dict[str, Any]:
    """What described the old answer moves aside with it."""
    described = _named(row, "answer", "label", "spans") | LABELLING.found_in(row)
    stale = AUDIT.found_in(row) | GENERATION.found_in(row)
    if REPAIR.found_in(row):
        stale |= {"repair", "original_score"}
    return set_aside(_without(row, stale), described | GENERATION.names) | fields


def with_label(row: Row, fields: dict[str, Any]) -> dict[str, Any]:
    """An earlier label moves aside whoever gave it, and so do spans, which might contradict."""
    return set_aside(row, LABELLING.names | _named(row, "label", "spans")) | fields


def with_repair(
    audited: Row, original: str | None, new: dict[str, Any] | None, account: dict[str, Any]
) -> dict[str, Any]:
    """`new` holds the fields of the answer that replaces the `original`, if one does."""
    # These names must mean this repair's, so earlier holders move first.
    labels = ["original_label", "original_spans"] if new else []
    row = set_aside(audited, [*REPAIR.names, *labels])
    fields = {"original_answer": original, "original_score": audited["score"], "repair": account}
    if new is None:
        return row | ({} if _named(row, "answer") else {"answer": original}) | fields
    stale = AUDIT.names | GENERATION.found_in(row) | _named(row, "answer")
    described = _named(row, "label", "spans") | LABELLING.found_in(row) | GENERATION.names
    return set_aside(_without(row, stale), described) | new | fields


def set_aside(row: Row, names: Collection[str]) -> dict[str, Any]:
    """The row with these fields renamed `original_<name>`."""
    kept: dict[str, Any] = {}
    for name, value in row.items():
        if name in names:
            while name in row or name in kept:
                name = f"original_{name}"
        kept[name] = value
    return kept


def _named(row: Row, *names: str) -> set[str]:
    return {name for name in row if str(name).strip().lower() in names}


def _without(row: Row, names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in names}
