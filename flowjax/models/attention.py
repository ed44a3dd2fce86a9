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

Queries = Float[Array, "batch query kv_head group width"]
Keys = Float[Array, "batch kv_head key width"]
Marks = Float[Array, "batch key mark"]
# The mixed values, and the attention on each mark.
Attended = tuple[Queries, Float[Array, "batch query kv_head group mark"]]

# Finite, so that a query with no visible key gives no NaN.
_MASKED = -1e30
_RUNS_PER_TILE = 4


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
) -> Attended:
    """Softmax attention, `tile` queries at a time, over the runs of keys that they may see.

    `marks` are mixed like further columns of `v`, which gives the attention on marked keys.
    """
    count = q.shape[1]
    if marks is None:
        marks = jnp.zeros((len(v), v.shape[2], 0))
    if count <= tile:  # the marks stay apart, since joining them to `v` would copy a whole cache
        weights = _weights(q, k, queries, keys, pattern)
        shares = contract("bhgqk,bkm->bhgqm", weights, marks.astype(v.dtype))
        return _normalised(_mix(weights, v), shares, weights.sum(-1, keepdims=True))

    # A column of ones gives the weights' sum, so a CPU can fuse the softmax into one product.
    columns = [marks_as_values(marks, v), jnp.ones_like(v[..., :1])]
    run = max(tile // _RUNS_PER_TILE, 1)
    k, v = (_tiles(part, run, -2) for part in (k, jnp.concatenate([v, *columns], axis=-1)))
    queries = Places(*(_tiles(part, tile, -1) for part in queries))
    keys = Places(*(_tiles(part, run, -1) for part in keys))
    needed, sizes = _needed_runs(queries, keys, pattern.window), _run_counts(len(k))

    # Without the checkpoint, a gradient would hold the weights of every tile at every size.
    @jax.checkpoint
    def attend_tile(q_tile: Queries, places: Places, order: Array, choice: Array) -> Attended:
        def over(size: int) -> Attended:
            chosen = Places(*(_joined(part[order[:size]], -1) for part in keys))
            k_some, v_some = (_joined(part[order[:size]], -2) for part in (k, v))
            mixed = _mix(_weights(q_tile, k_some, places, chosen, pattern), v_some)
            mixed, shares = _normalised(*jnp.split(mixed, [q.shape[-1], v.shape[-1] - 1], axis=-1))
            return mixed, lax.collapse(shares, 2)  # flat, or a CPU transposes them slowly

        return lax.switch(choice, [partial(over, size) for size in sizes])

    # Results take their queries' place: XLA would allocate every block's fresh output up front.
    def overwrite(both: Queries, inputs: tuple[Array, Places, Array, Array]) -> Attended:
        start, *rest = inputs
        mixed, shares = attend_tile(lax.dynamic_slice_in_dim(both, start, tile, axis=1), *rest)
        return lax.dynamic_update_slice_in_dim(both, mixed, start, axis=1), shares

    orders = jnp.argsort(~needed, axis=1, stable=True)
    choices = (needed.sum(axis=1, keepdims=True) > jnp.array(sizes)).sum(axis=1)
    padded = _joined(_tiles(q.astype(jnp.float32), tile, -4), -4)
    mixed, shares = lax.scan(
        overwrite, padded, (jnp.arange(0, count, tile), queries, orders, choices)
    )
    return mixed[:, :count], _joined(shares, -2)[:, :count].reshape(*q.shape[:-1], marks.shape[-1])


def marks_as_values(marks: Marks, v: Keys) -> Float[Array, "batch kv_head key mark"]:
    return jnp.broadcast_to(marks[:, None], (*v.shape[:-1], marks.shape[-1])).astype(v.dtype)


def _weights(
    q: Queries, k: Keys, queries: Places, keys: Places, pattern: AttentionPattern
) -> Float[Array, "batch kv_head group query key"]:
    """The softmax's numerators."""
    products = contract("bhgqw,bhwk->bhgqk", jnp.moveaxis(q, 1, 3), k.mT)
    scores = soft_cap(products * pattern.scale, pattern.soft_cap)
    scores = jnp.where(visible(queries, keys, pattern.window)[:, None, None], scores, _MASKED)
    return jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))


def _mix(
    weights: Float[Array, "batch kv_head group query key"], v: Keys
) -> Float[Array, "batch kv_head group query width"]:
    return contract("bhgqk,bhkw->bhgqw", weights, v)


def _normalised(mixed: Array, shares: Array, total: Array) -> Attended:
    return jnp.moveaxis(mixed / total, 3, 1), jnp.moveaxis(shares / total, 3, 1)


def _tiles(array: Array, tile: int, axis: int) -> Array:
    """Cut `axis` into tiles, stacked in front. Added keys have no reach, so nothing sees them."""
    axis %= array.ndim
    padding = [(0, -size % tile if index == axis else 0) for index, size in enumerate(array.shape)]
    shape = (*array.shape[:axis], -1, tile, *array.shape[axis + 1 :])
    return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)


def _joined(tiles: Array, axis: int) -> Array:
    """Undoes `_tiles`. `axis` counts from the end."""
    array = jnp.moveaxis(tiles, 0, axis - 1)
    return lax.collapse(array, array.ndim + axis - 1, array.ndim + axis + 1)


def _run_counts(runs: int) -> list[int]:
    """The numbers of runs that a tile can take, in steps of about a half."""
    steps = (base << power for power in range(32) for base in (3, 4))
    return [*(size for size in steps if 3 * _RUNS_PER_TILE <= size < runs), runs]


def _needed_runs(queries: Places, keys: Places, window: int | None) -> Bool[Array, "tile run"]:
    """Whether, in any lane, some query of a tile may see some key of a run."""
    first_query = queries.slots[:, None, :, 0]
    needed = keys.slots[None, :, :, 0] <= queries.slots.max(-1)[:, None]
    needed &= first_query < keys.reach.max(-1)[None]
    if window is not None:
        needed &= queries.positions.min(-1)[:, None] - keys.positions.max(-1)[None] < window
    return needed.any(-1)
