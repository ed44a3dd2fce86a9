"""The paper's refinement: roll back, calibrate on the prefix, and decode with a block clamped."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from flowjax.decoding.loop import Generation, generation, resume
from flowjax.decoding.riders import Rider
from flowjax.decoding.sampling import Sampling
from flowjax.decoding.state import DecodeState, Rows, rollback
from flowjax.flow.centres import masked_median
from flowjax.flow.numerics import exact_einsum, factorise_each, length
from flowjax.flow.readout import top_tokens
from flowjax.flow.subspace import fit_subspace
from flowjax.models.blocks import Stream
from flowjax.models.decoder import Decoder
from flowjax.models.layout import Layout
from flowjax.models.sharding import row_wise
from flowjax.refinement.settings import ClampSettings

NO_BLOCK = -1


class Clamp(NamedTuple):
    """Where each row is clamped, and how. It is traced, so one compilation serves every culprit."""

    blocks: Int[Array, "*row site"]  # NO_BLOCK clamps nothing
    starts: Int[Array, " *row"]  # the first clamped position
    bases: Float[Array, "*row site dim rank"]
    bands: Float[Array, "*row site"]  # the longest step allowed


def clamp_step(
    entering: Float[Array, "*lead dim"],
    leaving: Float[Array, "*lead dim"],
    basis: Float[Array, "dim rank"],
    band: Float[ArrayLike, ""],
) -> Float[Array, "*lead dim"]:
    """`leaving`, with the block's step inside `basis` shrunk to at most `band`."""
    step = exact_einsum("...d,dk->...k", leaving - entering, basis)
    size = length(step)[..., None]
    binds = size > band
    excess = 1 - jnp.where(binds, band, 1) / jnp.where(binds, size, 1)
    return leaving - exact_einsum("...k,dk->...d", excess * step, basis)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Clamping(Rider):
    """Its notes are a `Clamp`."""

    def hooks(self, model: Decoder, notes: Clamp, rows: Rows, layout: Layout) -> dict[str, Any]:
        def edit(block: int, entering: Stream, leaving: Stream) -> Stream:
            here = notes.blocks == block
            site = (jnp.arange(len(here)), here.argmax(axis=1))
            active = here.any(axis=1)[:, None] & (layout.positions >= notes.starts[:, None])

            def clamped() -> Stream:
                shrunk = jax.vmap(clamp_step)(
                    entering, leaving, notes.bases[site], notes.bands[site]
                )
                return jnp.where(active[..., None], shrunk, leaving)

            return lax.cond(active.any(), clamped, lambda: leaving)

        return {"edit": edit}


@partial(jax.jit, static_argnames="settings")
def calibrate_clamp(
    model: Decoder,
    state: DecodeState,
    blocks: Int[Array, "row site"],
    settings: ClampSettings = ClampSettings(),
) -> Clamp:
    """The clamp that starts at each row's last token, which is the one that decides the next.

    The cache holds no states, so the reference positions are fed through it once more.
    """
    rows, starts = state.rows, state.rows.lengths - 1
    width = min(settings.reference_positions + 1, rows.tokens.shape[1])
    positions = jnp.maximum(starts + 1 - width, 0)[:, None] + jnp.arange(width)
    ids = jnp.take_along_axis(rows.tokens, positions, axis=1)
    layout = Layout(positions, positions + 1, rows.prefilled)
    run = model.run(ids, layout, cache=state.cache, observe=lambda _, entering, *__: entering)
    states = jnp.stack([*run.observed, run.final], axis=1)
    unembedding, rank = model.unembedding, min(settings.rank, model.arch.dim)

    entering, leaving = (states[jnp.arange(len(blocks))[:, None], blocks + at] for at in (0, 1))
    deciding = jnp.take_along_axis(leaving, (starts - positions[:, 0])[:, None, None, None], axis=2)
    tokens = top_tokens(
        deciding[:, :, 0], unembedding, min(settings.competitors + 1, len(unembedding))
    )
    top, rivals = jnp.split(unembedding[tokens].astype(jnp.float32), [1], axis=2)
    # Two tokens with one row give NaN here, which the fit leaves out.
    directions = (top - rivals) / length(top - rivals)[..., None]
    bases = factorise_each(partial(fit_subspace, rank=rank), directions)

    sizes = length(exact_einsum("rspd,rsdk->rpsk", leaving - entering, bases))
    earlier = positions < starts[:, None]
    bands = settings.band * jax.vmap(masked_median)(sizes, earlier)
    return Clamp(blocks, starts, bases, jnp.where(earlier.any(axis=1)[:, None], bands, jnp.inf))


def refine(
    model: Decoder,
    first: Generation,
    tokens: Int[ArrayLike, " batch"],
    blocks: Int[ArrayLike, "batch *site"],
    *,
    stop_ids: Any = (),
    sampling: Sampling = Sampling(),
    settings: ClampSettings = ClampSettings(),
) -> Generation:
    """Write each answer again from its culprit token on, with its culprit blocks clamped.

    A block of -1 clamps nothing, which is plain regeneration. A token of -1 leaves its row as it
    is. Sampling draws afresh, so that it does not retrace the first answer.
    """
    tokens = jnp.asarray(tokens, jnp.int32)
    sites = jnp.asarray(blocks, jnp.int32).reshape(len(tokens), -1)
    run = partial(_refine, sampling=sampling, settings=settings)
    return row_wise(run, first.tokens)(
        model, first, tokens, sites, jnp.asarray(stop_ids, jnp.int32)
    )


@partial(jax.jit, static_argnames=("sampling", "settings"))
def _refine(
    model: Decoder,
    first: Generation,
    tokens: Int[Array, " batch"],
    blocks: Int[Array, "batch site"],
    stop_ids: Int[Array, " stop"],
    sampling: Sampling,
    settings: ClampSettings,
) -> Generation:
    rows = first.state.rows
    starts = rows.lengths - first.lengths
    state = rollback(first.state, jnp.where(tokens < 0, rows.lengths, starts + tokens))
    clamp = calibrate_clamp(
        model, state, jnp.where(tokens[:, None] < 0, NO_BLOCK, blocks), settings
    )
    state = DecodeState(state.rows._replace(keys=rows.keys + 1), state.cache, (clamp,))
    state = resume(model, state, stop_ids, sampling, (Clamping(),))
    return generation(state._replace(notes=()), starts, first.tokens.shape[1])
