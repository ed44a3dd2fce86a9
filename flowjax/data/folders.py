"""Folders that an interrupted write leaves whole: detectors and stores."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from flowjax.data.writing import digest, sole_writer, write_json
from flowjax.errors import DataError, DetectorError

_PAYLOAD = re.compile(r"arrays-[0-9a-f]{12}")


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

    def locked(self) -> AbstractContextManager[None]:
        self.check_writable()
        return sole_writer(self.path / ".lock", self.path)

    def write(self, fill: Callable[[Path], dict[str, Any]], identity: Any = None) -> None:
        """`fill` writes the payload into the folder that it is given, and returns the manifest.

        A write with an `identity` finds what an interrupted one with the same identity left,
        and is not repeated once it is complete. The caller holds the lock.
        """
        name = uuid.uuid4().hex if identity is None else digest(identity)
        payload = self.path.absolute() / f"arrays-{name[:12]}"
        if (
            self.manifest.is_file()
            and payload.is_dir()
            and payload.name in self.manifest.read_text("utf-8")
        ):
            return
        try:
            payload.mkdir(parents=True, exist_ok=True)
            fields = {"format_version": self.version, "arrays": payload.name, **fill(payload)}
        except BaseException:
            if identity is None:
                shutil.rmtree(payload, ignore_errors=True)
            raise
        write_json(fields, self.manifest)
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
