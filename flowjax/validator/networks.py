"""The validator: from an answer's signatures to a logit for each event, and one for the whole."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from flowjax.flow.numerics import exact_einsum
from flowjax.flow.signatures import SIGNATURES
from flowjax.validator.gru import Gru, linear
from flowjax.validator.settings import ValidatorSettings

Grid = Float[Array, "row block position feature"]
Events = Float[Array, "row block position"]
Mask = Bool[Array, "row position"]

# Signatures are non-negative and span orders of magnitude, so they are standardised as logs.
LOG_FLOOR = 1e-3
_FEATURES = len(SIGNATURES)
_INVALID = -1e30


class Logits(NamedTuple):
    answer: Float[Array, " row"]
    events: Events  # far below any real logit where the event is invalid


class Statistic(nnx.Variable):
    """Measured on the training rows, and left alone by the optimiser."""


class Standardise(nnx.Module):
    """Each (block, feature) on its own log scale."""

    def __init__(self, blocks: int) -> None:
        self.mean = Statistic(jnp.zeros((blocks, _FEATURES), jnp.float32))
        self.deviation = Statistic(jnp.ones((blocks, _FEATURES), jnp.float32))

    def __call__(self, grid: Grid) -> Grid:
        return (jnp.log(grid + LOG_FLOOR) - self.mean[...][:, None]) / self.deviation[...][:, None]


class FlatNetwork(nnx.Module):
    """The paper's: one GRU over all events, every position of block 0, then block 1, and so on."""

    def __init__(self, settings: ValidatorSettings, rngs: nnx.Rngs) -> None:
        self.dropout = settings.dropout
        self.expand = linear(_FEATURES, settings.mlp_width, rngs)
        self.embed = linear(settings.mlp_width, settings.embedding_width, rngs)
        self.norm = _layer_norm(settings.embedding_width, rngs)
        self.gru = Gru(settings.embedding_width, settings.gru_width, rngs)
        self.head = linear(settings.gru_width, 1, rngs)

    def __call__(self, grid: Grid, mask: Mask, key: Array | None) -> Events:
        rows, blocks, positions, _ = grid.shape
        events = grid.reshape(rows, blocks * positions, -1).swapaxes(0, 1)
        hidden = _dropout(jax.nn.gelu(self.expand(events), approximate=False), self.dropout, key)
        states = self.gru(self.norm(self.embed(hidden)), jnp.tile(mask, blocks).T)[1:]
        return self.head(states)[..., 0].T.reshape(rows, blocks, positions)


class CausalNetwork(nnx.Module):
    """Each block embeds its events with weights of its own; a GRU reads their sum along tokens."""

    def __init__(self, blocks: int, settings: ValidatorSettings, rngs: nnx.Rngs) -> None:
        def per_block(inputs: int, outputs: int, scale: float) -> nnx.Param:
            noise = jax.random.normal(rngs.params(), (blocks, inputs, outputs), jnp.float32)
            return nnx.Param(noise * scale / inputs**0.5)

        # The sum starts near zero, so that little noise has to be unlearned from few rows.
        small, width = 0.1 / blocks**0.5, settings.embedding_width
        self.dropout = settings.dropout
        self.expand = per_block(_FEATURES, settings.mlp_width, 1.0)
        self.expand_bias = nnx.Param(jnp.zeros((blocks, 1, settings.mlp_width), jnp.float32))
        self.embed = per_block(settings.mlp_width, width, small)
        self.shortcut = per_block(_FEATURES, width, small)
        self.gru = Gru(width, settings.gru_width, rngs)
        self.head = linear(settings.gru_width, 1, rngs)

    def __call__(self, grid: Grid, mask: Mask, key: Array | None) -> Events:
        hidden = exact_einsum("rbpf,bfh->rbph", grid, self.expand[...]) + self.expand_bias[...]
        paths = [(jax.nn.relu(hidden), self.embed[...]), (grid, self.shortcut[...])]
        summed = jnp.add(*(exact_einsum("rbpi,bie->pre", x, weights) for x, weights in paths))
        summed = _dropout(summed, self.dropout, key)
        states = self.gru(summed, mask.T)

        def logits_from(inputs: Array) -> Array:
            return self.head(self.gru.step(states[:-1], self.gru.input(inputs))).sum()

        # A position's logit goes to the block whose embedding raises it most, to first order.
        # The other blocks get less by as much as they contribute less.
        slopes = jax.grad(logits_from)(summed)
        shares = jnp.add(
            *(exact_einsum("rbpi,bie,pre->rbp", x, weights, slopes) for x, weights in paths)
        )
        behind = jax.lax.stop_gradient(shares - shares.max(axis=1, keepdims=True))
        return self.head(states[1:])[..., 0].T[:, None] + behind


class Validator(nnx.Module):
    """Scores batches of signature grids. Higher means more likely hallucinated."""

    def __init__(
        self, blocks: int, settings: ValidatorSettings = ValidatorSettings(), *, rngs: nnx.Rngs
    ) -> None:
        self.blocks, self.settings = blocks, settings
        standardised, flat = settings.inputs == "standardised", settings.network == "flat"
        self.inputs = Standardise(blocks) if standardised else _layer_norm(_FEATURES, rngs)
        self.network = (
            FlatNetwork(settings, rngs) if flat else CausalNetwork(blocks, settings, rngs)
        )

    def __call__(
        self, grid: Grid, mask: Mask | None = None, dropout_key: Array | None = None
    ) -> Logits:
        """`mask` marks the monitored positions. Dropout applies only when it has a key."""
        mask = jnp.ones_like(grid[:, 0, :, 0], bool) if mask is None else mask
        if self.settings.evidence == "reading":  # the first position has read no answer token
            mask &= jnp.cumsum(mask, axis=1) > 1
        valid = mask[:, None]
        events = self.network(self.inputs(jnp.where(valid[..., None], grid, 0)), mask, dropout_key)
        events = jnp.where(valid, events, _INVALID)
        pool = jnp.max if self.settings.pooling == "max" else jax.nn.logsumexp
        return Logits(pool(events, axis=(1, 2)), events)


def _layer_norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=1e-5, use_fast_variance=False, rngs=rngs)


def _dropout(values: Array, rate: float, key: Array | None) -> Array:
    if key is None or rate == 0:
        return values
    return jnp.where(jax.random.bernoulli(key, 1 - rate, values.shape), values / (1 - rate), 0)
