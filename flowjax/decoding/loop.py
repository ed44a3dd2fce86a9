"""Prefill, and the decode loop, which runs wholly on the device."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from flowjax.decoding.riders import Rider, Step, combined_hooks
from flowjax.decoding.sampling import Sampling, next_token
from flowjax.decoding.state import DecodeState, Rows, constrain, empty_state
from flowjax.errors import ConfigError
from flowjax.models.decoder import Decoder, Pass, checked_inputs
from flowjax.models.layout import Layout
from flowjax.models.sharding import row_wise


class Generation(NamedTuple):
    """New tokens. A row that `stopped` ends in its stop token; slots past `lengths` hold 0."""

    tokens: Int[Array, "batch new"]
    lengths: Int[Array, " batch"]
    stopped: Bool[Array, " batch"]
    state: DecodeState  # to roll back and `resume`


def generate(
    model: Decoder,
    ids: Int[ArrayLike, "batch token"],
    mask: Bool[ArrayLike, "batch token"] | None = None,
    *,
    max_new_tokens: int,
    stop_ids: Sequence[int] = (),
    sampling: Sampling = Sampling(),
    seed: int | Array = 0,
    row_ids: Int[ArrayLike, " batch"] | None = None,
) -> Generation:
    """Continue each prompt, padded on either side, up to a stop id or the model's length limit.

    A sampled token depends on `seed`, its row's entry in `row_ids` (by default the row's index)
    and its position.
    """
    if max_new_tokens < 1:
        raise ConfigError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
    ids, mask = checked_inputs(model.arch, ids, mask)
    rows = jnp.arange(len(ids)) if row_ids is None else jnp.asarray(row_ids)
    keys = jax.vmap(partial(jax.random.fold_in, jax.random.key(seed, impl="threefry2x32")))(rows)
    stops = jnp.asarray(stop_ids, jnp.int32)
    run = partial(_generate, max_new_tokens=max_new_tokens, sampling=sampling)
    return row_wise(run, ids)(model, ids, mask, jax.random.key_data(keys), stops)


@partial(jax.jit, static_argnames=("max_new_tokens", "sampling"))
def _generate(
    model: Decoder,
    ids: Int[Array, "batch token"],
    mask: Bool[Array, "batch token"],
    keys: Array,
    stop_ids: Int[Array, " stop"],
    max_new_tokens: int,
    sampling: Sampling,
) -> Generation:
    batch, width = ids.shape
    state = empty_state(model, batch, width + max_new_tokens)
    prompts = jnp.take_along_axis(ids, jnp.argsort(~mask, axis=1, stable=True), axis=1)
    lengths = jnp.maximum(mask.sum(axis=1, dtype=jnp.int32), 1)
    rows = state.rows._replace(
        tokens=state.rows.tokens.at[:, :width].set(prompts.astype(jnp.int32)),
        lengths=lengths,
        limits=jnp.minimum(lengths + max_new_tokens, model.arch.max_positions) * mask.any(axis=1),
        keys=keys,
    )
    state = resume(model, prefill(model, state._replace(rows=rows), width), stop_ids, sampling)
    return generation(state, lengths, max_new_tokens)


def generation(state: DecodeState, starts: Int[Array, " row"], width: int) -> Generation:
    """The tokens of each row from `starts` on."""
    counts, steps = state.rows.lengths - starts, jnp.arange(width)
    tokens = jnp.take_along_axis(state.rows.tokens, starts[:, None] + steps, axis=1)
    return Generation(
        jnp.where(steps < counts[:, None], tokens, 0), counts, state.rows.stopped, state
    )


def prefill(
    model: Decoder, state: DecodeState, width: int, riders: Sequence[Rider] = ()
) -> DecodeState:
    """Build the cache anew from the rows' tokens, all of which lie in the first `width` slots."""
    rows = state.rows
    mask = jnp.arange(width) < rows.lengths[:, None]
    layout = Layout.from_mask(mask)
    edit = combined_hooks(riders, model, state, layout).get("edit")
    fresh = model.run(jnp.where(mask, rows.tokens[:, :width], 0), layout, edit=edit).cache
    cache = jax.tree.map(
        lambda old, new: lax.dynamic_update_slice(old, new.astype(old.dtype), (0,) * old.ndim),
        state.cache,
        fresh,
    )
    return state._replace(rows=rows._replace(prefilled=rows.lengths), cache=cache)


