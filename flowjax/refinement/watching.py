"""Gathers evidence and scores it inside the decode loop, with no second pass."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from flowjax.data.batching import Tokens
from flowjax.data.prompts import Role
from flowjax.decoding.riders import Rider, Step
from flowjax.decoding.state import Rows
from flowjax.evidence.channels import (
    Gatherer,
    channel_shapes,
    confidence,
    copying,
    role_marks,
    spread,
)
from flowjax.flow.frames import Frames
from flowjax.flow.settings import FlowSettings
from flowjax.models.architecture import Architecture
from flowjax.models.decoder import Decoder
from flowjax.models.layout import Layout

_PARTS = (Role.TEMPLATE, Role.CONTEXT, Role.QUESTION, Role.TEMPLATE, Role.ANSWER)


class Log(NamedTuple):
    """What is known of each monitored position. A step reads only the position before its own,
    so a rollback needs no repair here."""

    edges: Any  # [4]: where the context, the question, the closing template and the answer start
    chosen: Any  # [position]: the log-probability of the token decided there
    trail: Any  # the validator's, if there is one
    evidence: Any  # the channels that are kept


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Watcher(Rider):
    """Its notes are a `Log`. With no validator, it only keeps evidence."""

    frames: Frames
    validator: Any
    settings: FlowSettings = field(metadata={"static": True})
    kept: tuple[str, ...] = field(default=(), metadata={"static": True})

    def blank_log(self, arch: Architecture, prompt_roles: Tokens, positions: int) -> Log:
        context, question = (np.sum(prompt_roles == role) for role in _PARTS[1:3])
        edges = np.cumsum([np.argmax(prompt_roles > 0), context, question])
        shapes = channel_shapes(arch)
        return Log(
            np.array([*edges, len(prompt_roles)], np.int32),
            np.zeros(positions, np.float32),
            self.validator and self.validator.blank_trail(positions),
            {name: np.zeros((positions, *shapes[name]), np.float32) for name in self.kept},
        )

    def hooks(self, model: Decoder, notes: Log, rows: Rows, layout: Layout) -> dict[str, Any]:
        hooks: dict[str, Any] = {"observe": Gatherer(model, self.frames, self.settings).observe}
        if "attention" in self.kept + (self.validator.channels if self.validator else ()):
            hooks["marks"] = role_marks(_roles(notes, rows))
        return hooks

    def record(self, model: Decoder, notes: Log, step: Step) -> Log:
        rows, each = step.before, jnp.arange(len(step.logits))
        position, last = rows.lengths - notes.edges[:, -1], rows.lengths[:, None] - 1
        valid = jnp.ones_like(last, bool)

        def earlier(values: Array) -> Array:
            begun = (position > 0).reshape(-1, *[1] * (values.ndim - 2))
            return jnp.where(begun, values[each, position - 1], 0)

        normaliser, ahead = spread(step.logits)
        before = jnp.concatenate([rows.tokens[:, :1], rows.tokens[:, :-1]], axis=1)
        seen = jnp.arange(rows.tokens.shape[1]) < last[..., None]
        evidence = Gatherer(model, self.frames, self.settings).block_channels(step.run, valid) | {
            "confidence": confidence(earlier(notes.chosen), ahead)[:, None],
            "copying": copying(rows.tokens, before, _roles(notes, rows), last, seen),
        }
        token = step.after.tokens[each, step.after.lengths - 1]
        new = (
            (step.logits[each, token] - normaliser)[:, None],
            self.validator and self.validator.follow(evidence, valid, earlier(notes.trail.memory)),
            {name: evidence[name] for name in self.kept},
        )
        # Rows that are only carried along write out of range.
        at = jnp.where(step.after.lengths > rows.lengths, position, notes.chosen.shape[1])
        written = jax.tree.map(
            lambda old, value: old.at[each, at].set(value[:, 0], mode="drop"), tuple(notes[1:]), new
        )
        return Log(notes.edges, *written)


def _roles(notes: Log, rows: Rows) -> Int[Array, "row slot"]:
    passed = jnp.arange(rows.tokens.shape[1])[:, None] >= notes.edges[:, None]
    return jnp.array(_PARTS)[passed.sum(-1)]
