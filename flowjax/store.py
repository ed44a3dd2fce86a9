"""Evidence on disk, for research and for training again without the model."""

import copy
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, overload

import numpy as np

from flowjax.data.folders import ManifestFolder
from flowjax.data.journal import append, encoded_line, whole_lines
from flowjax.data.rows import Status
from flowjax.data.writing import digest, write_json
from flowjax.extraction import Reading, Skipped
from flowjax.flow.signatures import SIGNATURES
from flowjax.recipe import Recipe

FORMAT_VERSION = 1
# The wide channels are bounded, and would be most of the store in float32.
_HALVED = ("attention", "states")

# Given the recipe, the items after the first so many.
Items = Callable[[Recipe, int], Iterable[Reading | Skipped]]


def store_folder(path: str | os.PathLike[str]) -> ManifestFolder:
    return ManifestFolder(path, "store", FORMAT_VERSION)


class SignatureStore(Sequence[Reading | Skipped]):
    """One item for each input row, in order. The evidence is memory-mapped."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        with store_folder(path).read() as (fields, payload):
            self.recipe, self.identity = _read_recipe(fields, payload), payload.name
            mapped = {
                name: np.memmap(
                    _file(payload, name), _dtype(name), "r", shape=(fields["positions"], *shape)
                )
                for name, shape in fields["channels"].items()
            }
            channels = {name: np.asarray(values) for name, values in mapped.items()}
            with (payload / "rows.jsonl").open(encoding="utf-8") as lines:
                self._items = [_item(json.loads(line), channels) for line in lines]
            if len(self._items) != fields["rows"]:
                raise ValueError(f"it has {len(self._items)} of its {fields['rows']} rows")

    @overload
    def __getitem__(self, index: int) -> Reading | Skipped: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Reading | Skipped]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)

    def subset(self, indices: Iterable[int]) -> "SignatureStore":
        """A view of some of the rows, to train or evaluate on."""
        view, chosen = copy.copy(self), list(indices)
        view._items = [self._items[index] for index in chosen]
        view.identity = digest([self.identity, chosen])
        return view

    def statuses(self) -> dict[str, int]:
        return dict(Counter(item.status.value for item in self._items))


def as_store(source: Any) -> SignatureStore | None:
    """The store that `source` is, or names."""
    if isinstance(source, str | os.PathLike) and store_folder(source).manifest.is_file():
        return SignatureStore(source)
    return source if isinstance(source, SignatureStore) else None


def write_store(
    path: str | os.PathLike[str], recipe: Callable[[], Recipe], items: Items, identity: Any = None
) -> SignatureStore:
    """With an `identity`, a write goes on where an interrupted one stopped, with its recipe."""

    def fill(payload: Path) -> dict[str, Any]:
        noted = payload / "recipe.json"
        if not noted.is_file():
            made = recipe()
            np.savez(payload / "frames.npz", **made.arrays())  # type: ignore[arg-type]
            write_json(made.fields(), noted)
        fields = json.loads(noted.read_bytes())
        writer = _Writer(payload)
        writer.write(items(_read_recipe(fields, payload), writer.rows))
        sizes = {"rows": writer.rows, "positions": writer.positions, "channels": writer.shapes}
        return fields | {"signatures": SIGNATURES} | sizes

    folder = store_folder(path)
    with folder.locked():
        folder.write(fill, identity)
        return SignatureStore(path)


class _Writer:
    """A row's line follows its arrays, so the lines say how much of the arrays counts."""

    def __init__(self, payload: Path) -> None:
        self._payload, self._shapes_file = payload, payload / "channels.json"
        self.rows = self.positions = 0
        self.shapes: dict[str, Any] = {}
        if self._shapes_file.is_file():
            self.shapes = json.loads(self._shapes_file.read_bytes())
        for record in whole_lines(payload / "rows.jsonl"):
            self._count(record)
        widths = {n: _dtype(n).itemsize * int(np.prod(shape)) for n, shape in self.shapes.items()}
        files = {_file(payload, name): width for name, width in widths.items()}
        for file in files:
            file.touch()
        if any(file.stat().st_size < self.positions * width for file, width in files.items()):
            self.rows = self.positions = 0  # a power cut kept lines and lost their arrays
            os.truncate(payload / "rows.jsonl", 0)
        for file, width in files.items():
            os.truncate(file, self.positions * width)

    def write(self, items: Iterable[Reading | Skipped]) -> None:
        with ExitStack() as stack:
            files: dict[Path, Any] = {}

            def add(path: Path, data: bytes) -> None:
                if path not in files:
                    files[path] = stack.enter_context(path.open("ab", buffering=0))
                append(files[path], data)

            add(self._payload / "rows.jsonl", b"")
            for item in items:
                record: dict[str, Any] = {"row": dict(item.row), "status": item.status}
                if isinstance(item, Skipped):
                    record |= {"detail": item.detail}
                else:
                    record |= {"start": self.positions, "offsets": item.offsets}
                    self._note_shapes(item)
                    for name, values in item.evidence.items():
                        add(_file(self._payload, name), values.astype(_dtype(name)).tobytes())
                add(self._payload / "rows.jsonl", encoded_line(record))
                self._count(record)
            for file in files.values():
                os.fsync(file.fileno())

    def _note_shapes(self, item: Reading) -> None:
        if not self.shapes:
            self.shapes = {name: values.shape[1:] for name, values in item.evidence.items()}
            write_json(self.shapes, self._shapes_file)

    def _count(self, record: dict[str, Any]) -> None:
        self.rows += 1
        self.positions += len(record["offsets"]) + 1 if "offsets" in record else 0


def _dtype(channel: str) -> np.dtype:
    return np.dtype("<f2" if channel in _HALVED else "<f4")


def _file(payload: Path, channel: str) -> Path:
    return payload / Path(f"{channel}.f{8 * _dtype(channel).itemsize}").name


def _read_recipe(fields: dict[str, Any], payload: Path) -> Recipe:
    with np.load(payload / "frames.npz", allow_pickle=False) as arrays:
        return Recipe.restore(fields, dict(arrays))


def _item(record: dict[str, Any], channels: dict[str, np.ndarray]) -> Reading | Skipped:
    if record["status"] != Status.OK:
        return Skipped(record["row"], Status(record["status"]), record["detail"])
    offsets = np.array(record["offsets"], np.int32)
    own = slice(record["start"], record["start"] + len(offsets) + 1)
    return Reading(record["row"], {name: values[own] for name, values in channels.items()}, offsets)
