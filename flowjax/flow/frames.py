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
from flowjax.flow.subspace import fit_subspace
from flowjax.flow.transport import carry_forward
from flowjax.flow.windows import depth_windows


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
    windows = depth_windows(len(states) - 1, settings)
    centred = jnp.stack([norms.centred(boundary, h) for boundary, h in enumerate(states)])
    # Each boundary is read out once, however many windows hold it.
    tokens = top_tokens(centred, unembedding, settings.competitors + 1)

    def fit_window(start: Array) -> Float[Array, "dim rank"]:
        inside = lax.dynamic_slice_in_dim(tokens, start, windows.length)
        pairs, valid = _sample_pairs(inside, mask, settings, start)
        # Tied to the pairs, so that a CPU does not convert the whole table ahead of the loop.
        table, pairs = lax.optimization_barrier((unembedding, pairs))
        top, rival = table[pairs].astype(jnp.float32)
        return fit_subspace(top - rival, settings.rank, valid, settings.scope == "calibrated")

    bases = lax.map(fit_window, jnp.asarray(windows.starts))
    if settings.centre != "stored":
        return Frames(bases)
    coordinates = exact_einsum("bpd,bdk->bpk", centred, bases[np.asarray(windows.owners)])
    steps = coordinates[1:] - carry_forward(coordinates, bases, windows)
    return Frames(bases, jax.vmap(geometric_median, (0, None))(steps, mask))


def _sample_pairs(
    tokens: Int[Array, "boundary position rank"],
    mask: Bool[Array, " position"],
    settings: FlowSettings,
    window_start: Array,
) -> tuple[Int[Array, "2 direction"], Bool[Array, " direction"]]:
    """(top token, competitor) pairs: all of them, or a seeded sample of the valid ones."""
    tokens = tokens.swapaxes(0, 1)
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
