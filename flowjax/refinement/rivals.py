"""Makes a row take a competitor of the token that it chose before."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from flowjax.decoding.riders import Logits, Rider
from flowjax.decoding.state import Rows


class Fork(NamedTuple):
    length: Int[Array, " *row"]  # of the row when it forks
    avoided: Int[Array, " *row"]  # the token that it took there before
    rank: Int[Array, " *row"]  # 1 for the likeliest other token; 0 leaves the choice alone


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Forking(Rider):
    """Its notes are a `Fork`."""

    ranks: int = field(metadata={"static": True})

    def steer(self, notes: Fork, rows: Rows, logits: Logits) -> Logits:
        forks = (notes.rank > 0) & (notes.length == rows.lengths) & rows.unfinished
        vocabulary = jnp.arange(logits.shape[1])

        def forced() -> Logits:
            others = jnp.where(vocabulary == notes.avoided[:, None], -jnp.inf, logits)
            best = lax.top_k(others, self.ranks)[1]
            chosen = jnp.take_along_axis(best, jnp.maximum(notes.rank[:, None] - 1, 0), axis=1)
            return jnp.where(forks[:, None] & (vocabulary != chosen), -jnp.inf, logits)

        return lax.cond(forks.any(), forced, lambda: logits)
