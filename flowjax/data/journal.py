"""An output file that a run appends to, so that the same run can go on after any interruption."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flowjax.data.rows import Row
from flowjax.data.writing import digest, json_line, sole_writer

_LOG = logging.getLogger(__name__)


class Journal:
    """Rows gather in a hidden file that is named after the run, and that then becomes `path`."""

    def __init__(self, path: Path, partial: Path) -> None:
        self._path, self._partial = path, partial

    def recover(self) -> Iterator[dict[str, Any]]:
        """The rows that are already there."""
        return whole_lines(self._partial)

    def complete(self, rows: Iterable[Row]) -> None:
        try:
            with self._partial.open("ab", buffering=0) as file:
                for row in rows:
                    append(file, encoded_line(row))
                os.fsync(file.fileno())
        except BaseException:
            if self._partial.is_file() and not self._partial.stat().st_size:
                self._partial.unlink()
            raise
        self._partial.replace(self._path)


@contextmanager
def open_journal(path: Path, identity: Any) -> Iterator[Journal]:
    """`identity` holds everything that the rows depend on."""
    path = path.resolve()
    prefix, lock = f".{path.name}.run-", path.with_name(f".{path.name}.lock")
    partial = path.with_name(prefix + digest(identity)[:16])
    with sole_writer(lock, path):
        try:
            others = [
                p for p in path.parent.iterdir() if p.name.startswith(prefix) and p != partial
            ]
            if others and not partial.exists():
                _LOG.warning(
                    "An unfinished run of %s had another input, model, detector or settings. "
                    "This one starts from the top.",
                    path.name,
                )
            yield Journal(path, partial)
            # Only now, so that a mistyped command does not cost the work of the right one.
            for other in others:
                other.unlink()
        finally:
            lock.unlink(missing_ok=True)


def whole_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The file's complete JSON lines. Once they are all read, a torn end is cut off."""
    if not path.is_file():
        return
    size = 0
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                break
            if not line.endswith(b"\n"):
                break
            size += len(line)
            yield row
    os.truncate(path, size)


def encoded_line(row: Row) -> bytes:
    # Half of a surrogate pair is written as the JSON escape that it was read from.
    return json_line(row).encode(errors="backslashreplace")


def append(file: Any, data: bytes) -> None:
    """Unbuffered, so that a kill loses nothing that was handed over. Such writes can fall short."""
    view = memoryview(data)
    while view:
        view = view[file.write(view) :]
