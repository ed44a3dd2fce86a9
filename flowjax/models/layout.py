"""Where tokens sit in a batch, and which may attend to which."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Layout(NamedTuple):
    """The token in slot `j` is visible from slots `j <= i < reach[j]`.

    That one rule covers padding, several rows packed into a lane, and rows that share a prefix:
    lay a prefix tree out depth first, and let each token reach to the end of its subtree.
    """

    positions: Int[Array, "batch token"]
    reach: Int[Array, "batch token"]
    lengths: Int[Array, " batch"]  # true row lengths, from which LongRoPE picks its table

    @classmethod
    def from_batch(cls, batch: Any) -> "Layout":
        """The layout of a packed batch, still on the host."""
        return cls(batch.positions, batch.reach, batch.lengths)

    @classmethod
    def from_mask(cls, mask: Bool[Array, "batch token"]) -> "Layout":
        """One row a lane, padded on either side. Padding sees itself, so it stays finite."""
        slots = jnp.arange(mask.shape[1])
        return cls(
            positions=jnp.maximum(jnp.cumsum(mask, axis=1) - 1, 0),
            reach=jnp.where(mask, mask.shape[1], slots + 1),
            lengths=mask.sum(axis=1),
        )


class Places(NamedTuple):
    """The slots, positions and reach of a run of queries or keys."""

    slots: Int[Array, "*tile batch token"]
    positions: Int[Array, "*tile batch token"]
    reach: Int[Array, "*tile batch token"]


def visible(queries: Places, keys: Places, window: int | None) -> Bool[Array, "batch query key"]:
    """The attention mask between some queries and some keys."""
    slots = queries.slots[..., :, None]
    mask = (keys.slots[..., None, :] <= slots) & (slots < keys.reach[..., None, :])
    if window is not None:
        mask &= queries.positions[..., :, None] - keys.positions[..., None, :] < window
    return mask


def pick(stream: Array, slots: Int[Array, "batch position"] | None) -> Array:
    """Each lane's own `slots` of an array shaped [batch, token, ...]; with none given, all."""
    if slots is None:
        return stream
    slots = slots.reshape(*slots.shape, *[1] * (stream.ndim - 2))
    return jnp.take_along_axis(stream, slots, axis=1, mode="promise_in_bounds")
