"""Masked centres of a set of values. With no valid entry each is 0."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from flowjax.flow.numerics import EPSILON, length

Points = Float[Array, "point width"]
Mask = Bool[Array, " point"]

_WEISZFELD_STEPS = 64


@jax.jit
def masked_median(points: Points, mask: Mask) -> Float[Array, " width"]:
    """The coordinate-wise median, which depends on the basis."""
    ordered = jnp.sort(jnp.where(mask[:, None], points, jnp.inf), axis=0)
    count = mask.sum()
    return jnp.where(count > 0, (ordered[(count - 1) // 2] + ordered[count // 2]) / 2, 0)


def masked_mean(points: Points, mask: Mask) -> Float[Array, " width"]:
    return jnp.where(mask[:, None], points, 0).sum(0) / jnp.maximum(mask.sum(), 1)


def geometric_median(points: Points, mask: Mask) -> Float[Array, " width"]:
    """The point with the least total distance to the others, by Weiszfeld's iteration."""
    points = jnp.where(mask[:, None], points, 0)

    def step(_: Array, centre: Float[Array, " width"]) -> Float[Array, " width"]:
        weights = mask / (length(points - centre) + EPSILON)
        return (weights[:, None] * points).sum(0) / jnp.where(mask.any(), weights.sum(), 1)

    return lax.fori_loop(0, _WEISZFELD_STEPS, step, masked_mean(points, mask))


CENTRES: dict[str, Callable[[Points, Mask], Array]] = {
    "median": masked_median,
    "mean": masked_mean,
    "geometric_median": geometric_median,
}
