"""The top tokens of a vocabulary readout, without ever holding all of its logits."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from flowjax.flow.numerics import contract

_GROUP = 64  # tokens


@partial(jax.jit, static_argnames=("count", "state_chunk"))
def top_tokens(
    states: Float[Array, "*lead dim"],
    unembedding: Float[Array, "vocab dim"],
    count: int,
    state_chunk: int = 256,
) -> Int[Array, "*lead count"]:
    """The `count` tokens with the highest readout for each state, best first."""

    def best(logits: Float[Array, " vocab"]) -> Int[Array, " count"]:
        padded = jnp.pad(logits, (0, -len(logits) % _GROUP), constant_values=-jnp.inf)
        groups = padded.reshape(-1, _GROUP)
        # The best tokens lie in the groups with the best maxima, which spares most of the search.
        chosen = jnp.sort(lax.top_k(groups.max(axis=1), min(count, len(groups)))[1])
        group, member = jnp.divmod(lax.top_k(groups[chosen].ravel(), count)[1], _GROUP)
        return chosen[group] * _GROUP + member

    def read(chunk: Float[Array, "state dim"]) -> Int[Array, "state count"]:
        # Tied to the chunk, so that a CPU does not transpose the whole table ahead of the loop.
        table, chunk = lax.optimization_barrier((unembedding, chunk))
        return jax.vmap(best)(contract("sd,vd->sv", chunk, table))

    flat = states.reshape(-1, states.shape[-1])
    # Chunks of equal size, since a small last one would read the whole unembedding for little.
    size = -(-len(flat) // -(-len(flat) // state_chunk))
    chunks = jnp.pad(flat, ((0, -len(flat) % size), (0, 0))).reshape(-1, size, flat.shape[1])
    return lax.map(read, chunks).reshape(-1, count)[: len(flat)].reshape(*states.shape[:-1], count)
