"""An orthonormal frame for a stack of directions."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from flowjax.errors import ConfigError
from flowjax.flow.numerics import exact_einsum, length

# A singular value this far below the largest is float32 rounding, and its vector is noise.
# The iteration works on squares, and so resolves less.
_RANK_TOLERANCE, _ITERATED_TOLERANCE = 1e-5, 1e-3
# Competitor spectra have no gap, so the iteration carries many more vectors than it keeps.
_OVERSAMPLING, _ITERATIONS = 4, 5
_TINY = 1e-15
# A mix of unit vectors that is shorter than this adds nothing to their span.
_DEPENDENT = 1e-2


@partial(jax.jit, static_argnames="rank")
def fit_subspace(
    directions: Float[ArrayLike, "direction dim"],
    rank: int = 8,
    mask: Bool[ArrayLike, " direction"] | None = None,
) -> Float[Array, "dim rank"]:
    """The top right singular vectors of the unmasked directions, which are not centred.

    An empty or rank-deficient stack is completed from the first coordinate axes, and each
    vector's largest entry is positive, so the frame always exists and is reproducible.
    """
    stack = jnp.asarray(directions, jnp.float32)
    usable = jnp.isfinite(stack).all(-1) & (True if mask is None else mask)
    stack = jnp.pad(jnp.where(usable[:, None], stack, 0), ((0, max(0, rank - len(stack))), (0, 0)))
    with jax.default_matmul_precision("highest"):
        if len(stack) > stack.shape[1]:  # R has the same right singular vectors
            stack = jnp.linalg.qr(stack, mode="r")
        _, values, vectors = jnp.linalg.svd(stack, full_matrices=False)
    return _frame(vectors, values > _RANK_TOLERANCE * values[0], rank)


def iterate_subspace(
    part: Callable[[Array], Float[Array, "direction dim"]], parts: int | Array, dim: int, rank: int
) -> Float[Array, "dim rank"]:
    """As `fit_subspace`, by subspace iteration on a stack that is read a `part` at a time.

    It takes products and narrow factorisations only, which accelerators batch well. Products
    square the singular values, so vectors a few hundred times weaker than the first are lost.
    """
    width = min(_OVERSAMPLING * rank, dim)

    def total(term: Callable[[Array, Array], Array], basis: Array, *shape: int) -> Array:
        def add(index: Array, so_far: Array) -> Array:
            stack = part(index)
            stack = jnp.where(jnp.isfinite(stack), stack, 0)
            return so_far + term(stack @ basis, stack)

        return lax.fori_loop(0, parts, add, jnp.zeros(shape, jnp.float32))

    def improve(_: Array, basis: Float[Array, "dim width"]) -> Float[Array, "dim width"]:
        return _orthonormal(total(lambda narrow, stack: narrow.T @ stack, basis, width, dim)).T

    with jax.default_matmul_precision("highest"):
        start = np.random.default_rng(0).standard_normal((dim, width), np.float32)
        basis = lax.fori_loop(0, _ITERATIONS, improve, start)
        gram = total(lambda narrow, _: narrow.T @ narrow, basis, width, width)
        basis = jnp.linalg.qr(basis @ jnp.linalg.eigh(gram)[1][:, : -rank - 1 : -1])[0]
        # Measured afresh, since the eigenvalues are squares, in which small values drown.
        squares = total(lambda narrow, _: jnp.sum(narrow**2, axis=0), basis, basis.shape[1])
    return _frame(basis.T, squares > _ITERATED_TOLERANCE**2 * squares[0], rank)


def _orthonormal(vectors: Float[Array, "width dim"]) -> Float[Array, "width dim"]:
    """With the same span; those that are left over shrink towards zero.

    A QR this wide would wake OpenBLAS's threads, which then spin on the cores for 0.1 s.
    """
    vectors /= jnp.maximum(jnp.abs(vectors).max(), _TINY)
    # The first turn to the principal axes evens out the lengths, and the second the angles.
    for shortest in (_TINY, _DEPENDENT):
        vectors = jnp.linalg.eigh(vectors @ vectors.T)[1].T @ vectors
        vectors /= jnp.maximum(length(vectors), shortest)[:, None]
    return vectors


def _frame(
    vectors: Float[Array, "vector dim"], kept: Bool[Array, " vector"], rank: int
) -> Float[Array, "dim rank"]:
    if rank > vectors.shape[1]:
        raise ConfigError(f"A frame of rank {rank} does not fit in {vectors.shape[1]} dimensions.")
    frame = _complete(vectors[:rank], kept[:rank])
    largest = jnp.take_along_axis(frame, jnp.abs(frame).argmax(-1, keepdims=True), axis=-1)
    return (frame * jnp.sign(largest)).T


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
