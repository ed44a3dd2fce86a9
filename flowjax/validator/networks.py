"""The two networks that turn prepared evidence into logits."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float

from flowjax.evidence.channels import Evidence, state_blocks
from flowjax.evidence.names import BLOCK_CHANNELS
from flowjax.flow.numerics import exact_einsum, inner
from flowjax.validator.gru import Gru, linear
from flowjax.validator.settings import ValidatorSettings

Mask = Bool[Array, "row position"]
Shapes = Mapping[str, tuple[int, ...]]

# Far below any real logit.
INVALID = -1e30
# The share of its past that recent suspicion keeps at each token.
_PERSISTENCE = 0.8
# A short answer is judged as a whole. Past this length that overfits, and the peak takes over.
_WHOLE_POSITIONS = 36


class Trail(NamedTuple):
    """What a causal network makes of each position, given only the positions up to it."""

    memory: Float[Array, "*row position width"]  # all that the next position needs; zeros begin
    answer: Float[Array, "*row position"]  # the logit of the answer, if it ended here
    token: Float[Array, "*row position"]
    events: Float[Array, "*row position block"]
    novelty: Float[Array, "*row position"]  # the inputs' mean square, which is 1 in training


class FlatNetwork(nnx.Module):
    """The paper's: one GRU over all events, every position of block 0, then block 1, and so on."""

    def __init__(self, shapes: Shapes, settings: ValidatorSettings, rngs: nnx.Rngs) -> None:
        self.dropout, features = settings.dropout, shapes["signatures"][-1]
        self.input_norm = _layer_norm(features, rngs)
        self.expand = linear(features, settings.mlp_width, rngs)
        self.embed = linear(settings.mlp_width, settings.embedding_width, rngs)
        self.norm = _layer_norm(settings.embedding_width, rngs)
        self.gru = Gru(settings.embedding_width, settings.gru_width, rngs)
        self.head = linear(settings.gru_width, 1, rngs)

    def __call__(
        self, inputs: Evidence, mask: Mask, key: Array | None
    ) -> Float[Array, "row position block"]:
        rows, positions, blocks, _ = inputs["signatures"].shape
        events = inputs["signatures"].transpose(2, 1, 0, 3).reshape(blocks * positions, rows, -1)
        hidden = jax.nn.gelu(self.expand(self.input_norm(events)), approximate=False)
        embedded = self.norm(self.embed(_dropout(hidden, self.dropout, key)))
        states = self.gru(embedded, jnp.tile(mask, blocks).T)[1:]
        return self.head(states).reshape(blocks, positions, rows).T


