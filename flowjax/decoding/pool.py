"""The rows that are decoding: their places in one cache, which changes shape as they need."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int, UInt32

from flowjax.data.batching import Tokens, round_up
from flowjax.decoding.state import DecodeState, Rows, empty_rows, empty_state, pinned
from flowjax.models.blocks import KeysValues
from flowjax.models.decoder import Decoder
from flowjax.models.host_memory import release_freed_memory
from flowjax.models.sharding import replicate, to_host

Cache = tuple[KeysValues, ...]


class Job(NamedTuple):
    """A row to continue up to `limit` tokens in all."""

    tokens: Tokens
    limit: int
    key: UInt32[np.ndarray, " 2"]
    tag: Any = None  # the caller's own
    notes: tuple[Any, ...] = ()  # for each rider, this row's
    stopped: bool = False
    overflowed: bool = False


class Prefix(NamedTuple):
    """Where a row's keys and values lie in some cache."""

    lane: int
    slots: Tokens
    prefilled: int  # the length that fixed their RoPE table


class Pool:
    def __init__(self, model: Decoder, mesh: Mesh) -> None:
        self._model, self._mesh = model, mesh
        self.jobs: dict[int, Job] = {}  # by place, as each was admitted
        self.lengths: dict[int, int] = {}
        self.state: DecodeState = None  # type: ignore[assignment]  # until the first `reshape`
        self.size = self.capacity = 0

    def reshape(self, size: int, capacity: int, notes: tuple[Any, ...]) -> None:
        """`notes` are any one row's, for their shapes."""
        if (size, capacity) == (self.size, self.capacity):
            return
        kept = np.array([*self.jobs, *[-1] * (size - len(self.jobs))], np.int32)
        kept, notes = replicate((kept, notes), self._mesh)
        old = self.state and (self.state.rows, self.state.notes)
        blocks = list(self.state.cache if self.state else [None] * self._model.arch.blocks)
        rows, notes = _moved_rows(old, notes, kept, capacity, self._mesh)
        self.state = DecodeState(rows, (), notes)  # so that each old block is freed once moved
        for index in range(len(blocks)):
            blocks[index] = _moved_block(self._model, blocks[index], kept, capacity)
        self.state = DecodeState(rows, tuple(blocks), notes)
        if self._model.target.on_cpu:
            jax.block_until_ready(self.state)
            release_freed_memory()
        self.lengths = dict(enumerate(self.lengths[place] for place in self.jobs))
        self.jobs = dict(enumerate(self.jobs.values()))
        self.size, self.capacity = size, capacity

    def admit(self, jobs: Sequence[Job], cache: Cache, prefixes: Sequence[Prefix]) -> None:
        count = round_up(len(jobs), 1)
        free = [place for place in range(self.size) if place not in self.jobs][: len(jobs)]
        self.jobs |= dict(zip(free, jobs, strict=True))
        self.lengths |= {place: len(self.jobs[place].tokens) for place in free}
        # Out of range, so the entries that only fill up the shape are dropped.
        places = np.array(free + [self.size] * (count - len(jobs)), np.int32)
        jobs, prefixes = filled_to(count, jobs), filled_to(count, prefixes)
        notes = jax.tree.map(lambda *parts: np.stack(parts), *(job.notes for job in jobs))
        new = job_rows(jobs, prefixes, self.capacity), notes
        indices = _indices(prefixes, self.capacity)
        places, new, indices = replicate((places, new, indices), self._mesh)
        rows, notes = _put((self.state.rows, self.state.notes), new, places, self._mesh, 1)
        blocks = (
            _put(old, _gather(source, *indices), places, self._mesh, 2)
            for old, source in zip(self.state.cache, cache, strict=True)
        )
        self.state = DecodeState(rows, tuple(blocks), notes)

    def halted(self) -> list[int]:
        """The places of the rows that cannot go on as they are."""
        rows = to_host(self.state.rows)
        self.lengths = {place: int(rows.lengths[place]) for place in self.jobs}
        runnable = rows.runnable(self._model.arch.rope_switch)
        return [place for place in self.jobs if not runnable[place]]

    def peek(self, places: Sequence[int]) -> list[tuple[Job, Prefix]]:
        """These rows as they now stand. Each prefix holds until the pool next changes."""
        if not places:
            return []
        chosen = np.array(filled_to(round_up(len(places), 1, 4), places), np.int32)
        rows, notes = to_host(
            _take((self.state.rows, self.state.notes), replicate(chosen, self._mesh))
        )

        def row(at: int, place: int) -> tuple[Job, Prefix]:
            job = self.jobs[place]._replace(
                tokens=rows.tokens[at, : rows.lengths[at]].copy(),
                notes=jax.tree.map(lambda part: part[at].copy(), notes),
                stopped=bool(rows.stopped[at]),
                overflowed=bool(rows.overflowed[at]),
            )
            return job, Prefix(place, np.arange(len(job.tokens)), int(rows.prefilled[at]))

        return [row(at, place) for at, place in enumerate(places)]

    def remove(self, places: Sequence[int]) -> list[tuple[Job, Prefix]]:
        removed = self.peek(places)
        for place in places:
            del self.jobs[place], self.lengths[place]
        return removed


