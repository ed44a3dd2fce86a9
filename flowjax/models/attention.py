"""Attention whose memory grows with the length, not with its square."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from flowjax.flow.numerics import contract
from flowjax.models.architecture import AttentionPattern
from flowjax.models.layers import soft_cap
from flowjax.models.layout import Places, visible

Queries = Float[Array, "batch kv_head group query width"]
Keys = Float[Array, "batch kv_head key width"]
Marks = Float[Array, "batch key mark"]

# Finite, so that a query with no visible key in a tile gives no NaN.
_MASKED = -1e30


@partial(jax.jit, static_argnames=("pattern", "tile"))
def blocked_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    queries: Places,
    keys: Places,
    pattern: AttentionPattern,
    tile: int,
    marks: Marks | None = None,
) -> Float[Array, "batch kv_head group query width_and_mark"]:
    """Softmax attention, `tile` queries by `tile` keys at a time, skipping masked tiles.

    `marks` are mixed like further columns of `v`, which gives the attention on marked keys.
    """
    count = q.shape[-2]
    if count <= tile:
        scores = _scores(q, k, visible(queries, keys, pattern.window), pattern)
        weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
        mixed = _mix(weights, v)
        if marks is not None:  # apart, since joining them to `v` would copy a whole cache
            shares = contract("bhgqk,bkm->bhgqm", weights, marks.astype(v.dtype))
            mixed = jnp.concatenate([mixed, shares], axis=-1)
        return mixed / weights.sum(-1, keepdims=True)

    if marks is not None:
        v = jnp.concatenate([v, marks_as_values(marks, v)], axis=-1)
    q, k, v = (_tiles(array, tile, axis=-2) for array in (q, k, v))
    queries, keys = (Places(*(_tiles(part, tile, -1) for part in side)) for side in (queries, keys))

    def attend_tile(inputs: tuple[Queries, Places, Bool[Array, " tile"]]) -> Queries:
        q_tile, places, needed = inputs

        def absorb(running: tuple[Array, ...], index: Array) -> tuple[Array, ...]:
            peak, total, mixed = running
            mask = visible(places, Places(*(part[index] for part in keys)), pattern.window)
            scores = _scores(q_tile, k[index], mask, pattern)
            new_peak = lax.stop_gradient(jnp.maximum(peak, scores.max(-1, keepdims=True)))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            total = total * decay + weights.sum(-1, keepdims=True)
            return new_peak, total, mixed * decay + _mix(weights, v[index])

        def step(running: tuple[Array, ...], index: Array) -> tuple[tuple[Array, ...], None]:
            return lax.cond(needed[index], absorb, lambda kept, _: kept, running, index), None

        zero = jnp.zeros_like(q_tile[..., :1], jnp.float32)
        start: tuple[Array, ...] = (zero + _MASKED, zero, zero.repeat(v.shape[-1], axis=-1))
        (_, total, mixed), _ = lax.scan(step, start, jnp.arange(len(k)))
        return mixed / total

    mixed = lax.map(attend_tile, (q, queries, _needed_tiles(queries, keys, pattern.window)))
    mixed = jnp.moveaxis(mixed, 0, -3)
    return mixed.reshape(*mixed.shape[:-3], -1, mixed.shape[-1])[..., :count, :]


def marks_as_values(marks: Marks, v: Keys) -> Float[Array, "batch kv_head key mark"]:
    return jnp.broadcast_to(marks[:, None], (*v.shape[:-1], marks.shape[-1])).astype(v.dtype)


def _scores(
    q: Queries, k: Keys, mask: Bool[Array, "batch query key"], pattern: AttentionPattern
) -> Float[Array, "batch kv_head group query key"]:
    if q.shape[-2] == 1:
        # A CPU repacks the right operand on every call, so that must not be the cache.
        products = lax.optimization_barrier(contract("bhkw,bhgqw->bhkgq", k, q.astype(k.dtype)))
        products = jnp.moveaxis(products, 2, -1)
    else:
        products = contract("bhgqw,bhkw->bhgqk", q, k)
    scores = soft_cap(products * pattern.scale, pattern.soft_cap)
    return jnp.where(mask[:, None, None], scores, _MASKED)


def _mix(weights: Float[Array, "batch kv_head group query key"], v: Keys) -> Queries:
    return contract("bhgqk,bhkw->bhgqw", weights, v)


def _tiles(array: Array, tile: int, axis: int) -> Array:
    """Cut `axis` into tiles, stacked in front. Added keys have no reach, so nothing sees them."""
    axis %= array.ndim
    padding = [(0, -size % tile if index == axis else 0) for index, size in enumerate(array.shape)]
    shape = (*array.shape[:axis], -1, tile, *array.shape[axis + 1 :])
    return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)


def _needed_tiles(
    queries: Places, keys: Places, window: int | None
) -> Bool[Array, "query_tile key_tile"]:
    """Whether, in any lane, some query of one tile may see some key of another."""
    first_query = queries.slots[:, None, :, 0]
    needed = keys.slots[None, :, :, 0] <= queries.slots.max(-1)[:, None]
    needed &= first_query < keys.reach.max(-1)[None]
    if window is not None:
        needed &= queries.positions.min(-1)[:, None] - keys.positions.max(-1)[None] < window
    return needed.any(-1)
