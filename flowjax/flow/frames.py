"""Moving frames, fitted by one routine for both scopes: one answer, or a calibration sample."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from flowjax.flow.centres import geometric_median
from flowjax.flow.norms import BoundaryNorms
from flowjax.flow.numerics import exact_einsum
from flowjax.flow.readout import top_tokens
from flowjax.flow.settings import FlowSettings
from flowjax.flow.subspace import fit_subspace, iterate_subspace
from flowjax.flow.transport import carry_forward
from flowjax.flow.windows import depth_windows

Pairs = Int[Array, "2 direction"]  # a top token, and one of its competitors

_PART = 256  # directions, which fit a core's cache


class Frames(NamedTuple):
    """A basis for each window, and the typical step of each block in its target basis."""

    bases: Float[Array, "window dim rank"]
    centres: Float[Array, "block rank"] | None = None


@partial(jax.jit, static_argnames="settings")
def fit_frames(
    states: Float[Array, "boundary position dim"],
    norms: BoundaryNorms,
    unembedding: Float[Array, "vocab dim"],
    mask: Bool[Array, " position"] | None = None,
    settings: FlowSettings = FlowSettings(),
) -> Frames:
    """Fit each window's frame to the directions from top tokens to their competitors.

    Frames are constants of the method, so no gradient flows through the fit.
    """
    states, norms, unembedding = lax.stop_gradient((states, norms.monitored(settings), unembedding))
    mask = jnp.ones(states.shape[1], bool) if mask is None else mask
    tokens = competitors(states.swapaxes(0, 1), norms, unembedding, settings)
    bases = fit_bases(tokens, unembedding, mask, settings)
    if settings.centre != "stored":
        return Frames(bases)
    windows = depth_windows(len(states) - 1, settings)
    centred = jax.vmap(norms.centred)(jnp.arange(len(states)), states)
    coordinates = exact_einsum("bpd,bdk->bpk", centred, bases[np.asarray(windows.owners)])
    steps = coordinates[1:] - carry_forward(coordinates, bases, windows)
    return Frames(bases, jax.vmap(geometric_median, (0, None))(steps, mask))


def competitors(
    states: Float[Array, "*lead boundary dim"],
    norms: BoundaryNorms,
    unembedding: Float[Array, "vocab dim"],
    settings: FlowSettings,
    state_chunk: int = 256,
) -> Int[Array, "*lead boundary token"]:
    """The top token and its competitors, read once however many windows hold a boundary."""
    boundaries = jnp.arange(states.shape[-2])
    centred = jax.vmap(norms.monitored(settings).centred, (0, -2), -2)(boundaries, states)
    return top_tokens(centred, unembedding, settings.competitors + 1, state_chunk)


def fit_bases(
    tokens: Int[Array, "position boundary token"],
    unembedding: Float[Array, "vocab dim"],
    mask: Bool[Array, " position"],
    settings: FlowSettings,
) -> Float[Array, "window dim rank"]:
    """Each window's frame, from the `competitors` of the unmasked positions."""
    windows = depth_windows(tokens.shape[1] - 1, settings)

    def directions(pairs: Pairs) -> Float[Array, "direction dim"]:
        # Tied to the pairs, so that a CPU does not convert the whole table ahead of the loop.
        table, pairs = lax.optimization_barrier((unembedding, pairs))
        return table[pairs[0]].astype(jnp.float32) - table[pairs[1]].astype(jnp.float32)

    def fit_window(start: Array) -> Float[Array, "dim rank"]:
        inside = lax.dynamic_slice_in_dim(tokens, start, windows.length, axis=1)
        pairs, valid = _sample_pairs(inside, mask, settings, start)
        if settings.scope == "calibrated":
            return fit_subspace(directions(pairs), settings.rank, valid)
        pairs, counts = _merged(pairs, valid)

        def part(index: Array) -> Float[Array, "direction dim"]:
            some, weights = (
                lax.dynamic_slice_in_dim(x, index * _PART, _PART, axis=-1) for x in (pairs, counts)
            )
            return directions(some) * jnp.sqrt(weights.astype(jnp.float32))[:, None]

        parts = (jnp.count_nonzero(counts) + _PART - 1) // _PART
        return iterate_subspace(part, parts, unembedding.shape[1], settings.rank)

    return lax.map(fit_window, jnp.asarray(windows.starts))


def _merged(
    pairs: Pairs, valid: Bool[Array, " direction"]
) -> tuple[Int[Array, "2 slot"], Int[Array, " slot"]]:
    """Each distinct pair and its count, in whole parts. Most of an answer's pairs are repeats."""
    last = jnp.iinfo(pairs.dtype).max
    ordered = jnp.stack(lax.sort(tuple(jnp.where(valid, pairs, last)), num_keys=2, is_stable=False))
    fresh = (jnp.diff(ordered, prepend=-1) != 0).any(axis=0)
    size = len(valid) + -len(valid) % _PART
    starts = jnp.minimum(jnp.flatnonzero(fresh, size=size + 1, fill_value=size), valid.sum())
    counts = jnp.diff(starts)
    return jnp.where(counts > 0, ordered[:, starts[:-1]], 0), counts


def _sample_pairs(
    tokens: Int[Array, "position boundary token"],
    mask: Bool[Array, " position"],
    settings: FlowSettings,
    window_start: Array,
) -> tuple[Pairs, Bool[Array, " direction"]]:
    """All the pairs, or a seeded sample of the valid ones."""
    rivals = tokens[..., 1:]
    pairs = jnp.stack([jnp.broadcast_to(tokens[..., :1], rivals.shape), rivals]).reshape(2, -1)
    each = rivals[0].size
    valid = jnp.repeat(mask, each)
    if valid.size <= settings.max_directions:
        return pairs, valid
    # A position's draws depend on its rank among valid positions, so padding cannot move them.
    key = jax.random.fold_in(jax.random.key(settings.seed), window_start)
    draw = jax.vmap(lambda rank: jax.random.uniform(jax.random.fold_in(key, rank), (each,)))
    priority = jnp.where(valid, draw(jnp.cumsum(mask)).ravel(), jnp.inf)
    chosen = jnp.argsort(priority)[: settings.max_directions]
    return pairs[:, chosen], valid[chosen]
