"""The validator: from an answer's evidence to a logit for each event, and one for the whole."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from flowjax.evidence.channels import Evidence
from flowjax.flow.signatures import SIGNATURES
from flowjax.validator.networks import (
    INVALID,
    CausalNetwork,
    FlatNetwork,
    Mask,
    Shapes,
    Trail,
    novelty,
)
from flowjax.validator.settings import ValidatorSettings

Grid = Float[Array, "row block position feature"]

_LOG_FLOOR = 1e-3


class Logits(NamedTuple):
    """Where a position or an event is invalid, its logit is far below any real one."""

    answer: Float[Array, " row"]
    positions: Float[Array, "row position"]
    events: Float[Array, "row block position"]
    novelty: Float[Array, " row"]


class Statistic(nnx.Variable):
    """Measured on the training rows, and left alone by the optimiser."""


def compressed(name: str, values: Array) -> Array:
    """Non-negative channels span orders of magnitude, which would let rare values rule."""
    values = values.astype(jnp.float32)
    if name == "signatures":
        return jnp.log(values + _LOG_FLOOR)
    return jnp.sqrt(values + _LOG_FLOOR**2) if name == "attention" else values


class Validator(nnx.Module):
    """Scores batches of answers. Higher means more likely hallucinated.

    `shapes` names the channels that it reads, with the shape of each at one position. By default
    it reads the ten signatures alone.
    """

    def __init__(
        self,
        blocks: int,
        settings: ValidatorSettings = ValidatorSettings(),
        shapes: Shapes | None = None,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        shapes = dict(sorted((shapes or {"signatures": (blocks, len(SIGNATURES))}).items()))
        self.blocks, self.settings, self.channels = blocks, settings, tuple(shapes)
        # Each channel's mean, and the logarithm of its deviation.
        self.moments = nnx.Dict(
            {name: Statistic(jnp.zeros((2, *shape), jnp.float32)) for name, shape in shapes.items()}
        )
        self.network = (
            CausalNetwork(blocks, shapes, settings, rngs)
            if settings.causal
            else FlatNetwork(shapes, settings, rngs)
        )

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: self.moments[name].shape[1:] for name in self.channels}

    def __call__(
        self, evidence: Evidence | Grid, mask: Mask | None = None, dropout_key: Array | None = None
    ) -> Logits:
        """`evidence` is channels shaped [row, position, ...], or a grid of signatures.

        `mask` marks the monitored positions. Dropout applies only when it has a key.
        """
        if not isinstance(evidence, Mapping):
            evidence = {"signatures": evidence.swapaxes(1, 2)}
        if mask is None:
            first = evidence[self.channels[0]]
            mask = jnp.ones_like(first.reshape(*first.shape[:2], -1)[..., 0], bool)
        return self.read(self.prepare(evidence, mask), mask, dropout_key)

    def prepare(self, evidence: Evidence, mask: Mask) -> Evidence:
        """The network's inputs, in which 0 stands for no evidence."""

        def prepared(name: str) -> Array:
            valid = mask.reshape(*mask.shape, *[1] * (evidence[name].ndim - 2))
            values = jnp.where(valid, evidence[name], 0)
            return self._standardised(name, values) if self.settings.causal else values

        return {name: prepared(name) for name in self.channels}

    def read(self, inputs: Evidence, mask: Mask, dropout_key: Array | None = None) -> Logits:
        order = jnp.cumsum(mask, axis=1)
        if isinstance(self.network, CausalNetwork):
            start = jnp.zeros((len(mask), self.network.memory_width), jnp.float32)
            trail = self.network(inputs, mask, start, dropout_key)
            valid, strange = mask & (order > 1), trail.novelty
            answer, positions, events = trail.answer[:, -1], trail.token, trail.events
        else:
            valid, events = mask, self.network(inputs, mask, dropout_key)
            pool = jnp.max if self.settings.pooling == "max" else jax.nn.logsumexp
            answer = pool(jnp.where(valid[..., None], events, INVALID), axis=(1, 2))
            positions = events.max(axis=-1)
            strange = novelty({name: self._standardised(name, x) for name, x in inputs.items()})
        return Logits(
            answer,
            jnp.where(valid, positions, INVALID),
            jnp.where(valid[..., None], events, INVALID).swapaxes(1, 2),
            jnp.where(mask, strange, 0).sum(axis=1) / jnp.maximum(order[:, -1], 1),
        )

    def follow(self, evidence: Evidence, mask: Mask, memory: Array | None = None) -> Trail:
        """A causal validator's view of each position, going on from `memory`."""
        assert isinstance(self.network, CausalNetwork)
        if memory is None:
            memory = jnp.zeros((len(mask), self.network.memory_width), jnp.float32)
        return self.network(self.prepare(evidence, mask), mask, memory, None)

    def blank_trail(self, positions: int) -> Any:
        """On the host, for one answer."""
        assert isinstance(self.network, CausalNetwork)
        widths = [(self.network.memory_width,), (), (), (self.blocks,), ()]
        return Trail._make(np.zeros((positions, *width), np.float32) for width in widths)

    def _standardised(self, name: str, values: Array) -> Array:
        mean, log_deviation = self.moments[name][...]
        return (compressed(name, values) - mean) * jnp.exp(-log_deviation)
