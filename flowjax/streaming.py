"""Works through rows a chunk at a time: in flat memory, resumably, and within device memory."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from itertools import chain, islice, pairwise, repeat
from threading import Event, Lock
from typing import Any, TypeVar

import jax

from flowjax.data.batching import chunks
from flowjax.data.rows import Row, RowError, Status, read_request
from flowjax.language_model import LanguageModel
from flowjax.models.host_memory import release_freed_memory
from flowjax.models.overlap import is_lone_cpu, overlapped
from flowjax.models.programs import make_room_for_programs
from flowjax.progress import progress_bar

Result = TypeVar("Result")
Numbered = tuple[int, Row]
Advance = Callable[[int], Any]
Process = Callable[[Sequence[Numbered], Advance], Sequence[Result]]

_WORTH_HALVING = 192  # rows; with fewer, each pool spends most of its time draining
_LOG = logging.getLogger(__name__)


def chunk_rows() -> int:
    """A chunk is what an interruption can cost, and the decoding pool drains at its end."""
    return 512 if jax.default_backend() == "cpu" else 4096


def stream_results(
    model: LanguageModel,
    opened: tuple[Iterator[Row], int | None],
    process: Process[Result],
    refuse: Callable[[Row, RowError], Result],
    description: str,
    progress: bool,
    skip: int = 0,
    size: int | None = None,
    prepare: Callable[[Numbered], None] | None = None,
) -> Iterator[Result]:
    """What `process` makes of each row after the first `skip`, in order.

    Chunks are cut as in an unbroken run, so that not even rounding differs. As rows finish, as
    many of the next chunk go to `prepare`, which thus runs while the device is busy.
    """
    rows, count = opened
    cut = chunks(enumerate(rows), size or chunk_rows())
    # A stream of unknown length may block or fail, which must not hold back finished rows.
    pairs = pairwise(chain(cut, [[]])) if prepare and count else zip(cut, repeat([]))
    with progress_bar(description, count, progress) as bar:

        def advance(following: Iterator[Numbered], finished: int) -> None:
            bar.update(finished)
            if prepare is not None:
                for item in islice(following, finished):
                    prepare(item)

        for chunk, following in pairs:
            first, end = chunk[0][0], chunk[-1][0] + 1
            if end > skip:
                make_room_for_programs()
                release_freed_memory()
                step = partial(advance, iter(following))
                results = _within_memory(model, chunk, process, step, refuse)
                yield from results[max(0, skip - first) :]
            bar.update(end - bar.n)


def in_halves(model: LanguageModel, process: Process[Result]) -> Process[Result]:
    """On a CPU, decodes the halves of a large chunk side by side: one pool leaves cores idle."""

    def both(chunk: Sequence[Numbered], advance: Advance) -> Sequence[Result]:
        if len(chunk) < _WORTH_HALVING or model.batch_size or not is_lone_cpu(model.mesh):
            return process(chunk, advance)
        over, turn = Event(), Lock()

        def report(finished: int) -> None:
            if over.is_set():  # after an interruption, or the other half's failure
                raise CancelledError
            with turn:
                advance(finished)

        # A pool's caches are all as long as its longest row, so short prompts keep together.
        order = sorted(range(len(chunk)), key=lambda at: _prompt_length(chunk[at][1]))
        halves = [
            [chunk[at] for at in sorted(part)]
            for part in (order[: len(order) // 2], order[len(order) // 2 :])
        ]
        try:
            results = chain(*overlapped(lambda half: process(half, report), halves, model.mesh))
            found = dict(zip((number for number, _ in chain(*halves)), results, strict=True))
        finally:
            over.set()
        return [found[number] for number, _ in chunk]

    return both


def _prompt_length(row: Row) -> int:
    try:
        request = read_request(row)
    except RowError:
        return 0
    return sum(
        map(len, (request.context, request.question, *(text for _, text in request.history)))
    )


def _within_memory(
    model: LanguageModel,
    chunk: Sequence[Numbered],
    process: Process[Result],
    advance: Advance,
    refuse: Callable[[Row, RowError], Result],
) -> Sequence[Result]:
    model.decoder  # noqa: B018  (weights that do not fit are no matter of batch size)
    before = model.batch_size
    while True:
        try:
            return process(chunk, advance)
        except jax.errors.JaxRuntimeError as error:
            # Hosts must take the same steps, and only some of them may have run out.
            if "RESOURCE_EXHAUSTED" not in str(error) or jax.process_count() > 1:
                raise
        rows = min(model.batch_size or 128 * model.mesh.shape["data"], len(chunk))
        if rows == 1:
            break
        model.batch_size = rows // 2
        _LOG.warning("Out of device memory; going on with at most %d rows at once.", rows // 2)

    # Some row is too large even alone, and the others should not pay for it.
    model.batch_size, half = before, len(chunk) // 2
    if not half:
        return [refuse(chunk[0][1], RowError(Status.TOO_LONG, "The row exceeds device memory."))]
    parts = (chunk[:half], chunk[half:])
    return [r for part in parts for r in _within_memory(model, part, process, advance, refuse)]
