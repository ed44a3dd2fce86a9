"""Writes files and folders so that an interrupted write leaves the old contents whole."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from flowjax.data.outputs import Fields
from flowjax.data.rows import Row
from flowjax.errors import DataError, DetectorError

_PAYLOAD = re.compile(r"arrays-[0-9a-f]{12}")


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


def check_output_file(path: Path, source: Path, fields: Fields) -> None:
    """Refuse to overwrite the input, or a file whose rows lack the command's own `fields`."""
    if not path.exists():
        return
    if not path.is_file():
        raise DataError(f"{path} is not a regular file; name a file to write.")
    if source.exists() and path.samefile(source):
        raise DataError(f"{path} is the input; name another file to write.")
    with path.open("rb") as file:
        first = file.readline()
    if first and not all(f'"{name}": '.encode() in first for name in fields.always):
        raise DataError(f"{path} exists and is not this command's output; name another file.")


class ManifestFolder:
    """A folder whose manifest names its payload, so that one rename switches old for new."""

    def __init__(self, path: str | os.PathLike[str], kind: str, version: int) -> None:
        self.path, self.kind, self.version = Path(path), kind, version
        self.manifest = self.path / f"{kind}.json"

    def check_writable(self) -> None:
        """Refuse a path that holds anything but such a folder, or the remains of a failed write."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise DataError(f"Cannot write {self.path}: {nearest} is not a writable folder.")
        if self.manifest.is_file() and b'"format_version"' in self.manifest.read_bytes():
            return
        for entry in self.path.glob("[!.]*"):
            if not _PAYLOAD.fullmatch(entry.name):
                raise DataError(f"{self.path} is not empty and holds no {self.kind}; name another.")

    def write(self, fill: Callable[[Path], dict[str, Any]]) -> None:
        """`fill` writes the payload into the folder that it is given, and returns the manifest."""
        self.check_writable()
        self.path.mkdir(parents=True, exist_ok=True)
        payload = self.path.absolute() / f"arrays-{uuid.uuid4().hex[:12]}"
        with FileLock(self.path / ".lock"):
            try:
                payload.mkdir()
                fields = {"format_version": self.version, "arrays": payload.name, **fill(payload)}
                text = json.dumps(fields, indent=2, ensure_ascii=False) + "\n"
            except BaseException:
                shutil.rmtree(payload, ignore_errors=True)
                raise
            with replacing(self.manifest) as file:
                file.write(text)
            for entry in self.path.iterdir():
                if _PAYLOAD.fullmatch(entry.name) and entry.name != payload.name:
                    shutil.rmtree(entry)

    @contextmanager
    def read(self) -> Iterator[tuple[dict[str, Any], Path]]:
        """The manifest and the payload's folder. Faults while reading them are named as damage."""
        if not self.manifest.is_file():
            raise DetectorError(
                f"{self.path} holds no {self.kind}: it has no {self.manifest.name}."
            )
        try:
            fields = json.loads(self.manifest.read_bytes())
            if fields["format_version"] != self.version:
                raise DetectorError(
                    f"{self.path} has format version {fields['format_version']}, and this flowjax "
                    f"reads version {self.version}. Upgrade flowjax."
                )
            if not _PAYLOAD.fullmatch(fields["arrays"]):
                raise ValueError("its arrays lie outside the folder")
            yield fields, self.path.absolute() / fields["arrays"]
        except DetectorError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise DetectorError(f"The {self.kind} in {self.path} is damaged: {error!r}") from error


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
