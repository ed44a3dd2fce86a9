"""A row's label, and the spans of its answer that are hallucinated."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from flowjax.data.rows import Row, field, list_field, read_answer
from flowjax.errors import DataError

_SPELLINGS = dict.fromkeys(["1", "1.0", "yes", "true"], 1) | dict.fromkeys(
    ["0", "0.0", "no", "false"], 0
)


class Label(NamedTuple):
    value: int  # 1 = hallucinated
    spans: tuple[tuple[int, int], ...] | None  # None where only the whole answer was judged


def read_label(row: Row) -> Label | None:
    """None for an unlabelled row. Spans with no label imply one."""
    given, spans = field(row, "label"), list_field(row, "spans")
    spelling = "" if given is None else str(given).strip().lower()
    if not spelling and spans is None:
        return None
    if spelling and spelling not in _SPELLINGS:
        raise DataError(f"label is {given!r}; use 1/0, yes/no or true/false (1 = hallucinated).")
    if spans is not None and not isinstance(spans, list | tuple):
        raise DataError(f"spans is {spans!r}; use a list of [start, end].")
    checked = tuple(_span(span, len(read_answer(row))) for span in spans or ())
    value = _SPELLINGS[spelling] if spelling else int(bool(checked))
    if checked and not value:
        raise DataError("label is 0, but the row has hallucinated spans.")
    known = spans is not None and (checked or not value)
    return Label(value, checked if known else None)


def covered(spans: Iterable[tuple[int, int]], ranges: Int[np.ndarray, "range 2"]) -> np.ndarray:
    """Whether each range of characters, such as a token's, overlaps a span."""
    marked = np.zeros(len(ranges), bool)
    for start, end in spans:
        marked |= (ranges[:, 0] < end) & (start < ranges[:, 1])
    return marked


def _span(span: Any, length: int) -> tuple[int, int]:
    match [span.get("start"), span.get("end")] if isinstance(span, Mapping) else span:
        case [int(start), int(end)] if 0 <= start < end <= length:
            return start, end
    raise DataError(f"span {span!r} is not [start, end] within the answer's {length} characters.")
