"""Labelled answers, and the padded batches and loss weights that training makes of them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from flowjax.data.batching import chunks, grouped, half_steps, round_up
from flowjax.evidence.channels import Evidence
from flowjax.validator.scoring import NARROWEST, pad_answers, position_tokens, positions_in
from flowjax.validator.settings import TrainingSettings, ValidatorSettings

# A CPU pays for padding, so there a step runs in parts of one width and about this many positions.
_CPU_POSITIONS = 288
# Each step of the flat network reads its whole GRU, so its parts need more rows.
_FLAT_ROWS, _FLAT_POSITIONS = 16, 1536
# An average answer's spans count this many times as much as its label, which is easier to memorise.
_SPAN_WEIGHT = 4

# Some of a step's samples, and the rows and width of their batch.
Cut = tuple[Sequence[int], int, int]


class Sample(NamedTuple):
    evidence: Evidence
    label: int
    token_labels: Bool[np.ndarray, " token"] | None = None  # from spans, where known
    kind: str = ""


class Targets(NamedTuple):
    """Labels, and the weight of each in a step's loss. Padding weighs nothing."""

    answers: Float[Array, " row"]
    answer_weights: Float[Array, " row"]
    peak_weights: Float[Array, " row"]  # the answer's label, asked of its highest token
    positions: Float[Array, "row position"]
    position_weights: Float[Array, "row position"]


class Batcher:
    """Weighs positives by negatives / positives, among answers and among tokens."""

    def __init__(
        self,
        train: Sequence[Sample],
        channels: Sequence[str],
        network: ValidatorSettings,
        settings: TrainingSettings,
    ) -> None:
        self._channels, self._network = channels, network
        positives = sum(sample.label for sample in train)
        self._answer = np.array([1, (len(train) - positives) / positives])
        known = [sample.token_labels for sample in train if sample.token_labels is not None]
        marked, total = sum(labels.sum() for labels in known), sum(map(len, known))
        self._position = None
        if settings.use_spans and 0 < marked < total:
            each = _SPAN_WEIGHT * len(known) / total
            self._position = each * np.array([1, (total - marked) / marked])

    def parts(
        self, step: Sequence[Sample], shards: int
    ) -> Iterator[tuple[Evidence, np.ndarray, Targets]]:
        """Batches whose losses add up to the step's."""
        sizes = [positions_in(sample.evidence) for sample in step]
        if jax.default_backend() != "cpu":
            rows = round_up(len(step), 8)
            cuts: Iterable[Cut] = [(range(len(step)), rows, round_up(max(sizes), NARROWEST))]
        else:
            cuts = (_by_width if self._network.causal else _by_rank)(sizes, shards)
        for chosen, rows, width in cuts:
            yield self.batch([step[at] for at in chosen], rows + -rows % shards, width, len(step))

    def batch(
        self, samples: Sequence[Sample], rows: int, width: int, step_rows: int
    ) -> tuple[Evidence, np.ndarray, Targets]:
        answers, answer_weights, peak_weights = np.zeros((3, rows), np.float32)
        positions, position_weights = np.zeros((2, rows, width), np.float32)
        first = int(self._network.causal)
        for row, (_, label, marks, _) in enumerate(samples):
            answers[row], answer_weights[row] = label, self._answer[label] / step_rows
            if marks is not None and self._position is not None:
                marks = marks[position_tokens(len(marks), self._network)]
                positions[row, : len(marks)] = marks
                weights = self._position[marks.astype(int)] / step_rows
                position_weights[row, first : len(marks)] = weights[first:]
            elif self._network.causal:
                peak_weights[row] = answer_weights[row] / 2
        targets = Targets._make(
            (answers, answer_weights, peak_weights, positions, position_weights)
        )
        return *pad_answers([s.evidence for s in samples], self._channels, rows, width), targets


def _by_width(sizes: Sequence[int], shards: int) -> Iterator[Cut]:
    widths = [round_up(size, NARROWEST) for size in sizes]
    for members in grouped(widths):
        rows = max(1, _CPU_POSITIONS // widths[members[0]])
        for chosen in chunks(members, rows + -rows % shards):
            yield chosen, rows, widths[members[0]]


def _by_rank(sizes: Sequence[int], shards: int) -> Iterator[Cut]:
    order = sorted(range(len(sizes)), key=lambda at: -sizes[at])
    while order:
        width = half_steps(sizes[order[0]], NARROWEST // 4, NARROWEST)
        rows = shards * min(_FLAT_ROWS, max(1, _FLAT_POSITIONS // width))
        yield order[:rows], rows, width
        order = order[rows:]
