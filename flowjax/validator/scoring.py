"""Runs a validator over answers of any lengths, in a few compiled shapes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int

from flowjax.data.batching import chunks, grouped, round_up
from flowjax.evidence.channels import Evidence
from flowjax.models.overlap import overlapped
from flowjax.models.sharding import replicate, shard_rows, to_host
from flowjax.validator.networks import Trail
from flowjax.validator.settings import ValidatorSettings
from flowjax.validator.validator import Validator

# Widths start a little above a power of two, since a budget of n tokens gives n + 1 positions.
NARROWEST = 36
_CPU_POSITIONS, _ACCELERATOR_POSITIONS = 16 * NARROWEST, 64 * NARROWEST  # on each device

_logits = jax.jit(Validator.__call__)
_trails = jax.jit(Validator.follow)


class Scored(NamedTuple):
    """A validator's raw output for one answer."""

    logit: float
    events: Float[np.ndarray, "token block"]
    novelty: float


def score_answers(validator: Validator, answers: Sequence[Evidence], mesh: Mesh) -> list[Scored]:
    results = in_batches(_logits, validator, answers, mesh)
    return [
        Scored(
            float(logits.answer),
            _by_token(logits.events.T[:size], validator),
            float(logits.novelty),
        )
        for logits, size in zip(results, map(positions_in, answers), strict=True)
    ]


def follow_answers(validator: Validator, answers: Sequence[Evidence], mesh: Mesh) -> list[Trail]:
    trails = in_batches(_trails, validator, answers, mesh)
    return [
        Trail._make(part[:size] for part in trail)
        for trail, size in zip(trails, map(positions_in, answers), strict=True)
    ]


def scored_from(trail: Any, tokens: int) -> Scored:
    """The verdict on an answer's first `tokens` tokens."""
    novelty = trail.novelty[: tokens + 1].mean()
    return Scored(float(trail.answer[tokens]), trail.events[1 : tokens + 1], float(novelty))


def in_batches(
    program: Callable[..., Any], validator: Validator, answers: Sequence[Evidence], mesh: Mesh
) -> list[Any]:
    """A shape follows from an answer's own length, so batch-mates cannot move its score."""
    placed = replicate(validator, mesh)
    widths = [round_up(positions_in(answer), NARROWEST) for answer in answers]

    positions = _CPU_POSITIONS if jax.default_backend() == "cpu" else _ACCELERATOR_POSITIONS

    def rows_beside(index: int) -> int:
        return mesh.shape["data"] * max(1, positions // widths[index])

    def start(chosen: list[int]) -> tuple[list[int], Any]:
        shape = rows_beside(chosen[0]), widths[chosen[0]]
        batch = pad_answers([answers[at] for at in chosen], validator.channels, *shape)
        return chosen, program(placed, *shard_rows(batch, mesh))

    found = {}
    parts = (part for alike in grouped(widths) for part in chunks(alike, rows_beside(alike[0])))
    for chosen, output in overlapped(start, parts, mesh):
        leaves, tree = jax.tree.flatten(to_host(output))
        for row, index in enumerate(chosen):
            found[index] = jax.tree.unflatten(tree, [leaf[row].copy() for leaf in leaves])
    return [found[index] for index in range(len(answers))]


def pad_answers(
    answers: Sequence[Evidence], channels: Sequence[str], rows: int, width: int
) -> tuple[Evidence, Bool[np.ndarray, "row position"]]:
    first, mask = answers[0], np.zeros((rows, width), bool)
    padded = {
        name: np.zeros((rows, width, *first[name].shape[1:]), first[name].dtype)
        for name in channels
    }
    for row, answer in enumerate(answers):
        mask[row, : positions_in(answer)] = True
        for name, values in padded.items():
            values[row, : positions_in(answer)] = answer[name]
    return padded, mask


def positions_in(answer: Evidence) -> int:
    return len(next(iter(answer.values())))


def position_tokens(tokens: int, settings: ValidatorSettings) -> Int[np.ndarray, " position"]:
    """The token that each position is evidence about: the one read, or in the paper, decided."""
    return np.clip(np.arange(tokens + 1) - settings.causal, 0, tokens - 1)


def _by_token(
    events: Float[np.ndarray, "position block"], validator: Validator
) -> Float[np.ndarray, "token block"]:
    if validator.settings.causal:
        return events[1:]
    return np.concatenate([events[:-2], events[-2:].max(axis=0, keepdims=True)])
