"""Streams rows from JSON Lines, and from HaluEval's and RAGTruth's own files."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from flowjax.data.datasets import halueval_rows, is_ragtruth_response, ragtruth_row
from flowjax.data.rows import Row, UnreadableRow, as_row
from flowjax.errors import DataError

Rows = Iterable[Row] | str | os.PathLike[str]


def read_rows(path: str | os.PathLike[str], *, pairs: bool = True) -> Iterator[Row]:
    """The rows of a file. A line that is not a JSON object becomes a row that gets a status.

    HaluEval's paired lines give two rows each, or with `pairs=False` one that has no answer.
    RAGTruth is read from its `response.jsonl` or its folder.
    """
    path = rows_file(path)
    sources = None
    for row in _records(path):
        if is_ragtruth_response(row):
            if sources is None:
                sources = _ragtruth_sources(path)
            yield ragtruth_row(row, sources)
        else:
            yield from halueval_rows(row, pairs)


def rows_file(path: str | os.PathLike[str]) -> Path:
    path = Path(path)
    return path / "response.jsonl" if (path / "response.jsonl").is_file() else path


def open_rows(rows: Rows, *, pairs: bool = True) -> tuple[Iterator[Row], int | None]:
    """The rows of a path or an iterable, and their number where it can be known."""
    if isinstance(rows, str | os.PathLike):
        # Counting first also finds an unreadable file before any work is done. A pipe reads once.
        once = Path(rows).is_fifo() or Path(rows).is_char_device()
        count = None if once else sum(1 for _ in read_rows(rows, pairs=pairs))
        return read_rows(rows, pairs=pairs), count
    if isinstance(rows, Mapping):
        raise DataError("Expected a list of rows, but got one row; wrap it in a list.")
    if hasattr(rows, "iterrows"):
        raise DataError('Iterating a data frame gives column names; pass frame.to_dict("records").')
    return map(as_row, rows), len(rows) if isinstance(rows, Sized) else None


def _records(path: Path) -> Iterator[Row]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from _parse_lines(file, path)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8.") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


def _parse_lines(lines: Iterable[str], path: Path) -> Iterator[Row]:
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    opening: list[tuple[str, Row]] = []
    for number, line in numbered:
        row = _parse_line(number, line)
        opening.append((line, row))
        if not isinstance(row, UnreadableRow):
            break
    if not opening:
        raise DataError(f"{path} has no rows.")

    first_line, first_row = opening[0]
    if first_line.strip() == "{" or first_line.lstrip().startswith("["):
        # Perhaps one JSON document, of which single lines would be fragments.
        rest = list(numbered)
        try:
            document = json.loads(
                "".join([line for line, _ in opening] + [line for _, line in rest])
            )
        except (ValueError, RecursionError) as error:
            if first_line.strip() in ("{", "["):
                raise DataError(f"{path} is neither JSON Lines nor valid JSON: {error}.") from error
            numbered = (pair for pair in rest)
        else:
            yield from map(as_row, document if isinstance(document, list) else [document])
            return
    if isinstance(opening[-1][1], UnreadableRow) and isinstance(first_row, UnreadableRow):
        raise DataError(f"{path} is not JSON Lines (one JSON object a line). {first_row.reason}")
    yield from (row for _, row in opening)
    yield from (_parse_line(number, line) for number, line in numbered)


def _parse_line(number: int, line: str) -> Row:
    try:
        # Files that were joined end to end have a byte-order mark at each seam.
        value = json.loads(line.lstrip("\ufeff").rstrip().removesuffix(","), strict=False)
        reason = "it is not an object"
    except (ValueError, RecursionError) as error:
        value, reason = None, getattr(error, "msg", str(error))
    if isinstance(value, dict):
        return value
    return UnreadableRow(f"Line {number} cannot be read: {reason}.", unreadable=line.rstrip("\n"))


def _ragtruth_sources(responses: Path) -> dict[str, Any]:
    path = responses.with_name("source_info.jsonl")
    if not path.is_file():
        raise DataError(f"{responses} holds RAGTruth responses, which need {path} beside them.")
    return {str(source.get("source_id")): source for source in _records(path)}
