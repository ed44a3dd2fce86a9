"""Riders watch or steer the decode loop. Each keeps its own notes on every row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from flowjax.decoding.state import DecodeState, Rows
from flowjax.models.decoder import Decoder, Pass
from flowjax.models.layout import Layout

Logits = Float[Array, "row vocab"]


class Step(NamedTuple):
    """One turn of the loop. A row that did not grow was only carried along."""

    before: Rows
    after: Rows
    run: Pass
    logits: Logits  # the model's own, before any rider steered them


class Rider:
    """A pytree that overrides the methods that it needs."""

    def hooks(self, model: Decoder, notes: Any, rows: Rows, layout: Layout) -> dict[str, Any]:
        """Keyword arguments for `Decoder.run`."""
        return {}

    def steer(self, notes: Any, rows: Rows, logits: Logits) -> Logits:
        return logits

    def record(self, model: Decoder, notes: Any, step: Step) -> Any:
        return notes


def combined_hooks(
    riders: Sequence[Rider], model: Decoder, state: DecodeState, layout: Layout
) -> dict[str, Any]:
    hooks: dict[str, Any] = {}
    for rider, notes in zip(riders, state.notes, strict=True):
        hooks |= rider.hooks(model, notes, state.rows, layout)
    return hooks
