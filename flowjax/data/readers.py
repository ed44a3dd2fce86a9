"""Opens files, iterables, data frames and data sets as streams of rows."""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from flowjax.data.columns import (
    Columns,
    check_columns,
    folded,
    text_columns,
    with_aliases,
    with_mapped,
)
from flowjax.data.datasets import halueval_rows, is_ragtruth_response, ragtruth_row, unwrapped
from flowjax.data.formats.delimited import delimited_records, find_header
from flowjax.data.formats.jsonl import json_records
from flowjax.data.formats.parquet import MAGIC, parquet_records
from flowjax.data.rows import Row, as_row
from flowjax.errors import DataError

_OTHER_FORMATS = {b"PK\x03\x04": "a zip file or an Excel workbook", b"\x1f\x8b": "gzipped"}


class RowFile:
    """A file of rows, in any format that flowjax reads; `-` is standard input.

    `columns` maps flowjax's fields to the file's own names. RAGTruth is read from its
    `response.jsonl` or its folder.
    """

    def __init__(self, path: str | os.PathLike[str], columns: Columns | None = None) -> None:
        self.columns, self.path = dict(columns or {}), Path(path)
        check_columns(self.columns)
        self.name = "standard input" if str(path) == "-" else str(path)
        self._counts: dict[bool, int] = {}
        with self._reading():
            if (self.path / "response.jsonl").is_file():
                self.path /= "response.jsonl"
            elif str(path) == "-" or self.path.is_fifo() or self.path.is_char_device():
                self._spool()

    def __iter__(self) -> Iterator[Row]:
        return self.rows()

    def rows(self, pairs: bool = True) -> Iterator[Row]:
        """HaluEval's paired lines give two rows each, or without `pairs` one with no answer."""
        missing, number = {folded(name): name for name in self.columns.values()}, 0
        with self._reading():
            for number, record in enumerate(self._records(), 1):
                for name in record if missing else ():
                    missing.pop(folded(name), None)
                if is_ragtruth_response(record):
                    record = ragtruth_row(record, self._ragtruth_sources)
                yield from _named(record, self.columns, pairs, f"{self.name}, row {number}")
        if not number:
            raise DataError(f"{self.name} has no rows.")
        if missing:
            raise DataError(f"{self.name} has no column {next(iter(missing.values()))!r}.")

    def count(self, pairs: bool = True) -> int:
        """Reads the whole file, and so finds an unreadable one before any work is done."""
        if pairs not in self._counts:
            self._counts[pairs] = sum(1 for _ in self.rows(pairs))
        return self._counts[pairs]

    def identity(self) -> list[Any]:
        """Changes whenever the rows do."""
        digests = []
        with self._reading():
            for path in filter(Path.is_file, (self.path, self._sources_path)):
                with path.open("rb") as file:
                    digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return [digests, self.columns]

    def _records(self) -> Iterator[Row]:
        with self.path.open("rb") as file:
            start = file.read(4096)
        for magic, kind in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise DataError(f"{self.name} is {kind}; unpack it, or save it as CSV.")
        if start.startswith(MAGIC):
            return parquet_records(self.path)
        is_json = start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"{", b"["))
        suffix, known = self.path.suffix.lower(), text_columns(self.columns)
        if suffix in (".csv", ".tsv") or not (is_json or suffix in (".json", ".jsonl")):
            if header := find_header(self.path, known):
                return delimited_records(self.path, header)
            if not is_json and suffix in (".csv", ".tsv") and start.strip():
                raise DataError(
                    f"{self.name}: none of its opening lines is a header with a question, context "
                    "or answer column. Name yours with --column, as in --column answer=reply."
                )
        return (row for record in json_records(self.path) for row in unwrapped(record, known))

    @property
    def _sources_path(self) -> Path:
        return self.path.with_name("source_info.jsonl") if self.path.name else self.path

    @cached_property
    def _ragtruth_sources(self) -> dict[str, Row]:
        if not (path := self._sources_path).is_file():
            raise DataError(f"{self.name} holds RAGTruth responses, which need {path} beside them.")
        return {str(source.get("source_id")): source for source in json_records(path)}

    def _spool(self) -> None:
        """A pipe reads only once, but rows are checked and counted before they are used."""
        self._scratch = tempfile.TemporaryDirectory(prefix="flowjax-")
        piped, self.path = self.path, Path(self._scratch.name) / "piped"
        with self.path.open("wb") as copy:
            if str(piped) == "-":
                shutil.copyfileobj(sys.stdin.buffer, copy)
            else:
                with piped.open("rb") as pipe:
                    shutil.copyfileobj(pipe, copy)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            raise DataError(
                f"{self.name} is not UTF-8 text ({error.reason}); save it as UTF-8."
            ) from error
        except OSError as error:
            raise DataError(f"Cannot read {self.name}: {error.strerror or error}.") from error


Rows = RowFile | Iterable[Row] | str | os.PathLike[str]


def read_rows(rows: Rows, *, columns: Columns | None = None, pairs: bool = True) -> Iterator[Row]:
    """The rows of a path, an iterable, a data frame or a data set, with flowjax's field names."""
    if isinstance(rows, str | os.PathLike):
        rows = RowFile(rows, columns)
    if isinstance(rows, RowFile):
        return rows.rows(pairs)
    check_columns(columns := columns or {})
    records = enumerate(map(as_row, _in_memory(rows)), 1)
    return (row for at, record in records for row in _named(record, columns, pairs, f"Row {at}"))


def open_rows(rows: Rows, *, pairs: bool = True) -> tuple[Iterator[Row], int | None]:
    """The rows, and their number where it can be known."""
    if isinstance(rows, str | os.PathLike):
        rows = RowFile(rows)
    if isinstance(rows, RowFile):
        return rows.rows(pairs), rows.count(pairs)
    return read_rows(rows, pairs=pairs), len(rows) if isinstance(rows, Sized) else None


def _in_memory(rows: Any) -> Iterable[Any]:
    if isinstance(rows, Mapping):
        raise DataError(
            "Expected rows, but got one mapping; wrap a row in a list, or pick a data set's split."
        )
    if hasattr(rows, "iterrows"):  # pandas
        return rows.astype(object).where(rows.notna(), None).to_dict("records")
    if hasattr(rows, "iter_rows"):  # Polars
        return rows.iter_rows(named=True)
    if hasattr(rows, "to_batches"):  # Arrow
        return (row for batch in rows.to_batches() for row in batch.to_pylist())
    return rows


def _named(record: Row, columns: Columns, pairs: bool, where: str) -> list[Row]:
    try:
        return [
            with_aliases(r, columns) for r in halueval_rows(with_mapped(record, columns), pairs)
        ]
    except DataError as error:
        raise DataError(f"{where}: {error}") from error
