"""How neighbouring frames relate: the rotation between them, and how far they have drifted."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from flowjax.flow.numerics import exact_einsum, factorise_each
from flowjax.flow.windows import Windows

Frame = Float[ArrayLike, "*lead dim rank"]


@jax.jit
def procrustes(source: Frame, target: Frame) -> Float[Array, "*lead rank rank"]:
    """The orthogonal `R` that best carries coordinates in `source` to `target`: `p -> R @ p`."""

    def nearest_rotation(matrix: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            left, _, right = jnp.linalg.svd(matrix, full_matrices=False)
        return exact_einsum("ij,jk->ik", left, right)

    return factorise_each(nearest_rotation, overlap(source, target))


@jax.jit
def geometric_drift(source: Frame, target: Frame) -> Float[Array, " *lead"]:
    """The sine of the largest principal angle between two frames."""
    # From the cosines, equal subspaces would give 5e-4 in float32.
    with jax.default_matmul_precision("highest"):
        return jnp.minimum(jnp.linalg.norm(outside(source, target), ord=2, axis=(-2, -1)), 1)


def overlap(source: Frame, target: Frame) -> Float[Array, "*lead rank rank"]:
    """`targetᵀ source`."""
    return exact_einsum("...di,...dj->...ij", jnp.asarray(target), jnp.asarray(source))


def outside(source: Frame, target: Frame) -> Float[Array, "*lead dim rank"]:
    """The part of `target` that `source` does not span."""
    return jnp.asarray(target) - exact_einsum(
        "...dj,...ij->...di", jnp.asarray(source), overlap(source, target)
    )


def carry_forward(
    coordinates: Float[Array, "boundary position rank"],
    bases: Float[Array, "window dim rank"],
    windows: Windows,
) -> Float[Array, "block position rank"]:
    """`R_b p_b`: where each block starts, in the frame that it ends in."""
    owners = np.asarray(windows.owners)
    crossings = np.flatnonzero(np.diff(owners))
    if not crossings.size:
        return coordinates[:-1]
    turned = exact_einsum("wij,wpj->wpi", procrustes(bases[:-1], bases[1:]), coordinates[crossings])
    return coordinates[:-1].at[crossings].set(turned)
