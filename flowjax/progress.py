"""Progress bars, on stderr."""

import sys

from tqdm import tqdm


def progress_bar(description: str, total: int | None, show: bool, unit: str = "row") -> tqdm:
    # A log file gets a line now and then, not ten a second.
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(desc=description, total=total, unit=unit, disable=not show, mininterval=interval)
