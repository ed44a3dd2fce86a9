"""A masked GRU."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float

from flowjax.flow.numerics import exact_einsum

State = Float[Array, "*lead width"]
Gates = Float[Array, "*lead gates"]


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
        # The zeros shard it as the inputs are.
        start = self.initial[...] + offset + jnp.zeros_like(inputs[0, ..., :1])
        # The input projection has no recurrence, so it is one large product outside the loop.
        return _states(
            self.recurrent[...], self.candidate_bias[...], start, self.input(inputs), valid
        )

    def step(self, state: State, driven: Gates) -> State:
        """The next state, for inputs that have been through `self.input`."""
        return _step(state, driven, _recur(state, self.recurrent[...]), self.candidate_bias[...])


def _recur(state: State, matrix: Float[Array, "width gates"]) -> Gates:
    return exact_einsum("...w,wv->...v", state, matrix)


def _step(state: State, driven: Gates, recurrent: Gates, bias: Float[Array, " width"]) -> State:
    reset_in, keep_in, new_in = jnp.split(driven, 3, axis=-1)
    reset, keep, new = jnp.split(recurrent, 3, axis=-1)
    new = jnp.tanh(new_in + jax.nn.sigmoid(reset_in + reset) * (new + bias))
    return new + jax.nn.sigmoid(keep_in + keep) * (state - new)


def _scan(
    matrix: Array,
    bias: Array,
    start: State,
    driven: Gates,
    valid: Array,
    nudges: Gates | None = None,
) -> State:
    """`nudges` are added to each step's recurrent product."""

    def advance(state: State, given: tuple[Gates, Array, Gates | None]) -> tuple[State, State]:
        driven, counts, nudge = given
        recurrent = _recur(state, matrix) + (0 if nudge is None else nudge)
        state = jnp.where(counts[..., None], _step(state, driven, recurrent, bias), state)
        return state, state

    return jnp.concatenate([start[None], lax.scan(advance, start, (driven, valid, nudges))[1]])


_states = jax.custom_jvp(_scan)


@_states.defjvp
def _states_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[State, State]:
    """The matrix's gradient is then one product after the loop, and no sum inside it."""
    matrix, bias, start, driven, valid, _ = primals

    def run(bias: Array, start: State, driven: Gates, nudges: Gates) -> State:
        return _scan(matrix, bias, start, driven, valid, nudges)

    states, linear_map = jax.linearize(run, bias, start, driven, jnp.zeros_like(driven))
    return states, linear_map(*tangents[1:4], _recur(states[:-1], tangents[0]))
