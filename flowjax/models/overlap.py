"""Keeps the device busy while the host prepares one batch and collects another."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
from jax.sharding import Mesh

Item = TypeVar("Item")
Result = TypeVar("Result")

_CPU_THREADS = 2


def is_lone_cpu(mesh: Mesh) -> bool:
    return mesh.size == 1 and mesh.devices.flat[0].platform == "cpu"


def overlapped(
    start: Callable[[Item], Result], items: Iterable[Item], mesh: Mesh
) -> Iterator[Result]:
    """What `start` dispatches for each item, in order, with the next ones already under way."""
    if not is_lone_cpu(mesh):
        # Programs that talk across devices must start in one order everywhere.
        yield from _ahead(map(start, items), 1)
        return
    # A CPU spreads only its large products over the cores. A second program fills the gaps.
    pool = ThreadPoolExecutor(_CPU_THREADS)
    try:
        futures = (pool.submit(lambda i: jax.block_until_ready(start(i)), item) for item in items)
        yield from (future.result() for future in _ahead(futures, _CPU_THREADS))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _ahead(values: Iterable[Item], count: int) -> Iterator[Item]:
    waiting: deque[Item] = deque()
    for value in values:
        waiting.append(value)
        if len(waiting) > count:
            yield waiting.popleft()
    yield from waiting
