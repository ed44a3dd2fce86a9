"""The top tokens of a vocabulary readout, without ever holding all of its logits."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from flowjax.flow.numerics import exact_einsum


@partial(jax.jit, static_argnames=("count", "state_chunk", "vocab_chunk"))
def top_tokens(
    states: Float[Array, "*lead dim"],
    unembedding: Float[Array, "vocab dim"],
    count: int,
    state_chunk: int = 1024,
    vocab_chunk: int = 8192,
) -> Int[Array, "*lead count"]:
    """The `count` tokens with the highest readout for each state, best first."""
    vocab = len(unembedding)
    width = min(vocab_chunk, vocab)

    def read(state: Float[Array, " dim"]) -> Int[Array, " count"]:
        def merge(best: tuple[Array, Array], first: Array) -> tuple[tuple[Array, Array], None]:
            # The last chunk steps back to stay in range; its overlap must not count twice.
            start = jnp.minimum(first, vocab - width)
            rows = lax.dynamic_slice_in_dim(unembedding, start, width)
            fresh = start + jnp.arange(width) >= first
            logits = jnp.where(fresh, exact_einsum("d,vd->v", state, rows), -jnp.inf)
            values, tokens = lax.top_k(logits, min(count, width))
            values, kept = lax.top_k(jnp.concatenate([best[0], values]), count)
            return (values, jnp.concatenate([best[1], start + tokens])[kept]), None

        empty = jnp.full(count, -jnp.inf, jnp.float32), jnp.zeros(count, jnp.int32)
        return lax.scan(merge, empty, jnp.arange(0, vocab, width, dtype=jnp.int32))[0][1]

    flat = states.reshape(-1, states.shape[-1])
    tokens = lax.map(read, flat, batch_size=min(state_chunk, len(flat)))
    return tokens.reshape(*states.shape[:-1], count)
