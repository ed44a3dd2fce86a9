"""Chooses the next token, with `transformers`' order: penalty, temperature, top-k, top-p."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from flowjax.errors import ConfigError, require_positive


@dataclass(frozen=True)
class Sampling:
    """Greedy at temperature 0. The repetition penalty applies to greedy decoding too."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "top_p repetition_penalty")
        if not (self.temperature >= 0 and self.top_k >= 0 and self.top_p <= 1):
            raise ConfigError("temperature and top_k must be 0 or more, and top_p at most 1.")
        if self.temperature == 0 and (self.top_k or self.top_p < 1):
            raise ConfigError("top_k and top_p apply only to sampling; set a temperature above 0.")


def shaped_logits(
    logits: Float[Array, " vocab"], tokens: Int[Array, " slot"], length: Array, sampling: Sampling
) -> Float[Array, " vocab"]:
    """The logits to choose from, after the first `length` of `tokens`."""
    vocab = len(logits)
    if (penalty := sampling.repetition_penalty) != 1:
        used = jnp.where(jnp.arange(len(tokens)) < length, tokens, vocab)
        seen = jnp.zeros(vocab, bool).at[used].set(True, mode="drop")
        logits = jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
    if sampling.temperature == 0:
        return logits
    logits /= sampling.temperature
    if not sampling.top_k and sampling.top_p == 1:
        return logits
    best = lax.top_k(logits, min(sampling.top_k or vocab, vocab))[0]
    if sampling.top_p < 1:
        probabilities = jax.nn.softmax(best)
        best = jnp.where(jnp.cumsum(probabilities) - probabilities < sampling.top_p, best, jnp.inf)
    return jnp.where(logits >= best.min(), logits, -jnp.inf)


def next_token(
    logits: Float[Array, " vocab"],
    tokens: Int[Array, " slot"],
    length: Array,
    key_data: UInt32[Array, " 2"],
    sampling: Sampling,
) -> Int[Array, ""]:
    """The draw depends on the row's key and the position alone, so batching changes nothing."""
    logits = shaped_logits(logits, tokens, length, sampling)
    if sampling.temperature == 0:
        return _first_highest(logits)
    key = jax.random.fold_in(jax.random.wrap_key_data(key_data, impl="threefry2x32"), length)
    return jax.random.categorical(key, logits).astype(jnp.int32)


def _first_highest(logits: Float[Array, " vocab"]) -> Int[Array, ""]:
    """`argmax`, as two plain maxima, which a CPU runs seven times as fast."""
    highest, last = lax.optimization_barrier(logits.max()), len(logits) - 1
    from_end = jnp.where(logits == highest, last - jnp.arange(len(logits), dtype=jnp.float32), 0)
    return last - lax.optimization_barrier(from_end).max().astype(jnp.int32)