class CausalNetwork(nnx.Module):
    """Each block reads its events out with weights of its own; a GRU follows their sum."""

    def __init__(
        self, blocks: int, shapes: Shapes, settings: ValidatorSettings, rngs: nnx.Rngs
    ) -> None:
        self.blocks, self.dropout, width = blocks, settings.dropout, settings.embedding_width
        # Readouts start at zero, so that no noise has to be unlearned from few rows.
        self.readouts = nnx.Dict(
            {
                name: nnx.Param(jnp.zeros((*shape, width), jnp.float32))
                for name, shape in shapes.items()
            }
        )
        self.gru = Gru(width, settings.gru_width, rngs)
        self.token_head = linear(settings.gru_width + width, 1, rngs)
        self.answer_head = linear(settings.gru_width + width + 2, 1, rngs)
        # It starts from the peak alone, which the many token labels train well.
        self.answer_head.kernel[...] *= 0
        self.peak_offset = nnx.Param(jnp.full(1, -1.0, jnp.float32))

    @property
    def memory_width(self) -> int:
        """The GRU's state, the sum of embeddings, recent suspicion, its peak, and a count."""
        return self.answer_head.in_features + 1

    def __call__(
        self, inputs: Evidence, mask: Mask, memory: Float[Array, "row width"], key: Array | None
    ) -> Trail:
        # Adam moves every weight alike, so a wide channel would otherwise drown a narrow one.
        weights = {name: w[...] / np.sqrt(w[..., 0].size) for name, w in self.readouts.items()}
        embedded = sum(
            exact_einsum("rpf,fe->rpe", x.reshape(*mask.shape, -1), w.reshape(-1, w.shape[-1]))
            for x, w in ((inputs[name], weights[name]) for name in weights)
        )
        embedded = _dropout(jnp.asarray(embedded), self.dropout, key)

        width = len(self.gru.initial)
        edges = [width, *range(self.memory_width - 3, self.memory_width)]
        state, total, recent, peak, count = jnp.split(memory[:, None], edges, axis=-1)
        states = self.gru(embedded.swapaxes(0, 1), mask.T, state[:, 0]).swapaxes(0, 1)

        def token_logits(after: Array, embedded: Array) -> Array:
            return self.token_head(jnp.concatenate([after, embedded], axis=-1))

        tokens, valid = token_logits(states[:, 1:], embedded), mask[..., None]
        counts = count + jnp.cumsum(valid, axis=1)
        totals = total + jnp.cumsum(jnp.where(valid, embedded, 0), axis=1)
        # The first position has read no token.
        recents = _recent(recent, jax.nn.softplus(tokens), valid & (counts > 1))
        peaks, some = jnp.maximum(lax.cummax(recents, axis=1), peak), jnp.maximum(counts, 1)
        summary = [states[:, 1:], totals / some, jnp.log(some), peaks]
        whole = self.answer_head(jnp.concatenate(summary, axis=-1))
        fade = jnp.minimum(_WHOLE_POSITIONS / some, 1) ** 2

        def total_logit(embedded: Array) -> Array:
            after = self.gru.step(states[:, :-1], self.gru.input(embedded))
            return token_logits(after, embedded).sum()

        shares = self._block_shares(inputs, weights, jax.grad(total_logit)(embedded))
        remembered = [states[:, 1:] - self.gru.initial[...], totals, recents, peaks, counts]
        return Trail(
            jnp.concatenate(remembered, axis=-1),
            (peaks + self.peak_offset[...] + fade * whole)[..., 0],
            tokens[..., 0],
            tokens + lax.stop_gradient(shares - shares.max(axis=-1, keepdims=True)),
            novelty(inputs),
        )

    def _block_shares(
        self, inputs: Evidence, weights: Mapping[str, Array], slopes: Array
    ) -> Float[Array, "row position block"]:
        """How much each block's evidence raises a token's logit, to first order."""
        shares = jnp.zeros_like(slopes[..., :1]).repeat(self.blocks, axis=-1)
        for name in (name for name in weights if name in (*BLOCK_CHANNELS, "states")):
            pulls = exact_einsum("rpe,bfe->rpbf", slopes, weights[name])
            owners = state_blocks(self.blocks) if name == "states" else range(self.blocks)
            shares += exact_einsum(
                "rpb,bc->rpc",
                (pulls * inputs[name]).sum(-1),
                jnp.eye(self.blocks)[np.array(owners)],
            )
        return shares


def _recent(
    start: Float[Array, "row 1 1"], values: Float[Array, "row position 1"], counted: Array
) -> Float[Array, "row position 1"]:
    """A moving average, since a falsehood spans several tokens and a lone odd one is noise."""

    def advance(mean: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
        value, counts = given
        mean = jnp.where(counts, value + _PERSISTENCE * (mean - value), mean)
        return mean, mean

    along = values.swapaxes(0, 1), counted.swapaxes(0, 1)
    return lax.scan(advance, start[:, 0] + jnp.zeros_like(values[:, 0]), along)[1].swapaxes(0, 1)


def novelty(inputs: Evidence) -> Float[Array, "row position"]:
    flat = [values.reshape(*values.shape[:2], -1) for values in inputs.values()]
    squares = jnp.stack([inner(part, part) for part in flat])
    return squares.sum(0) / sum(part.shape[-1] for part in flat)


def _layer_norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=1e-5, use_fast_variance=False, rngs=rngs)


def _dropout(values: Array, rate: float, key: Array | None) -> Array:
    if key is None or rate == 0:
        return values
    return jnp.where(jax.random.bernoulli(key, 1 - rate, values.shape), values / (1 - rate), 0)
