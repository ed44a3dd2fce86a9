"""Runs a validator over grids of any lengths, in a few compiled shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int

from flowjax.data.batching import chunks, grouped, round_up
from flowjax.models.sharding import replicate, shard_rows, to_host
from flowjax.validator.networks import Validator
from flowjax.validator.settings import ValidatorSettings

AnswerGrid = Float[np.ndarray, "block position feature"]

_POSITIONS_PER_SHARD = 2048

_logits = jax.jit(Validator.__call__)


class Scored(NamedTuple):
    logit: float
    events: Float[np.ndarray, "block position"]


def score_grids(validator: Validator, grids: Sequence[AnswerGrid], mesh: Mesh) -> list[Scored]:
    """A shape follows from a grid's own length, so batch-mates cannot move its score."""
    validator = replicate(validator, mesh)
    widths = [round_up(grid.shape[1], 32, 4) for grid in grids]
    scored = {}
    for members in grouped(widths):
        width = widths[members[0]]
        rows = mesh.shape["data"] * max(1, _POSITIONS_PER_SHARD // width)
        for chosen in chunks(members, rows):
            batch = pad_grids([grids[index] for index in chosen], rows, width)
            answers, events = to_host(_logits(validator, *shard_rows(batch, mesh)))
            for row, index in enumerate(chosen):
                scored[index] = Scored(
                    float(answers[row]), events[row, :, : grids[index].shape[1]].copy()
                )
    return [scored[index] for index in range(len(grids))]


def pad_grids(
    grids: Sequence[AnswerGrid], rows: int, width: int
) -> tuple[Float[np.ndarray, "row block position feature"], Bool[np.ndarray, "row position"]]:
    blocks, _, features = grids[0].shape
    padded, mask = (
        np.zeros((rows, blocks, width, features), np.float32),
        np.zeros((rows, width), bool),
    )
    for row, grid in enumerate(grids):
        padded[row, :, : grid.shape[1]], mask[row, : grid.shape[1]] = grid, True
    return padded, mask


def position_tokens(tokens: int, settings: ValidatorSettings) -> Int[np.ndarray, " position"]:
    """The answer token that each of the `tokens + 1` monitored positions is evidence about."""
    return np.clip(np.arange(tokens + 1) - (settings.evidence == "reading"), 0, tokens - 1)
