"""The boundary norms that states are measured through."""

from dataclasses import dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flowjax.flow.numerics import exact_einsum, inner
from flowjax.flow.settings import FlowSettings


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BoundaryNorms:
    """`N_b(h) - β_b` for each boundary. Bias-centring cancels `β_b`, so it is not held."""

    gains: Float[Array, "boundary dim"]
    eps: float = field(default=1e-5, metadata={"static": True})
    kind: Literal["rms", "layer", "identity"] = field(default="rms", metadata={"static": True})

    def monitored(self, settings: FlowSettings) -> "BoundaryNorms":
        """These norms, or none at all where the settings ask for raw states."""
        if settings.states == "raw":
            return BoundaryNorms(jnp.ones_like(self.gains), self.eps, "identity")
        return self

    def remove_mean(self, vectors: Float[Array, "*lead dim"]) -> Float[Array, "*lead dim"]:
        vectors = vectors.astype(jnp.float32)
        return vectors - vectors.mean(-1, keepdims=True) if self.kind == "layer" else vectors

    def inverse_scale(self, mean_square: Float[Array, " *lead"]) -> Float[Array, " *lead"]:
        if self.kind == "identity":
            return jnp.ones_like(mean_square)
        return jax.lax.rsqrt(mean_square + self.eps)

    @jax.jit
    def centred(
        self, boundary: int | Array, h: Float[Array, "*lead dim"]
    ) -> Float[Array, "*lead dim"]:
        """The bias-centred state `z_b`."""
        h = self.remove_mean(h)
        return h * self.inverse_scale(inner(h, h)[..., None] / h.shape[-1]) * self.gains[boundary]

    @jax.jit
    def coordinates(
        self, boundary: int | Array, h: Float[Array, "*lead dim"], frame: Float[Array, "dim rank"]
    ) -> Float[Array, "*lead rank"]:
        """`Uᵀ z_b`, without writing out `z_b`."""
        h = self.remove_mean(h)
        projected = exact_einsum("...d,dk->...k", h, self.gains[boundary][:, None] * frame)
        return projected * self.inverse_scale(inner(h, h)[..., None] / h.shape[-1])
