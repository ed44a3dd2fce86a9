"""A masked GRU."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float

from flowjax.flow.numerics import exact_einsum


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    # At full precision, so that a detector scores alike on every device.
    return nnx.Linear(inputs, outputs, precision=lax.Precision.HIGHEST, rngs=rngs)


class Gru(nnx.Module):
    """One layer with a learned initial state. An invalid step leaves the state untouched."""

    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.input = linear(inputs, 3 * width, rngs)
        self.recurrent = nnx.Param(
            nnx.initializers.lecun_normal()(rngs.params(), (width, 3 * width))
        )
        self.candidate_bias = nnx.Param(jnp.zeros(width, jnp.float32))
        self.initial = nnx.Param(jnp.zeros(width, jnp.float32))

    def __call__(
        self, inputs: Float[Array, "step *lead inputs"], valid: Bool[Array, "step *lead"]
    ) -> Float[Array, "step *lead width"]:
        recurrent, bias, initial = self.recurrent[...], self.candidate_bias[...], self.initial[...]

        def step(state: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
            driven, counts = given
            reset_in, keep_in, candidate_in = jnp.split(driven, 3, axis=-1)
            reset, keep, candidate = jnp.split(
                exact_einsum("...w,wv->...v", state, recurrent), 3, -1
            )
            candidate = jnp.tanh(
                candidate_in + jax.nn.sigmoid(reset_in + reset) * (candidate + bias)
            )
            moved = candidate + jax.nn.sigmoid(keep_in + keep) * (state - candidate)
            state = jnp.where(counts[..., None], moved, state)
            return state, state

        start = jnp.broadcast_to(initial, (*inputs.shape[1:-1], len(initial)))
        # The input projection has no recurrence, so it is one large product outside the loop.
        return lax.scan(step, start, (self.input(inputs), valid))[1]
