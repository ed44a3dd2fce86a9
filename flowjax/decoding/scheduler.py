"""Continuous batching: rows that finish give their place in the cache to rows that wait.

Prompts are prefilled in packed lanes, shortest first: the other way round, one long row would
make every short one pay for its cache. The pool of decoding rows keeps its caches just long enough,
and has fewer places as the queue runs dry.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, UInt32

from flowjax.data.batching import LANE_TOKENS, Batch, Tokens, lane_width, packed_batches, round_up
from flowjax.decoding.loop import decode
from flowjax.decoding.sampling import Sampling
from flowjax.decoding.state import DecodeState, Rows, constrain, empty_state
from flowjax.models.blocks import KeysValues
from flowjax.models.decoder import Decoder
from flowjax.models.layout import Layout
from flowjax.models.sharding import device_memory, replicate, shard_rows, to_host

_HOST_CACHE_BYTES = 2 << 30
_HEADROOM = 24  # tokens


class Job(NamedTuple):
    """A row to continue up to `limit` tokens in all."""

    tokens: Tokens
    limit: int
    key: UInt32[np.ndarray, " 2"]
    stopped: bool = False
    overflowed: bool = False


decode_step = jax.jit(decode, static_argnames="sampling", donate_argnames="state")


@jax.jit
def prefill_step(
    model: Decoder, ids: Int[Array, "lane slot"], layout: Layout
) -> tuple[KeysValues, ...]:
    return model.run(ids, layout).cache


@partial(jax.jit, static_argnames="mesh", donate_argnames="state")
def _admit(
    state: DecodeState,
    places: Int[Array, " new"],
    rows: Rows,
    prefilled: tuple[KeysValues, ...],
    lanes: Int[Array, " new"],
    slots: Int[Array, "new slot"],
    mesh: Mesh,
) -> DecodeState:
    cache = jax.tree.map(lambda part: part[lanes[:, None], :, slots].swapaxes(1, 2), prefilled)
    new = DecodeState(rows, cache)
    return constrain(
        jax.tree.map(lambda a, b: a.at[places].set(b.astype(a.dtype), mode="drop"), state, new),
        mesh,
    )


@partial(jax.jit, static_argnames=("size", "capacity"))
def _reshape(
    model: Decoder, state: DecodeState | None, kept: Int[Array, " size"], size: int, capacity: int
) -> DecodeState:
    """A pool that starts with the `kept` rows of `state`; the other entries of `kept` are -1."""
    empty = empty_state(model, size, capacity)

    def move(blank: Array, old: Array) -> Array:
        common = tuple(
            slice(min(pair)) for pair in zip(blank.shape[1:], old.shape[1:], strict=True)
        )
        moved = blank.at[:, *common].set(old[kept][:, *common])
        return jnp.where((kept >= 0).reshape(-1, *[1] * (blank.ndim - 1)), moved, blank)

    return constrain(
        empty if state is None else jax.tree.map(move, empty, state), model.target.mesh
    )


class Scheduler:
    """Runs one list of jobs to the end. Every host takes the same decisions."""

    def __init__(
        self,
        model: Decoder,
        mesh: Mesh,
        stop_ids: Sequence[int],
        sampling: Sampling,
        max_rows: int | None,
    ) -> None:
        self._model, self._mesh, self._sampling = model, mesh, sampling
        self._stop_ids = replicate(np.array(stop_ids, np.int32), mesh)
        self._shards = mesh.shape["data"]
        on_cpu = model.target.on_cpu
        self._max_rows = max_rows or self._shards * (64 if on_cpu else 256)
        self._lane_tokens = 1024 if on_cpu else LANE_TOKENS

        self._jobs: list[Job] = []
        self._waiting: deque[tuple[Batch, list[int]]] = deque()
        self._running: dict[int, int] = {}  # place in the pool -> job
        self._state: DecodeState | None = None
        self._size = self._capacity = 0

    def run(
        self, jobs: Sequence[Job], advance: Callable[[int], object] = lambda _: None
    ) -> list[Job]:
        """The jobs with their tokens complete, in the order given."""
        self._jobs = list(jobs)
        self._enqueue(range(len(jobs)))
        while self._waiting or self._running:
            if self._waiting and len(self._running) <= self._room_before(self._waiting[0][1]):
                self._fit_pool(self._waiting[0][1])
                self._admit(*self._waiting.popleft())
                continue
            # Rows may have outgrown the memory. Those that came last wait, and are prefilled again.
            surplus = list(self._running)[self._rows_that_fit(self._capacity_with([])) :]
            self._enqueue([self._running.pop(place) for place in surplus])
            self._fit_pool([])
            if self._waiting:
                until = min(self._room_before(self._waiting[0][1]), len(self._running) - 1)
            else:
                until = max(size for size in self._pool_sizes() if size < len(self._running))
            self._state = decode_step(
                self._model, self._state, self._stop_ids, self._sampling, np.int32(until)
            )
            advance(self._collect())
        return self._jobs

    def _enqueue(self, indices: Iterable[int]) -> None:
        for capacity, group in groupby(sorted(indices, key=self._capacity_for), self._capacity_for):
            members = list(group)
            prompts = [self._jobs[index].tokens for index in members]
            # Rows come in a quarter of the pool at a time, which keeps it nearly full.
            most = max(1, self._rows_that_fit(capacity) // 4)
            switch = self._model.arch.rope_switch
            for batch in packed_batches(prompts, self._shards, most, switch, self._lane_tokens):
                self._waiting.append((batch, [members[p.sequence] for p in batch.placements]))

    def _capacity_for(self, index: int) -> int:
        # Every step reads the whole cache, so it follows the text and not the budget.
        job = self._jobs[index]
        return lane_width(min(job.limit, len(job.tokens) + _HEADROOM), halves_from=256)

    def _rows_that_fit(self, capacity: int) -> int:
        arch, mesh = self._model.arch, self._mesh
        ways = 1 if arch.kv_heads % mesh.shape["model"] else mesh.shape["model"]
        values = 2 * arch.blocks * arch.kv_heads * arch.head_dim * capacity
        row_bytes = values * self._model.cache_dtype.itemsize
        memory = device_memory()
        # Weights may take 60%, and while the pool changes shape two caches exist.
        budget = _HOST_CACHE_BYTES // self._shards if memory is None else memory // 7
        per_shard = round_up(budget * ways // row_bytes // 2 + 1, 1)
        return min(self._max_rows, self._shards * per_shard)

    def _pool_size(self, rows: int) -> int:
        return next(size for size in self._pool_sizes() if size >= rows)

    def _pool_sizes(self) -> list[int]:
        # Few rows cost about as much as one, so the small sizes are far apart.
        return [self._shards * rows for rows in (0, 1, 4, *(2**power for power in range(4, 31)))]

    def _capacity_with(self, newcomers: list[int]) -> int:
        return max(map(self._capacity_for, [*self._running.values(), *newcomers]))

    def _room_before(self, newcomers: list[int]) -> int:
        """How many rows may still be running when these come in."""
        return max(0, self._rows_that_fit(self._capacity_with(newcomers)) - len(newcomers))

    def _fit_pool(self, newcomers: list[int]) -> None:
        capacity = self._capacity_with(newcomers)
        left = len(self._running) + sum(len(members) for _, members in self._waiting)
        size = min(self._pool_size(left), self._rows_that_fit(capacity))
        size += -size % self._shards
        if (size, capacity) != (self._size, self._capacity):
            kept = np.array([*self._running, *[-1] * (size - len(self._running))], np.int32)
            self._state = _reshape(
                self._model, self._state, replicate(kept, self._mesh), size, capacity
            )
            self._running = dict(enumerate(self._running.values()))
            self._size, self._capacity = size, capacity

    def _admit(self, batch: Batch, members: list[int]) -> None:
        count = round_up(len(members), 1, 4)
        places = np.full(count, self._size, np.int32)  # out of range, so spare entries are dropped
        lanes, lengths, limits = np.zeros((3, count), np.int32)
        tokens, slots = np.zeros((2, count, self._capacity), np.int32)
        keys, flags = np.zeros((count, 2), np.uint32), np.zeros(count, bool)
        free = (place for place in range(self._size) if place not in self._running)
        for at, (index, placement) in enumerate(zip(members, batch.placements, strict=True)):
            job, place = self._jobs[index], next(free)
            self._running[place] = index
            places[at], lanes[at], keys[at] = place, placement.lane, job.key
            lengths[at], limits[at] = len(job.tokens), job.limit
            tokens[at, : lengths[at]], slots[at, : lengths[at]] = job.tokens, placement.slots

        inputs = batch.ids, Layout.from_batch(batch)
        prefilled = prefill_step(self._model, *shard_rows(inputs, self._mesh))
        rows = Rows(tokens, lengths, limits, keys, flags, flags, lengths)  # type: ignore[arg-type]
        places, rows, lanes, slots = replicate((places, rows, lanes, slots), self._mesh)
        self._state = _admit(self._state, places, rows, prefilled, lanes, slots, self._mesh)

    def _collect(self) -> int:
        """Take out the rows that cannot go on, and count those that are complete."""
        assert self._state is not None
        rows = to_host(self._state.rows)
        runnable, unfinished = rows.runnable(self._model.arch.rope_switch), rows.unfinished
        for place, index in self._running.items():
            self._jobs[index] = self._jobs[index]._replace(
                tokens=rows.tokens[place, : rows.lengths[place]].copy(),
                stopped=bool(rows.stopped[place]),
                overflowed=bool(rows.overflowed[place]),
            )
        halted = {at: self._running.pop(at) for at in list(self._running) if not runnable[at]}
        crossed = [index for place, index in halted.items() if unfinished[place]]
        self._enqueue(crossed)
        return len(halted) - len(crossed)