@partial(jax.jit, static_argnames="sampling")
def resume(
    model: Decoder,
    state: DecodeState,
    stop_ids: Int[Array, " stop"],
    sampling: Sampling = Sampling(),
    riders: Sequence[Rider] = (),
) -> DecodeState:
    """Decode until every row has finished."""
    go_on = partial(decode, model, stop_ids=stop_ids, sampling=sampling, riders=riders)
    state = go_on(state)
    capacity, switch = state.rows.tokens.shape[1], model.arch.rope_switch
    if switch is None or capacity <= switch:
        return state
    # Turning the cached keys would not do: past the switch, every deeper state changes too.
    return lax.while_loop(
        lambda state: state.rows.unfinished.any(),
        lambda state: go_on(prefill(model, state, capacity, riders)),
        state,
    )


def decode(
    model: Decoder,
    state: DecodeState,
    stop_ids: Int[Array, " stop"],
    sampling: Sampling,
    until_running: int | Array = 0,
    riders: Sequence[Rider] = (),
    most_steps: int | Array = 2**30,
) -> DecodeState:
    """Add tokens until no more than `until_running` rows can go on, or one fills its cache."""
    switch = model.arch.rope_switch

    def step(carry: tuple[Array, DecodeState]) -> tuple[Array, DecodeState]:
        count, state = carry
        logits, run = feed_last(model, state, riders)
        rows, steered = state.rows, logits
        for rider, notes in zip(riders, state.notes, strict=True):
            steered = rider.steer(notes, rows, steered)
        grown = _extend(rows, steered, jnp.isfinite(logits.sum(axis=1)), stop_ids, sampling, switch)
        taken = Step(rows, grown, run, logits)
        notes = tuple(r.record(model, n, taken) for r, n in zip(riders, state.notes, strict=True))
        return count + 1, constrain(DecodeState(grown, run.cache, notes), model.target.mesh)

    def busy(carry: tuple[Array, DecodeState]) -> Bool[Array, ""]:
        count, state = carry
        runnable = state.rows.runnable(switch)
        full = runnable & (state.rows.lengths == state.rows.tokens.shape[1])
        return (runnable.sum() > until_running) & ~full.any() & (count < most_steps)

    return lax.while_loop(busy, step, (jnp.int32(0), constrain(state, model.target.mesh)))[1]


def feed_last(
    model: Decoder, state: DecodeState, riders: Sequence[Rider] = ()
) -> tuple[Float[Array, "row vocab"], Pass]:
    """Feed each row's last token through the cache."""
    rows = state.rows
    last = rows.lengths[:, None] - 1
    layout = Layout(last, last + 1, rows.lengths)
    hooks = combined_hooks(riders, model, state, layout)
    ids = jnp.take_along_axis(rows.tokens, last, axis=1)
    run = model.run(ids, layout, cache=state.cache, **hooks)
    return model.logits(run.final[:, 0]), run


def _extend(
    rows: Rows,
    logits: Float[Array, "row vocab"],
    finite: Bool[Array, " row"],
    stop_ids: Int[Array, " stop"],
    sampling: Sampling,
    rope_switch: int | None,
) -> Rows:
    running = rows.runnable(rope_switch)
    grows = running & finite
    chosen = jax.vmap(partial(next_token, sampling=sampling))(
        logits, rows.tokens, rows.lengths, rows.keys
    )
    at_end = jnp.arange(rows.tokens.shape[1]) == rows.lengths[:, None]
    return rows._replace(
        tokens=jnp.where(at_end & grows[:, None], chosen[:, None], rows.tokens),
        lengths=rows.lengths + grows,
        stopped=rows.stopped | (grows & (chosen[:, None] == stop_ids).any(axis=1)),
        overflowed=rows.overflowed | (running & ~finite),
    )
