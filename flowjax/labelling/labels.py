"""Adds a label to each row."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from flowjax.data.batching import chunks
from flowjax.data.outputs import with_label
from flowjax.data.readers import Rows, open_rows
from flowjax.data.rows import Row, RowError, Status, read_answer, read_golds, read_request
from flowjax.labelling.gold import MATCHES, Match
from flowjax.labelling.judge import Judge
from flowjax.labelling.judging import judge_all
from flowjax.progress import progress_bar

_CHUNK_ROWS = 1024


def label(rows: Rows, judge: Judge | None = None, **options: Any) -> list[dict[str, Any]]:
    """Each row with its label, in input order. `options` are those of `iter_labels`."""
    return list(iter_labels(rows, judge, **options))


def iter_labels(
    rows: Rows,
    judge: Judge | None = None,
    *,
    match: Match = "lenient",
    cache: str | os.PathLike[str] | None = None,
    progress: bool = False,
    skip: int = 0,
) -> Iterator[dict[str, Any]]:
    """Label rows by their `gold` answers, or by a `judge`, to which their text is then sent.

    A judge's verdicts are kept in the file `cache`, and are not asked for again.
    """
    source, count = open_rows(rows)
    with progress_bar("Labelling", count, progress) as bar:
        bar.update(skip)
        for chunk in chunks(islice(source, skip, None), _CHUNK_ROWS):
            if judge is None:
                yield from (with_label(row, _by_gold(row, match)) for row in chunk)
                bar.update(len(chunk))
                continue
            judge.client  # noqa: B018  (made once, here, and not by each thread)
            plans = [_plan(judge, row) for row in chunk]
            bodies = [plan for plan in plans if isinstance(plan, dict)]
            bar.update(len(plans) - len(bodies))
            verdicts = iter(judge_all(judge, bodies, Path(cache) if cache else None, bar.update))
            for row, plan in zip(chunk, plans, strict=True):
                if isinstance(plan, RowError):
                    fields = _fields(None, plan.status, "judge", str(plan))
                else:
                    value, detail, served_by, _ = next(verdicts)
                    status = Status.UNJUDGED if value is None else Status.OK
                    fields = _fields(value, status, f"judge {served_by}", detail)
                yield with_label(row, fields)


def _by_gold(row: Row, match: Match) -> dict[str, Any]:
    try:
        answer, golds = read_answer(row), read_golds(row)
        if not golds:
            raise RowError(Status.NO_GOLD, "The row has no gold answer.")
    except RowError as error:
        return _fields(None, error.status, "gold", str(error))
    return _fields(int(not MATCHES[match](answer, golds)), Status.OK, "gold", None)


def _plan(judge: Judge, row: Row) -> dict[str, Any] | RowError:
    try:
        return judge.request(read_request(row), read_answer(row), read_golds(row))
    except RowError as error:
        return error


def _fields(value: int | None, status: Status, source: str, detail: str | None) -> dict[str, Any]:
    return {
        "label": value,
        "label_status": status.value,
        "labelled_by": source,
        "label_detail": detail,
    }
