"""Continuous batching: rows that finish give their place in the cache to rows that wait.

Prompts are prefilled in packed lanes, shortest first: the other way round, one long row would
make every short one pay for its cache. The pool of decoding rows keeps its caches just long enough,
and has fewer places as the queue runs dry.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from flowjax.data.batching import (
    Batch,
    chunks,
    lane_width,
    round_up,
)
from flowjax.data.packing import LanePlan, packed_batches
from flowjax.decoding.loop import decode
from flowjax.decoding.pool import Cache, Job, Pool, Prefix
from flowjax.decoding.riders import Rider
from flowjax.decoding.sampling import Sampling
from flowjax.models.decoder import Decoder
from flowjax.models.layout import Layout
from flowjax.models.sharding import device_memory, replicate, shard_rows

_HOST_CACHE_BYTES = 2 << 30
_HEADROOM = 24  # tokens


class Arrival(NamedTuple):
    """Rows that enter the pool together. `cache` is not called until there is room."""

    jobs: list[Job]
    prefixes: list[Prefix]
    cache: Callable[[], Cache]


decode_step = jax.jit(decode, static_argnames="sampling", donate_argnames="state")


@jax.jit
def prefill_step(model: Decoder, ids: Int[Array, "lane slot"], layout: Layout) -> Cache:
    return model.run(ids, layout).cache


class Scheduler:
    """Runs jobs to their end. Every host takes the same decisions."""

    def __init__(
        self,
        model: Decoder,
        mesh: Mesh,
        stop_ids: Sequence[int],
        sampling: Sampling,
        max_rows: int | None,
        riders: Sequence[Rider] = (),
    ) -> None:
        self._model, self._mesh, self._sampling = model, mesh, sampling
        self._stop_ids = replicate(np.array(stop_ids, np.int32), mesh)
        self._riders = replicate(tuple(riders), mesh)
        self._shards = mesh.shape["data"]
        on_cpu = model.target.on_cpu
        self._max_rows = max_rows or self._shards * (64 if on_cpu else 256)
        self._lanes = LanePlan((1024,)) if on_cpu else LanePlan()
        self._waiting: deque[Arrival] = deque()
        self.pool = Pool(model, mesh)

    def run(
        self, jobs: Sequence[Job], advance: Callable[[int], object] = lambda _: None
    ) -> list[Job]:
        """The jobs with their tokens complete, in the order given."""
        done = list(jobs)
        for finished in self.rounds(self.prefills(j._replace(tag=i) for i, j in enumerate(jobs))):
            for job, _ in finished:
                done[job.tag] = job._replace(tag=jobs[job.tag].tag)
            advance(len(finished))
        return done

    def rounds(
        self, arrivals: Iterable[Arrival], most_steps: int = 2**30
    ) -> Iterator[list[tuple[Job, Prefix]]]:
        """The rows that each spell of decoding finishes, while they still lie in the pool."""
        pool, source = self.pool, iter(arrivals)
        while True:
            while self._queued() < self._max_rows and (arrival := next(source, None)):
                self._waiting.append(arrival)
            if not (self._waiting or pool.jobs):
                return
            if self._waiting and len(pool.jobs) <= self._room_before(self._waiting[0].jobs):
                self._fit_pool(self._waiting[0].jobs)
                jobs, prefixes, cache = self._waiting.popleft()
                pool.admit(jobs, cache(), prefixes)
                continue
            # Rows may have outgrown the memory. Those that came last wait, and are prefilled again.
            surplus = list(pool.jobs)[self._rows_that_fit(self._capacity_with([])) :]
            self._waiting += self.prefills(job for job, _ in pool.remove(surplus))
            self._fit_pool([])
            if self._waiting:
                until = min(self._room_before(self._waiting[0].jobs), len(pool.jobs) - 1)
            else:
                until = max(size for size in self._pool_sizes() if size < len(pool.jobs))
            pool.state = decode_step(
                self._model,
                pool.state,
                self._stop_ids,
                self._sampling,
                np.int32(until),
                self._riders,
                np.int32(most_steps),
            )
            halted = pool.remove(pool.halted())
            self._waiting += self.prefills(job for job, _ in halted if _crossed_switch(job))
            yield [(job, prefix) for job, prefix in halted if not _crossed_switch(job)]

    def prefills(self, jobs: Iterable[Job]) -> Iterator[Arrival]:
        """Arrivals for jobs that have no cache yet."""
        switch = self._model.arch.rope_switch
        for capacity, group in groupby(sorted(jobs, key=_capacity_for), _capacity_for):
            members = list(group)
            prompts, most = [job.tokens for job in members], self._most_arrivals(capacity)
            for batch in packed_batches(prompts, self._shards, most, switch, self._lanes):
                yield Arrival(
                    [members[placement.sequence] for placement in batch.placements],
                    [Prefix(lane, slots, len(slots)) for _, lane, slots in batch.placements],
                    partial(self._prefill, batch),
                )

    def fork(self, jobs: list[Job], prefixes: list[Prefix], cache: Cache) -> Iterator[Arrival]:
        """Arrivals for jobs that start from rows of this cache."""
        most = self._most_arrivals(max(map(_capacity_for, jobs)))
        for some, theirs in zip(chunks(jobs, most), chunks(prefixes, most), strict=True):
            yield Arrival(some, theirs, lambda: cache)

    def put_first(self, arrivals: Iterable[Arrival]) -> None:
        """Forks go to the front, so that the caches that they wait with are soon let go."""
        self._waiting.extendleft(arrivals)

    def _prefill(self, batch: Batch) -> Cache:
        inputs = batch.ids, Layout.from_batch(batch)
        return prefill_step(self._model, *shard_rows(inputs, self._mesh))

    def _queued(self) -> int:
        return sum(len(arrival.jobs) for arrival in self._waiting)

    def _most_arrivals(self, capacity: int) -> int:
        # Rows come in a quarter of the pool at a time, which keeps it nearly full.
        return max(1, self._rows_that_fit(capacity) // 4)

    def _rows_that_fit(self, capacity: int) -> int:
        arch, mesh = self._model.arch, self._mesh
        ways = 1 if arch.kv_heads % mesh.shape["model"] else mesh.shape["model"]
        values = 2 * arch.blocks * arch.kv_heads * arch.head_dim * capacity
        row_bytes = values * self._model.cache_dtype.itemsize
        memory = device_memory()
        # Weights may take 60%, and while the pool changes shape two caches may exist.
        budget = _HOST_CACHE_BYTES // self._shards if memory is None else memory // 7
        per_shard = round_up(budget * ways // row_bytes // 2 + 1, 1)
        return min(self._max_rows, self._shards * per_shard)

    def _same_rows(self, capacity: int, other: int) -> bool:
        return self._rows_that_fit(capacity) == self._rows_that_fit(other)

    def _pool_sizes(self) -> list[int]:
        # Few rows cost about as much as one, so the small sizes are far apart.
        return [self._shards * rows for rows in (0, 1, 4, *(2**power for power in range(4, 31)))]

    def _capacity_with(self, newcomers: list[Job]) -> int:
        lengths = self.pool.lengths
        running = [_capacity_for(job, lengths[place]) for place, job in self.pool.jobs.items()]
        return max([*running, *map(_capacity_for, newcomers)])

    def _room_before(self, newcomers: list[Job]) -> int:
        """How many rows may still be running when these come in."""
        return max(0, self._rows_that_fit(self._capacity_with(newcomers)) - len(newcomers))

    def _fit_pool(self, newcomers: list[Job]) -> None:
        capacity, left = self._capacity_with(newcomers), len(self.pool.jobs) + self._queued()
        held = self.pool.capacity
        # While rows keep coming, a slightly shorter cache is not worth the copy.
        if self._waiting and capacity < held < 2 * capacity and self._same_rows(capacity, held):
            capacity = held
        size = next(size for size in self._pool_sizes() if size >= left)
        size = min(size, self._rows_that_fit(capacity))
        example = next(iter(newcomers or self.pool.jobs.values()))
        self.pool.reshape(size + -size % self._shards, capacity, example.notes)


def _capacity_for(job: Job, length: int | None = None) -> int:
    # Every step reads the whole cache, so it follows the text and not the budget.
    return lane_width(min(job.limit, (length or len(job.tokens)) + _HEADROOM), halves_from=256)


def _crossed_switch(halted: Job) -> bool:
    """A row that halts with tokens to go has crossed LongRoPE's switch, and needs a prefill."""
    return not (halted.stopped or halted.overflowed) and len(halted.tokens) < halted.limit
