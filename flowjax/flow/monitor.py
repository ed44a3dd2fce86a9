"""Reduces a block's wide vectors to the few numbers that the signatures need."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flowjax.flow.contributions import Path, reduce_block
from flowjax.flow.frames import Frames
from flowjax.flow.norms import BoundaryNorms
from flowjax.flow.numerics import EPSILON, exact_einsum, inner, root
from flowjax.flow.settings import FlowSettings
from flowjax.flow.transport import outside
from flowjax.flow.windows import depth_windows

Wide = Float[Array, "*lead dim"]


class BoundaryView(NamedTuple):
    coordinates: Float[Array, "*lead rank"]  # p_b
    drift: Float[Array, " *lead"] | None  # χ_j, where the boundary anchors window j


class BlockView(NamedTuple):
    entry: BoundaryView
    injections: tuple[Float[Array, "*lead rank"], ...]  # Uᵀo and Uᵀm
    path: Path


class Monitor:
    """Given frames, `block` can observe a forward pass, so that no wide state outlives it."""

    def __init__(self, norms: BoundaryNorms, frames: Frames, settings: FlowSettings) -> None:
        self.norms, self.frames, self.settings = norms.monitored(settings), frames, settings
        self.windows = depth_windows(len(norms.gains) - 1, settings)
        if len(frames.bases) != len(self.windows.starts):
            raise ValueError(
                f"These settings give {len(self.windows.starts)} windows, "
                f"but there are {len(frames.bases)} frames."
            )

    def boundary(self, boundary: int, state: Wide) -> BoundaryView:
        frame = self.frames.bases[self.windows.owners[boundary]]
        coordinates = self.norms.coordinates(boundary, state, frame)
        if boundary not in self.windows.anchors:
            return BoundaryView(coordinates, None)
        window, z = self.windows.anchors.index(boundary), self.norms.centred(boundary, state)
        return BoundaryView(coordinates, anchored_drift(z, *self.frames.bases[window : window + 2]))

    def block(self, block: int, state: Wide, attention: Wide, mlp: Wide) -> BlockView:
        target = self.frames.bases[self.windows.owners[block + 1]]
        injections, path = reduce_block(state, attention, mlp, target, self.norms, block + 1)
        return BlockView(self.boundary(block, state), injections, path)


@jax.jit
def anchored_drift(
    z: Wide, source: Float[Array, "dim rank"], target: Float[Array, "dim rank"]
) -> Float[Array, " *lead"]:
    """`χ = ‖(P_target - P_source) z‖ / (‖z‖ + ε)`, from narrow projections alone."""
    # Split into its parts inside and outside the target, the difference is a sum of squares.
    # Expanded directly it would be a difference of squares, which cancels for close frames.
    missed, gained = outside(target, source), outside(source, target)
    inside = _project(z, gained)
    coordinates = _project(z, source)
    gram = exact_einsum("di,dj->ij", missed, missed)
    squared = jnp.sum(inside**2 + coordinates * _project(coordinates, gram), -1)
    return root(squared) / (root(inner(z, z)) + EPSILON)


def _project(vectors: Wide, frame: Float[Array, "dim rank"]) -> Float[Array, "*lead rank"]:
    return exact_einsum("...d,dk->...k", vectors, frame)
