"""An orthonormal frame for a stack of directions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from flowjax.errors import ConfigError
from flowjax.flow.numerics import exact_einsum, length

# A singular value this far below the largest is float32 rounding, and its vector is noise.
_RANK_TOLERANCE = 1e-5
# Competitor spectra have no gap, so the iteration carries many more vectors than it keeps.
_OVERSAMPLING, _ITERATIONS = 4, 5


@partial(jax.jit, static_argnames=("rank", "exact"))
def fit_subspace(
    directions: Float[ArrayLike, "direction dim"],
    rank: int = 8,
    mask: Bool[ArrayLike, " direction"] | None = None,
    exact: bool = True,
) -> Float[Array, "dim rank"]:
    """The top right singular vectors of the unmasked directions, which are not centred.

    An empty or rank-deficient stack is completed from the first coordinate axes, and each
    vector's largest entry is positive, so the frame always exists and is reproducible.
    Without `exact`, a large stack is first cut down by subspace iteration.
    """
    stack = jnp.asarray(directions, jnp.float32)
    count, dim = stack.shape
    if rank > dim:
        raise ConfigError(f"A frame of rank {rank} does not fit in {dim} dimensions.")
    usable = jnp.isfinite(stack).all(-1) & (True if mask is None else mask)
    stack = jnp.pad(jnp.where(usable[:, None], stack, 0), ((0, max(0, rank - count)), (0, 0)))
    with jax.default_matmul_precision("highest"):
        if exact or min(count, dim) <= _OVERSAMPLING * rank:
            values, vectors = _right_singular(stack)
        else:
            values, vectors = _iterated(stack, _OVERSAMPLING * rank)

    frame = _complete(vectors[:rank], values[:rank] > _RANK_TOLERANCE * values[0])
    largest = jnp.take_along_axis(frame, jnp.abs(frame).argmax(-1, keepdims=True), axis=-1)
    return (frame * jnp.sign(largest)).T


def _right_singular(stack: Float[Array, "direction dim"]) -> tuple[Array, Array]:
    if len(stack) > stack.shape[1]:  # R has the same right singular vectors, and spares the left
        stack = jnp.linalg.qr(stack, mode="r")
    _, values, vectors = jnp.linalg.svd(stack, full_matrices=False)
    return values, vectors


def _iterated(stack: Float[Array, "direction dim"], width: int) -> tuple[Array, Array]:
    """Products and narrow factorisations only, which accelerators batch well."""

    def improve(_: Array, basis: Float[Array, "dim width"]) -> Float[Array, "dim width"]:
        return jnp.linalg.qr(((stack @ basis).T @ stack).T)[0]

    start = np.random.default_rng(0).standard_normal((stack.shape[1], width), np.float32)
    basis = lax.fori_loop(0, _ITERATIONS, improve, jnp.asarray(start))
    narrow = stack @ basis
    rotation = jnp.linalg.eigh(narrow.T @ narrow)[1][:, ::-1]
    # Measured afresh, since the eigenvalues are squares, in which small values drown.
    return length((narrow @ rotation).T), (basis @ rotation).T


def _complete(
    vectors: Float[Array, "rank dim"], kept: Bool[Array, " rank"]
) -> Float[Array, "rank dim"]:
    axes = jnp.eye(len(vectors), vectors.shape[1], dtype=jnp.float32)

    def extend(index: Array, frame: Float[Array, "rank dim"]) -> Float[Array, "rank dim"]:
        # The frame so far has fewer than `rank` vectors, so some axis stands well clear of it.
        rest = axes - exact_einsum("ar,rd->ad", frame[:, : len(axes)].T, frame)
        clearest = rest[length(rest).argmax()]
        return frame.at[index].set(
            jnp.where(kept[index], vectors[index], clearest / length(clearest))
        )

    return lax.fori_loop(0, len(vectors), extend, jnp.zeros_like(vectors))
