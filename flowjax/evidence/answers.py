"""Signatures that depend on the whole answer, through its own frames or its own centre."""

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from flowjax.data.batching import Batch, Tokens, chunks, grouped, half_steps
from flowjax.evidence.channels import Streams
from flowjax.flow.frames import Frames, fit_bases
from flowjax.flow.monitor import Monitor
from flowjax.flow.settings import FlowSettings
from flowjax.flow.signatures import signatures_from_streams
from flowjax.models.decoder import Decoder
from flowjax.models.layout import pick
from flowjax.models.sharding import shard_rows

# Signatures still on the device, and the placement that each row of them belongs to.
Measured = tuple[Float[Array, "answer position block 10"], list[int | None]]

_ACCELERATOR_POSITIONS = 512  # on each device; a CPU takes one answer at a time


def measure_answers(
    model: Decoder,
    frames: Frames | None,
    settings: FlowSettings,
    streams: Streams,
    batch: Batch,
    places: Sequence[Tokens],
    mesh: Mesh,
) -> list[Measured]:
    """Takes a packed batch's answers out of their lanes, each on the device that holds it."""
    shards, (lanes, positions) = mesh.shape["data"], streams.states[0].shape[:2]
    homes = [divmod(placement.lane, lanes // shards) for placement in batch.placements]
    sizes = [half_steps(len(own), 8, 32) for own in places]
    measured = []
    for alike in grouped(sizes):
        size = sizes[alike[0]]
        each = 1 if jax.default_backend() == "cpu" else max(1, _ACCELERATOR_POSITIONS // size)
        turns = [
            chunks([at for at in alike if homes[at][0] == shard], each) for shard in range(shards)
        ]
        for turn in zip_longest(*turns, fillvalue=list[int]()):
            rows = [at for some in turn for at in [*some, *[None] * (each - len(some))]]
            columns = np.full((len(rows), size), -1, np.int32)
            for own, at in zip(columns, rows, strict=True):
                if at is not None:
                    own[: len(places[at])] = homes[at][1] * positions + places[at]
            taken = _take(streams, shard_rows(columns.clip(0).reshape(shards, each, size), mesh))
            valid = shard_rows(columns >= 0, mesh)
            measured.append((answer_signatures(model, frames, taken, valid, settings), rows))
    return measured


@partial(jax.jit, static_argnames="settings")
def answer_signatures(
    model: Decoder,
    frames: Frames | None,
    streams: Streams,
    valid: Bool[Array, "lane position"],
    settings: FlowSettings,
) -> Float[Array, "lane position block 10"]:
    """Each lane holds one answer. With no `frames`, it gets its own."""
    norms = model.boundary_norms()

    def one_answer(own: Streams, valid: Array) -> Array:
        used = frames
        if used is None:
            assert own.competitors is not None
            used = Frames(fit_bases(own.competitors, model.unembedding, valid, settings))
        wide = own.states, own.attention, own.mlp
        return signatures_from_streams(Monitor(norms, used, settings), *wide, valid).swapaxes(0, 1)

    return jax.vmap(one_answer)(streams, valid)


@jax.jit
def _take(streams: Streams, columns: Int[Array, "shard answer position"]) -> Streams:
    """`columns` count through all the lanes of a shard."""

    def take(part: Array) -> Array:
        taken = pick(part.reshape(len(columns), -1, *part.shape[2:]), lax.collapse(columns, 1))
        return taken.reshape(-1, columns.shape[2], *part.shape[2:])

    return jax.tree.map(take, streams)
