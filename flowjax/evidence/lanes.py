"""The compiled pass over packed lanes, which reads prompts and answers that already exist."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from flowjax.data.batching import Batch, Tokens, round_up
from flowjax.data.prompts import Role
from flowjax.evidence.channels import (
    Evidence,
    Gatherer,
    Streams,
    confidence,
    copying,
    role_marks,
    spread,
)
from flowjax.flow.frames import Frames, competitors
from flowjax.flow.settings import FlowSettings
from flowjax.models.blocks import KeysValues
from flowjax.models.decoder import Decoder
from flowjax.models.layout import Layout, pick

# Positions go through the output head this many at a time, so logits are never all held.
_CPU_HEAD_CHUNK, _HEAD_CHUNK = 128, 512
# Competitors are read at every boundary, so their chunks are this many times shorter.
_COMPETITOR_COST = 16
# Streams are wide, so even a wide lane with few answer tokens keeps no more positions than these.
_FEWEST_STREAMS = 256


class Lanes(NamedTuple):
    """A batch on the device, with the slots whose states are monitored."""

    ids: Int[Array, "lane slot"]
    layout: Layout
    roles: Int[Array, "lane slot"]
    before: Int[Array, "lane slot"]  # the id of the token before
    watched: Int[Array, "lane position"]
    previous: Int[Array, "lane position"]  # the position that decided this one's token
    valid: Bool[Array, "lane position"]


@partial(jax.jit, static_argnames=("settings", "channels", "keep_cache"))
def lane_evidence(
    model: Decoder,
    frames: Frames | None,
    lanes: Lanes,
    settings: FlowSettings,
    channels: tuple[str, ...],
    keep_cache: bool = False,
) -> tuple[Evidence, tuple[KeysValues, ...] | None]:
    """The audit step. Channels that are not asked for cost nothing."""
    gatherer = Gatherer(model, frames, settings)
    marks = role_marks(lanes.roles) if "attention" in channels else None
    # Where most slots are watched, picking the channels costs less than picking every stream.
    late = settings.positionwise and lanes.watched.shape == lanes.ids.shape
    first, last = (None, lanes.watched) if late else (lanes.watched, None)
    run = model.run(lanes.ids, lanes.layout, observe=gatherer.observe, marks=marks, watched=first)
    by_block = gatherer.block_channels(run, lanes.valid | late)
    slots, watched = jnp.arange(lanes.ids.shape[1]), lanes.watched[..., None]
    earlier = (slots < watched) & (watched < lanes.layout.reach[:, None])
    evidence: Evidence = jax.tree.map(lambda part: pick(part, last), by_block) | {
        "confidence": _confidence(model, pick(run.final, last), lanes),
        "copying": copying(lanes.ids, lanes.before, lanes.roles, lanes.watched, earlier),
    }
    if frames is None:
        evidence["signatures"] = _with_competitors(model, evidence["signatures"], lanes, settings)
    return {name: evidence[name] for name in channels}, run.cache if keep_cache else None


@jax.jit
def lane_states(model: Decoder, lanes: Lanes) -> Float[Array, "lane position boundary dim"]:
    run = model.run(lanes.ids, lanes.layout, observe=lambda _, h, *__: h, watched=lanes.watched)
    return jnp.stack([*run.observed, run.final], axis=2)


def watch(batch: Batch, watched: Sequence[Tokens], wide: bool) -> tuple[Lanes, list[Tokens]]:
    """The batch with the `watched` tokens of each sequence, and each placement's positions."""
    marked = np.zeros(batch.ids.shape, bool)
    for item, lane, slots in batch.placements:
        marked[lane, slots[watched[item]]] = True
    counts, width = marked.sum(axis=1), len(marked[0])
    fewest = min(width // 4, _FEWEST_STREAMS) if wide else width // 4
    size = min(round_up(counts.max(), fewest), width)
    chosen = np.argsort(~marked, axis=1, kind="stable")[:, :size].astype(np.int32)
    columns = np.maximum(marked.cumsum(axis=1, dtype=np.int32) - 1, 0)
    along = partial(np.take_along_axis, axis=1)
    lanes = (
        batch.ids,
        Layout.from_batch(batch),
        batch.roles,
        along(batch.ids, batch.parents),
        chosen,
        along(columns, along(batch.parents, chosen)),
        np.arange(size) < counts[:, None],
    )
    places = [columns[lane, slots[watched[item]]] for item, lane, slots in batch.placements]
    return Lanes._make(lanes), places


def _confidence(
    model: Decoder, final: Float[Array, "lane position dim"], lanes: Lanes
) -> Float[Array, "lane position 3"]:
    normalisers, ahead = _read_out(model, lambda some: spread(model.logits(some)), final, lanes, 1)
    logits = model.token_logits(pick(final, lanes.previous), pick(lanes.ids, lanes.watched))
    chances = logits - pick(normalisers, lanes.previous)
    in_answer = pick(lanes.roles, lanes.watched) == Role.ANSWER
    return confidence(jnp.where(in_answer, chances, 0), ahead)


def _with_competitors(
    model: Decoder, streams: Streams, lanes: Lanes, settings: FlowSettings
) -> Streams:
    norms = model.boundary_norms()

    def read(some: Sequence[Float[Array, "lane position dim"]]) -> Array:
        states = jnp.stack(some, axis=2)
        return competitors(states, norms, model.unembedding, settings, states[..., 0].size)

    found = _read_out(model, read, streams.states, lanes, _COMPETITOR_COST)
    return streams._replace(competitors=found)


def _read_out(
    model: Decoder, read: Callable[[Any], Any], states: Any, lanes: Lanes, cost: int
) -> Any:
    """`read` of `states`, a chunk of positions at a time; zeros for a chunk with none valid."""
    count, positions = lanes.valid.shape
    shards = model.target.mesh.shape.get("data", 1) if model.target.mesh else 1
    each = (_CPU_HEAD_CHUNK if model.target.on_cpu else _HEAD_CHUNK) * shards // (count * cost)
    chunk = int(np.gcd(positions, round_up(each, 8)))

    def at(start: Array) -> Any:
        cut = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=chunk, axis=1)
        some, valid = jax.tree.map(cut, (states, lanes.valid))
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(read, some))
        return lax.cond(valid.any(), read, lambda _: blank, some)

    parts = lax.map(at, jnp.arange(0, positions, chunk))
    return jax.tree.map(lambda part: lax.collapse(part.swapaxes(0, 1), 1, 3), parts)
