"""Writes a command's rows to a file, going on from where an interrupted run stopped."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from flowjax import __version__
from flowjax.data.journal import open_journal

OutputRow = dict[str, Any]


def write_resumably(
    out: Path,
    identity: Any,
    rows_after: Callable[[int], Iterable[OutputRow]],
    see: Callable[[OutputRow], object] = lambda _: None,
    first_host: bool = True,
) -> None:
    """`identity` holds all that the rows depend on. `see` is shown every row of the output.

    Every host helps compute the rows, and the first writes.
    """
    with ExitStack() as stack:
        journal, done = None, 0
        if first_host:
            journal = stack.enter_context(open_journal(out, [__version__, identity]))
            for done, row in enumerate(journal.recover(), 1):  # noqa: B007
                see(row)

        def seen() -> Iterator[OutputRow]:
            for row in rows_after(_agreed(done)):
                see(row)
                yield row

        if journal:
            journal.complete(seen())
        else:
            for _ in seen():
                pass


def _agreed(done: int) -> int:
    """The first host's count. Labelling runs on one host, and should not wait for JAX."""
    if "jax" not in sys.modules or sys.modules["jax"].process_count() == 1:
        return done
    from jax.experimental import multihost_utils

    return int(multihost_utils.broadcast_one_to_all(done))
