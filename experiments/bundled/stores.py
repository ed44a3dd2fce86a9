"""The stores that `capture` wrote, as the other steps read them."""

import argparse
from collections.abc import Callable
from pathlib import Path

from experiments.bundled.sets import Row
from flowjax.store import SignatureStore, store_folder


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("data", type=Path, help="the folder of public data sets")
    made.add_argument("--work", type=Path, required=True, help="where the stores are kept")
    return made


def open_stores(work: Path, wanted: Callable[[Row], bool] = lambda _: True) -> list[SignatureStore]:
    """Own answers come first, since repair is tuned on the first rows that have gold answers."""
    names = ["qa-validation", "qa-test", *sorted(path.name for path in work.glob("qa-train-*"))]
    folders = (work / name for name in [*names, "ragtruth", "closed-book", "general"])
    stores = (SignatureStore(path) for path in folders if store_folder(path).manifest.is_file())
    return [
        store.subset(at for at, item in enumerate(store) if _counts(item.row) and wanted(item.row))
        for store in stores
    ]


def _counts(row: Row) -> bool:
    """Rivals are for training alone; held-out figures are about the answers that users get."""
    return row["split"] == "train" or not row.get("rival")
