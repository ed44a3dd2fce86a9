"""JSON Lines, and JSON documents."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from flowjax.data.rows import Row, Status, UnreadableRow, as_row
from flowjax.errors import DataError

MAX_ROW_CHARACTERS = 64 << 20
MAX_NESTING = 100
# A larger list is streamed, by a parser that is slower, and strict about NaN.
_STREAMED_BYTES = 8 << 20

Numbered = tuple[int, str | None]  # None stands for a line that is too long


def json_records(path: Path) -> Iterator[Row]:
    """A line that is not a JSON object becomes a row that gets a status."""
    with path.open(encoding="utf-8-sig") as file:
        start = file.read(4096).lstrip()
        file.seek(0)
        if re.match(r"\[\s*\{", start) and path.stat().st_size > _STREAMED_BYTES:
            yield from _streamed_list(path)
        elif (rows := _document(file, start, path)) is not None:
            yield from rows
        else:
            file.seek(0)
            yield from _line_records(_lines(file), path)


def _document(file: IO[str], start: str, path: Path) -> list[Row] | None:
    """The rows of one JSON document, of which single lines would be fragments."""
    first_line = start.partition("\n")[0].strip()
    if not (
        first_line == "{" or first_line.startswith("[") or re.fullmatch(r'\{".*[\[{]', first_line)
    ):
        return None
    try:
        document = json.load(file, strict=False)
    except UnicodeDecodeError:
        raise
    except (ValueError, RecursionError) as error:
        if first_line in ("{", "["):
            raise DataError(f"{path} is neither JSON Lines nor valid JSON: {error}.") from error
        return None
    return list(map(_shallow_row, document if isinstance(document, list) else [document]))


def _streamed_list(path: Path) -> Iterator[Row]:
    import ijson

    with path.open("rb") as file:
        file.seek(file.read(4096).index(b"["))
        try:
            yield from map(_shallow_row, ijson.items(file, "item", use_float=True))
        except ijson.JSONError as error:
            raise DataError(f"{path} is not valid JSON: {error}") from error


def _lines(file: IO[str]) -> Iterator[Numbered]:
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) <= MAX_ROW_CHARACTERS:
            if line.strip():
                yield number, line
            continue
        while line and not line.endswith("\n"):
            line = file.readline(MAX_ROW_CHARACTERS)
        yield number, None


def _line_records(lines: Iterator[Numbered], path: Path) -> Iterator[Row]:
    rows = (_parse_line(*line) for line in lines)
    unreadable: list[UnreadableRow] = []
    for row in rows:
        if not isinstance(row, UnreadableRow):
            yield from chain(unreadable, [row], rows)
            return
        unreadable.append(row)
    if unreadable:
        raise DataError(f"{path} is not JSON Lines (one object a line). {unreadable[0].reason}")


def _parse_line(number: int, line: str | None) -> Row:
    if line is None:
        reason = f"Line {number} has more than {MAX_ROW_CHARACTERS} characters."
        return UnreadableRow(reason, Status.TOO_LONG, line=number)
    try:
        # Files that were joined end to end have a byte-order mark at each seam.
        value = json.loads(line.lstrip("\ufeff").rstrip().removesuffix(","), strict=False)
        deep = line.count("[") + line.count("{") > MAX_NESTING and _too_deep(value)
        reason = f"it nests deeper than {MAX_NESTING}" if deep else "it is not an object"
        if isinstance(value, dict) and not deep:
            return value
    except RecursionError:
        reason = f"it nests deeper than {MAX_NESTING}"
    except ValueError as error:
        reason = getattr(error, "msg", str(error))
    return UnreadableRow(f"Line {number} cannot be read: {reason}.", unreadable=line.rstrip("\n"))


def _shallow_row(value: Any) -> Row:
    if _too_deep(value):
        return UnreadableRow(f"The row nests deeper than {MAX_NESTING}.")
    return as_row(value)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = [part for part in level if isinstance(part, dict | list)]
        if not nested:
            return False
        level = [x for part in nested for x in (part.values() if isinstance(part, dict) else part)]
    return True
