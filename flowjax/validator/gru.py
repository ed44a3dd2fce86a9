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
        self,
        inputs: Float[Array, "step *lead inputs"],
        valid: Bool[Array, "step *lead"],
        offset: Float[Array, "*lead width"] | float = 0.0,
    ) -> Float[Array, "step_and_one *lead width"]:
        """The initial state plus `offset`, then the state after each step."""

        def advance(state: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
            driven, counts = given
            state = jnp.where(counts[..., None], self.step(state, driven), state)
            return state, state

        # The zeros shard it as the inputs are.
        start = self.initial[...] + offset + jnp.zeros_like(inputs[0, ..., :1])
        # The input projection has no recurrence, so it is one large product outside the loop.
        _, states = lax.scan(advance, start, (self.input(inputs), valid))
        return jnp.concatenate([start[None], states])

    def step(
        self, state: Float[Array, "*lead width"], driven: Float[Array, "*lead gates"]
    ) -> Float[Array, "*lead width"]:
        """The next state, for inputs that have been through `self.input`."""
        reset_in, keep_in, new_in = jnp.split(driven, 3, axis=-1)
        recurrent = exact_einsum("...w,wv->...v", state, self.recurrent[...])
        reset, keep, new = jnp.split(recurrent, 3, axis=-1)
        new = jnp.tanh(new_in + jax.nn.sigmoid(reset_in + reset) * (new + self.candidate_bias[...]))
        return new + jax.nn.sigmoid(keep_in + keep) * (state - new)
