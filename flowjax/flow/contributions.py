"""What attention and the MLP each contribute to a step, seen through the next boundary's norm.

`Uᵀ N(h + a·o + c·m)` depends on the wide vectors only through their projections and inner
products, so the Jacobian-vector products are taken of a function of the two scalars `(a, c)`.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flowjax.flow.norms import BoundaryNorms
from flowjax.flow.numerics import exact_einsum, inner

Wide = Float[Array, "*lead dim"]


class Path(NamedTuple):
    """All that the norm needs to know of `(h, o, m)`."""

    projections: tuple[Float[Array, "*lead rank"], ...]  # of each, on the gain-scaled frame
    products: tuple[Float[Array, " *lead"], ...]  # hh, ho, hm, oo, om, mm, over the width


class Contributions(NamedTuple):
    """`attention + mlp` is the effective update; `endpoint` is its linearisation at the output."""

    attention: Float[Array, "*lead rank"]
    mlp: Float[Array, "*lead rank"]
    endpoint: Float[Array, "*lead rank"]


@partial(jax.jit, static_argnames="nodes")
def component_contributions(
    state: Wide,
    attention: Wide,
    mlp: Wide,
    frame: Float[Array, "dim rank"],
    norms: BoundaryNorms,
    boundary: int | Array,
    nodes: int = 3,
) -> Contributions:
    """`q_o` and `q_m` of the block that takes `state` to `boundary`, by Simpson's rule."""
    _, path = reduce_block(state, attention, mlp, frame, norms, boundary)
    return integrate_path(path, norms, nodes)


@jax.jit
def reduce_block(
    state: Wide,
    attention: Wide,
    mlp: Wide,
    frame: Float[Array, "dim rank"],
    norms: BoundaryNorms,
    boundary: int | Array,
) -> tuple[tuple[Float[Array, "*lead rank"], ...], Path]:
    """Both injections in the frame, and the path."""
    # With the mean taken out of the frame, one product a stream serves both.
    scaled = norms.remove_mean(norms.gains[boundary] * frame.T).T
    project, both = partial(exact_einsum, "...d,dk->...k"), jnp.concatenate([frame, scaled], axis=1)
    plain, through_norm = zip(
        *(jnp.split(project(part, both), 2, axis=-1) for part in (attention, mlp)), strict=True
    )
    parts = [norms.remove_mean(part) for part in (state, attention, mlp)]
    return plain, Path(
        (project(state, scaled), *through_norm),
        tuple(inner(parts[i], parts[j]) / len(frame) for i in range(3) for j in range(i, 3)),
    )


def integrate_path(path: Path, norms: BoundaryNorms, nodes: int) -> Contributions:
    if nodes < 3 or nodes % 2 == 0:
        raise ValueError(f"Simpson's rule needs an odd number of nodes, at least 3, not {nodes}.")
    (h, o, m), (hh, ho, hm, oo, om, mm) = path

    def coordinates(a: Array, c: Array) -> Float[Array, "*lead rank"]:
        mean_square = hh + 2 * (a * ho + c * hm + a * c * om) + a * a * oo + c * c * mm
        # Rounding can take a sum that cancels just below zero.
        return (h + a * o + c * m) * norms.inverse_scale(jnp.maximum(mean_square, 0))[..., None]

    def slopes(alpha: float) -> list[Any]:
        return [jax.jvp(coordinates, (alpha, alpha), way)[1] for way in ((1.0, 0.0), (0.0, 1.0))]

    # Written out node by node, the sums fuse into one loop over the positions.
    sampled = [slopes(node / (nodes - 1)) for node in range(nodes)]
    weights = [1, *[4, 2] * (nodes // 2 - 1), 4, 1]
    attention, mlp = (
        sum(weight * slope for weight, slope in zip(weights, part, strict=True)) / (3 * (nodes - 1))
        for part in zip(*sampled, strict=True)
    )
    return Contributions._make((attention, mlp, sum(sampled[-1])))
