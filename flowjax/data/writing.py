"""Writes files so that an interrupted write leaves the old contents whole."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from flowjax.data.rows import Row
from flowjax.errors import DataError


@contextmanager
def replacing(path: Path) -> Iterator[IO[str]]:
    """A text file that takes the place of `path` only once it is complete."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        # Half of a surrogate pair is written as the JSON escape that it was read from.
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def json_line(row: Row) -> str:
    """Strict JSON: NaN and infinity in fields that pass through become null."""
    text = json.dumps(dict(row), ensure_ascii=False, default=_plain)
    if "NaN" in text or "Infinity" in text:
        text = json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    return text + "\n"


def write_rows(rows: Iterable[Row], path: str | os.PathLike[str]) -> None:
    """Write JSON Lines, replacing `path` only once every row is written."""
    with replacing(Path(path)) as file:
        file.writelines(map(json_line, rows))


def write_json(value: Any, path: Path) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def check_output_file(path: Path, inputs: Iterable[Path], is_own: Callable[[bytes], bool]) -> None:
    """Refuse to overwrite an input, or a file whose opening lines are not the command's own."""
    if not path.exists():
        return
    if not path.is_file():
        raise DataError(f"{path} is not a regular file; name a file to write.")
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise DataError(f"{path} is the input; name another file to write.")
    with path.open("rb") as file:
        start = file.read(512) + file.readline()
    if start and not is_own(start):
        raise DataError(f"{path} exists and is not this command's output; name another file.")


@contextmanager
def sole_writer(lock: Path, output: Path) -> Iterator[None]:
    """The operating system lets go of the lock when a process dies, so none is ever stale."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(lock, blocking=False):
            yield
    except Timeout as error:
        if Path(error.lock_file) != lock:
            raise
        raise DataError(
            f"Another run is writing {output}; wait, or name another output."
        ) from error


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_plain).encode()).hexdigest()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
