"""Signatures on disk, for research and for training again without the model."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import jax
import numpy as np

from flowjax.data.rows import Status
from flowjax.data.writing import ManifestFolder, json_line
from flowjax.extraction import Reading, Skipped
from flowjax.flow.signatures import SIGNATURES
from flowjax.recipe import Recipe

FORMAT_VERSION = 1


def store_folder(path: str | os.PathLike[str]) -> ManifestFolder:
    return ManifestFolder(path, "store", FORMAT_VERSION)


class SignatureStore(Sequence[Reading | Skipped]):
    """One item for each input row, in order. The signatures are memory-mapped."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        with store_folder(path).read() as (fields, payload):
            with np.load(payload / "frames.npz", allow_pickle=False) as arrays:
                self.recipe = Recipe.restore(fields, dict(arrays))
            shape = (fields["positions"], fields["blocks"], len(fields["signatures"]))
            file = payload / "signatures.f32"
            values = np.memmap(file, "<f4", "r", shape=shape) if shape[0] else np.zeros(shape)
            with (payload / "rows.jsonl").open(encoding="utf-8") as lines:
                self._items = [_item(json.loads(line), values) for line in lines]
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


def write_store(
    path: str | os.PathLike[str],
    recipe: Recipe,
    items: Iterator[Reading | Skipped],
    first_host_only: bool = False,
) -> dict[str, int]:
    """Stream `items` to a store, and count the rows that it holds by status."""
    statuses: Counter[str] = Counter()

    def fill(payload: Path) -> dict[str, Any]:
        np.savez(payload / "frames.npz", **recipe.arrays())  # type: ignore[arg-type]
        return recipe.fields() | {"signatures": SIGNATURES} | _write_items(payload, items, statuses)

    if not first_host_only or jax.process_index() == 0:
        store_folder(path).write(fill)
    for _ in items:  # a host that does not write must still help compute them
        pass
    return dict(statuses)


def _write_items(
    payload: Path, items: Iterable[Reading | Skipped], statuses: Counter[str]
) -> dict[str, int]:
    sizes = {"positions": 0, "blocks": 0}
    with (
        (payload / "signatures.f32").open("wb") as values,
        (payload / "rows.jsonl").open("w", encoding="utf-8", errors="backslashreplace") as lines,
    ):
        for item in items:
            record: dict[str, Any] = {"row": dict(item.row), "status": item.status}
            if isinstance(item, Skipped):
                record |= {"detail": item.detail}
            else:
                record |= {"start": sizes["positions"], "offsets": item.offsets}
                values.write(item.signatures.swapaxes(0, 1).astype("<f4").tobytes())
                sizes["positions"] += item.signatures.shape[1]
                sizes["blocks"] = len(item.signatures)
            lines.write(json_line(record))
            statuses[item.status.value] += 1
    return {"rows": statuses.total(), **sizes}


def _item(record: dict[str, Any], values: np.ndarray) -> Reading | Skipped:
    if record["status"] != Status.OK:
        return Skipped(record["row"], Status(record["status"]), record["detail"])
    offsets = np.array(record["offsets"], np.int32)
    signatures = values[record["start"] : record["start"] + len(offsets) + 1].swapaxes(0, 1)
    return Reading(record["row"], signatures, offsets)
