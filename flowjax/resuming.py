"""Writes a command's rows to a file, going on from where an interrupted run stopped."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from flowjax import __version__
from flowjax.data.journal import open_journal

OutputRow = dict[str, Any]


def write_resumably(
    out: Path,
    identity: Any,
    rows_after: Callable[[int], Iterable[OutputRow]],
    see: Callable[[OutputRow], object] = lambda _: None,
) -> None:
    """`identity` holds all that the rows depend on. `see` is shown every row of the output.

    Every host helps compute the rows, and the first writes.
    """
    with ExitStack() as stack:
        journal, done = None, 0
        if jax.process_index() == 0:
            journal = stack.enter_context(open_journal(out, [__version__, identity]))
            for done, row in enumerate(journal.recover(), 1):  # noqa: B007
                see(row)
        if jax.process_count() > 1:
            done = int(multihost_utils.broadcast_one_to_all(np.int32(done)))

        def seen() -> Iterator[OutputRow]:
            for row in rows_after(done):
                see(row)
                yield row

        if journal:
            journal.complete(seen())
        else:
            for _ in seen():
                pass
