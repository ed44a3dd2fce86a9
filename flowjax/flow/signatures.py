"""The ten flow signatures of every (block, position) event."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from flowjax.flow.centres import CENTRES, masked_median
from flowjax.flow.contributions import integrate_path
from flowjax.flow.frames import Frames
from flowjax.flow.monitor import BlockView, BoundaryView, Monitor
from flowjax.flow.norms import BoundaryNorms
from flowjax.flow.numerics import EPSILON, length
from flowjax.flow.settings import FlowSettings
from flowjax.flow.transport import carry_forward

SIGNATURES = (
    "step_length",
    "centred_step_length",
    "turning_angle",
    "attention_magnitude",
    "mlp_magnitude",
    "effective_update",
    "nonlinearity_ratio",
    "drift",
    "attention_share",
    "mlp_share",
)

ByDepth = Array | Sequence[Array]  # [position, dim] for each boundary or block
Narrow = Float[Array, "block position rank"]


@partial(jax.jit, static_argnames="settings")
def flow_signatures(
    states: Float[Array, "boundary position dim"],
    attention: Float[Array, "block position dim"],
    mlp: Float[Array, "block position dim"],
    norms: BoundaryNorms,
    frames: Frames,
    mask: Bool[Array, " position"] | None = None,
    settings: FlowSettings = FlowSettings(),
) -> Float[Array, "block position 10"]:
    """The signatures of one answer, in the order of `SIGNATURES`; 0 where `mask` is false."""
    mask = jnp.ones(states.shape[1], bool) if mask is None else mask
    states, attention, mlp = (
        jnp.where(mask[:, None], part, 0) for part in (states, attention, mlp)
    )
    return signatures_from_streams(Monitor(norms, frames, settings), states, attention, mlp, mask)


def signatures_from_streams(
    monitor: Monitor,
    states: ByDepth,
    attention: ByDepth,
    mlp: ByDepth,
    mask: Bool[Array, " position"],
) -> Float[Array, "block position 10"]:
    views = [monitor.block(b, states[b], attention[b], mlp[b]) for b in range(len(attention))]
    return signatures_from_views(monitor, views, monitor.boundary(len(views), states[-1]), mask)


def signatures_from_views(
    monitor: Monitor, views: Sequence[BlockView], last: BoundaryView, mask: Bool[Array, " position"]
) -> Float[Array, "block position 10"]:
    """The signatures, from what a `Monitor` kept of each block and of the last boundary."""
    boundaries = [view.entry for view in views] + [last]
    coordinates = jnp.stack([boundary.coordinates for boundary in boundaries])
    drifts = [boundary.drift for boundary in boundaries if boundary.drift is not None]
    injections, path = jax.tree.map(
        lambda *blocks: jnp.stack(blocks), *((view.injections, view.path) for view in views)
    )

    start, end = carry_forward(coordinates, monitor.frames.bases, monitor.windows), coordinates[1:]
    steps = end - start
    parts = integrate_path(path, monitor.norms, monitor.settings.quadrature_nodes)
    update = parts.attention + parts.mlp
    heading = _unit(end)

    def sideways(vectors: Narrow) -> Float[Array, "block position"]:
        return length(vectors - jnp.sum(vectors * heading, -1, keepdims=True) * heading)

    def share(part: Narrow) -> Float[Array, " position"]:
        ratios = sideways(part) / (sideways(update) + EPSILON)
        return masked_median(ratios, jnp.ones(len(ratios), bool))

    signatures = jnp.broadcast_arrays(
        length(steps),
        length(steps - _centres(monitor, steps, mask)[:, None]),
        _angle(_unit(start), heading),
        *map(length, injections),
        length(update),
        length(update - parts.endpoint) / (length(update) + EPSILON),
        sum(drifts, 0 * length(end[0])),
        share(parts.attention),
        share(parts.mlp),
    )
    return jnp.where(mask[:, None], jnp.stack(signatures, axis=-1), 0)


def _centres(
    monitor: Monitor, steps: Narrow, mask: Bool[Array, " position"]
) -> Float[Array, "block rank"]:
    if monitor.settings.centre != "stored":
        return jax.vmap(CENTRES[monitor.settings.centre], (0, None))(steps, mask)
    if monitor.frames.centres is None:
        raise ValueError(
            "These frames hold no centres; pass FlowSettings(centre='mean') or fit some."
        )
    return monitor.frames.centres


def _unit(vectors: Narrow) -> Narrow:
    lengths = length(vectors)[..., None]
    return vectors / jnp.where(lengths == 0, 1, lengths)


def _angle(a: Narrow, b: Narrow) -> Float[Array, "block position"]:
    """Between unit vectors. Near 0, the arccosine of their product would lose half its digits."""
    apart, together = length(a - b), length(a + b)
    return 2 * jnp.arctan2(apart, jnp.where((apart == 0) & (together == 0), 1, together))
