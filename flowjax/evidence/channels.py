"""The channels of evidence. Audits and the decode loop both compute them here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from flowjax.data.prompts import Role
from flowjax.flow.frames import Frames
from flowjax.flow.monitor import Monitor
from flowjax.flow.numerics import exact_einsum
from flowjax.flow.settings import FlowSettings
from flowjax.flow.signatures import SIGNATURES, signatures_from_views
from flowjax.models.architecture import Architecture
from flowjax.models.attention import Marks
from flowjax.models.blocks import Stream
from flowjax.models.decoder import Decoder, Observe, Pass

# Channel -> its values. After any leading axes, one entry for each monitored position.
Evidence = dict[str, Any]

# The shares of the depth at which the `states` channel is read.
STATE_DEPTHS = (0.625, 0.75)
_MARKED = (Role.CONTEXT, Role.QUESTION, Role.ANSWER)
_CACHED_ROWS = 2  # of logits, which a core's cache holds through all the passes over them
_FAINT = 2.0**-30


def state_blocks(blocks: int) -> list[int]:
    """The blocks whose outputs make up the `states` channel."""
    return [max(round(depth * blocks), 1) - 1 for depth in STATE_DEPTHS]


def channel_shapes(arch: Architecture) -> dict[str, tuple[int, ...]]:
    """The shape of each channel at one position."""
    return {
        "signatures": (arch.blocks, len(SIGNATURES)),
        "attention": (arch.blocks, arch.heads * len(_MARKED)),
        "states": (len(STATE_DEPTHS), arch.dim),
        "confidence": (3,),
        "copying": (2 * len(_MARKED),),
    }


class Streams(NamedTuple):
    """What stands in for signatures that depend on the whole answer."""

    states: Sequence[Stream]  # for each boundary
    attention: Sequence[Stream]  # for each block
    mlp: Sequence[Stream]
    competitors: Int[Array, "lane position boundary token"] | None = None


@dataclass(frozen=True)
class Gatherer:
    """Watches one forward pass. Where positions are not independent, it keeps `Streams`."""

    model: Decoder
    frames: Frames | None
    settings: FlowSettings

    @property
    def observe(self) -> Observe:
        monitor = self._monitor()

        def keep(block: int, *wide: Array) -> tuple:
            return wide, monitor and jax.vmap(partial(monitor.block, block))(*wide)

        return keep

    def block_channels(self, run: Pass, valid: Bool[Array, "lane position"]) -> Evidence:
        """The channels that belong to blocks, each shaped [lane, position, block, feature]."""
        norms, monitor = self.model.boundary_norms(), self._monitor()
        wide, views = zip(*run.observed, strict=True)
        entering, attention, mlp = zip(*wide, strict=True)
        states = [*entering, run.final]
        shares = jnp.stack(run.shares, axis=2)
        read = [norms.centred(b + 1, states[b + 1]) for b in state_blocks(len(views))]
        evidence = {
            "attention": shares.reshape(*shares.shape[:3], -1),
            "states": jnp.stack(read, 2),
        }

        if monitor is None:
            return evidence | {"signatures": Streams(states, attention, mlp)}
        last = monitor.boundary(len(views), states[-1])
        signatures = jax.vmap(partial(signatures_from_views, monitor))(views, last, valid)
        return evidence | {"signatures": signatures.swapaxes(1, 2)}

    def _monitor(self) -> Monitor | None:
        if self.frames is None or not self.settings.positionwise:
            return None
        return Monitor(self.model.boundary_norms(), self.frames, self.settings)


def role_marks(roles: Int[Array, "lane slot"]) -> Marks:
    """The keys whose share of each head's attention makes up the `attention` channel."""
    return (roles[..., None] == jnp.array(_MARKED)).astype(jnp.float32)


def spread(logits: Float[Array, "*lead vocab"]) -> tuple[Array, Float[Array, "*lead 2"]]:
    """The log of the normaliser; and the entropy and the top token's log-probability."""

    def sums(logits: Array, kept: Callable[[Array], Array] = lambda x: x) -> tuple[Array, ...]:
        peak = kept(logits.max(-1))
        weights = kept(jnp.exp(logits - peak[..., None]))
        return peak, weights.sum(-1), kept(weights * logits).sum(-1)

    def in_cache(logits: Array) -> tuple[Array, ...]:
        rows = logits.reshape(-1, math.gcd(logits[..., 0].size, _CACHED_ROWS), logits.shape[-1])
        # Without the barriers, a CPU fuses each sum with all before it, and runs 20 times slower.
        found = lax.map(partial(sums, kept=lax.optimization_barrier), rows)
        return tuple(part.reshape(logits.shape[:-1]) for part in found)

    peak, total, weighted = lax.platform_dependent(logits, cpu=in_cache, default=sums)
    normaliser = peak + jnp.log(total)
    return normaliser, jnp.stack([normaliser - weighted / total, -jnp.log(total)], axis=-1)


def confidence(
    read: Float[Array, " *lead"], ahead: Float[Array, "*lead 2"]
) -> Float[Array, "*lead 3"]:
    """The log-probability of the token just `read`, and the `spread` over the next one."""
    return jnp.concatenate([read[..., None], ahead], axis=-1)


def copying(
    ids: Int[Array, "lane slot"],
    before: Int[Array, "lane slot"],
    roles: Int[Array, "lane slot"],
    watched: Int[Array, "lane position"],
    earlier: Bool[Array, "lane position slot"],
) -> Float[Array, "lane position 6"]:
    """Whether the token, and it with the one `before`, came earlier in each marked role."""

    def repeats(values: Array) -> Bool[Array, "lane position slot"]:
        return jnp.take_along_axis(values, watched, axis=1)[..., None] == values[:, None]

    # One product counts both kinds: no number of faint matches adds up to a whole one.
    matches = jnp.where(earlier & repeats(ids), jnp.where(repeats(before), 1, _FAINT), 0)
    counts = exact_einsum("lps,lsr->lpr", matches, role_marks(roles))
    return jnp.concatenate([counts > 0, counts >= 1], axis=-1).astype(jnp.float32)
