"""Everything that decoding needs, as one pytree."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Int, UInt32

from flowjax.models.blocks import KeysValues
from flowjax.models.decoder import Decoder
from flowjax.models.sharding import head_spec


class Rows(NamedTuple):
    """The text so far, left-aligned. A stop token, once drawn, is the last of its row."""

    tokens: Int[Array, "row slot"]
    lengths: Int[Array, " row"]
    limits: Int[Array, " row"]  # the length at which a row has used its budget
    keys: UInt32[Array, "row 2"]
    stopped: Bool[Array, " row"]
    overflowed: Bool[Array, " row"]  # the logits were not finite
    prefilled: Int[Array, " row"]  # the length when the cache was built, which fixed its RoPE table

    @property
    def unfinished(self) -> Bool[Array, " row"]:
        return ~self.stopped & ~self.overflowed & (self.lengths < self.limits)

    def runnable(self, rope_switch: int | None) -> Bool[Array, " row"]:
        """A row that has crossed LongRoPE's switch must wait for a new prefill."""
        if rope_switch is None:
            return self.unfinished
        return self.unfinished & ((self.lengths > rope_switch) == (self.prefilled > rope_switch))


class DecodeState(NamedTuple):
    """The cache is valid for all but each row's last token, which the next step feeds."""

    rows: Rows
    cache: tuple[KeysValues, ...]
    notes: tuple[Any, ...] = ()  # for each rider, a pytree of arrays that start with the row axis


def rollback(state: DecodeState, lengths: Int[Array, " row"]) -> DecodeState:
    """Keep each row's first `lengths` tokens, at least one. Later cache slots are never read."""
    rows = state.rows
    kept = jnp.clip(lengths, 1, rows.lengths)
    whole = kept == rows.lengths
    return state._replace(
        rows=rows._replace(
            lengths=kept, stopped=rows.stopped & whole, overflowed=rows.overflowed & whole
        )
    )


def empty_state(model: Decoder, rows: int, capacity: int) -> DecodeState:
    arch = model.arch
    blank = jnp.zeros((rows, arch.kv_heads, capacity, arch.head_dim), model.cache_dtype)
    return DecodeState(empty_rows(rows, capacity), (KeysValues(blank.mT, blank),) * arch.blocks)


def empty_rows(rows: int, capacity: int) -> Rows:
    """Rows with no budget, which decoding leaves alone."""
    counts, flags = jnp.zeros(rows, jnp.int32), jnp.zeros(rows, bool)
    tokens, keys = jnp.zeros((rows, capacity), jnp.int32), jnp.zeros((rows, 2), jnp.uint32)
    return Rows(tokens, counts + 1, counts, keys, flags, flags, counts)


def constrain(state: DecodeState, mesh: Mesh | None) -> DecodeState:
    """Pin the state's sharding, so that every program hands it on as it found it."""
    rows, notes = pinned((state.rows, state.notes), mesh, 1)
    return DecodeState(rows, pinned(state.cache, mesh, 2), notes)


def pinned(tree: Any, mesh: Mesh | None, axes: int) -> Any:
    """For arrays that start with one axis, [row], or with two, [row, kv_head]."""
    if mesh is None:
        return tree

    def pin(part: Array) -> Array:
        sharding = NamedSharding(mesh, head_spec(mesh, *part.shape[:axes]))
        return jax.lax.with_sharding_constraint(part, sharding)

    return jax.tree.map(pin, tree)