def filled_to(count: int, items: Sequence[Any]) -> list[Any]:
    """With the first repeated, so that few shapes are compiled."""
    return [*items, *[items[0]] * (count - len(items))]


def job_rows(jobs: Sequence[Job], prefixes: Sequence[Prefix], capacity: int) -> Rows:
    counts = [(len(j.tokens), j.limit, p.prefilled) for j, p in zip(jobs, prefixes, strict=True)]
    lengths, limits, prefilled = np.array(counts, np.int32).T
    tokens, flags = _padded([job.tokens for job in jobs], capacity), np.zeros(len(jobs), bool)
    keys = np.stack([job.key for job in jobs])
    return Rows._make((tokens, lengths, limits, keys, flags, flags, prefilled))


def copy_prefixes(cache: Cache, prefixes: Sequence[Prefix], capacity: int, mesh: Mesh) -> Cache:
    """A cache with one row for each prefix, which outlives the one that they lie in."""
    indices = replicate(_indices(prefixes, capacity), mesh)
    return tuple(_gather(block, *indices) for block in cache)


def _indices(prefixes: Sequence[Prefix], capacity: int) -> tuple[np.ndarray, np.ndarray]:
    lanes = np.array([prefix.lane for prefix in prefixes], np.int32)
    return lanes, _padded([prefix.slots for prefix in prefixes], capacity)


def _padded(rows: Sequence[Tokens], width: int) -> Int[np.ndarray, "row slot"]:
    padded = np.zeros((len(rows), width), np.int32)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


@jax.jit
def _take(tree: Any, places: Int[Array, " chosen"]) -> Any:
    return jax.tree.map(lambda part: part[places], tree)


# The cache moves a block at a time: that compiles quickly, and only one block is ever held twice.
@jax.jit
def _gather(
    block: KeysValues, lanes: Int[Array, " new"], slots: Int[Array, "new slot"]
) -> KeysValues:
    return block.along_slots(lambda part: part[lanes[:, None], :, slots].swapaxes(1, 2))


@partial(jax.jit, static_argnames=("mesh", "axes"), donate_argnames="old")
def _put(old: Any, new: Any, places: Int[Array, " new"], mesh: Mesh, axes: int) -> Any:
    def put(old: Array, new: Array) -> Array:
        return old.at[places].set(new.astype(old.dtype), mode="drop")

    return pinned(jax.tree.map(put, old, new), mesh, axes)


@partial(jax.jit, static_argnames=("capacity", "mesh"))
def _moved_rows(
    old: Any, notes: tuple[Any, ...], kept: Int[Array, " size"], capacity: int, mesh: Mesh
) -> tuple[Rows, tuple[Any, ...]]:
    """The `kept` rows of `old` and their notes; where `kept` is -1, an empty row."""
    blank = jax.tree.map(lambda part: jnp.zeros((len(kept), *part.shape), part.dtype), notes)
    empty = empty_rows(len(kept), capacity), blank

    def move(blank: Array, old: Array) -> Array:
        is_kept = (kept >= 0).reshape(-1, *[1] * (blank.ndim - 1))
        return jnp.where(is_kept, _fitted(old[kept], blank.shape), blank)

    return pinned(empty if old is None else jax.tree.map(move, empty, old), mesh, 1)


@partial(jax.jit, static_argnames="capacity")
def _moved_block(
    model: Decoder, old: KeysValues | None, kept: Int[Array, " size"], capacity: int
) -> KeysValues:
    """An empty row gets another's keys and values, which it never reads."""
    block = empty_state(model, len(kept), capacity).cache[0]
    if old is not None:
        block = jax.tree.map(lambda blank, part: _fitted(part[kept], blank.shape), block, old)
    return pinned(block, model.target.mesh, 2)


def _fitted(array: Array, shape: tuple[int, ...]) -> Array:
    """Cut, or filled up with zeros."""
    margins = [(0, size - own, 0) for size, own in zip(shape, array.shape, strict=True)]
    return lax.pad(array, jnp.zeros((), array.dtype), margins)
