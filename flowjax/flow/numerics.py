"""The primitives that keep the geometry precise and differentiable."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

EPSILON = 1e-6


def exact_einsum(subscripts: str, *operands: Array) -> Array:
    """An einsum in true float32: by default GPUs would use TF32 and TPUs bfloat16."""
    operands = tuple(operand.astype(jnp.float32) for operand in operands)
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def contract(subscripts: str, activations: Array, weights: Array) -> Array:
    """An einsum in the weights' dtype that accumulates and returns float32."""
    # Accelerators round float32 operands unless told not to.
    precision = lax.Precision.HIGHEST if weights.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts,
        activations.astype(weights.dtype),
        weights,
        precision=precision,
        preferred_element_type=jnp.float32,
    )


@jax.custom_jvp
def to_bfloat16(values: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    """`astype`, for float32 values out of an exponential, which a CPU's own cast slows twofold."""

    def by_bits(values: Array) -> Array:
        bits = lax.bitcast_convert_type(lax.reduce_precision(values, 8, 7), jnp.uint32)
        return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)

    return lax.platform_dependent(values, cpu=by_bits, default=lambda x: x.astype(jnp.bfloat16))


to_bfloat16.defjvps(lambda tangent, *_: tangent.astype(jnp.bfloat16))


def inner(a: Float[Array, "*lead dim"], b: Float[Array, "*lead dim"]) -> Float[Array, " *lead"]:
    """Of wide vectors. As a product and a sum, a CPU takes 15 times as long over a lone lane."""
    return exact_einsum("...d,...d->...", a, b)


def factorise_each(
    function: Callable[[Array], Array], matrices: Float[Array, "*lead row column"]
) -> Array:
    """A CPU's batched factorisations wait on its thread pool, so two at once can deadlock."""
    flat = matrices.reshape(-1, *matrices.shape[-2:])
    found = lax.platform_dependent(flat, cpu=partial(lax.map, function), default=jax.vmap(function))
    return found.reshape(*matrices.shape[:-2], *found.shape[1:])


def root(squared: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    """The square root, with a gradient of 0 at 0 where `jnp.sqrt` has none."""
    return jnp.where(squared <= 0, 0, jnp.sqrt(jnp.where(squared <= 0, 1, squared)))


def length(vectors: Float[Array, "*lead width"]) -> Float[Array, " *lead"]:
    return root(jnp.sum(vectors * vectors, axis=-1))
