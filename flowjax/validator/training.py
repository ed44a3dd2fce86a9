"""Fits a validator with Optax, and keeps the epoch that does best on validation rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from flowjax.data.batching import chunks, round_up
from flowjax.errors import ConfigError
from flowjax.models.sharding import replicate, shard_rows, to_host
from flowjax.validator.networks import LOG_FLOOR, Grid, Mask, Standardise, Statistic, Validator
from flowjax.validator.scoring import AnswerGrid, pad_grids, score_grids
from flowjax.validator.selection import auroc
from flowjax.validator.settings import TrainingSettings, ValidatorSettings

# A CPU pays for padding, so there a step's rows are sorted by length and run this many at a time.
_CPU_ROWS = 8
# On a small set an epoch is a step or two, which is too few to judge by.
_LEAST_PATIENCE_STEPS = 100
# A feature that barely varies would otherwise turn rounding into signal.
_LEAST_DEVIATION = 0.05


class Sample(NamedTuple):
    grid: AnswerGrid
    label: int
    position_labels: Bool[np.ndarray, " position"] | None = None  # from spans, where known


class Targets(NamedTuple):
    """Labels, and the weight of each in a step's loss. Padding weighs nothing."""

    answers: Float[Array, " row"]
    answer_weights: Float[Array, " row"]
    positions: Float[Array, "row position"]
    position_weights: Float[Array, "row position"]


class Fit(NamedTuple):
    validator: Validator
    epoch: int
    validation_aurocs: list[float]


@jax.jit
def gradient_step(
    validator: Validator, grid: Grid, mask: Mask, targets: Targets, seed: Array
) -> Any:
    """The gradient of the weighted cross-entropy, over the validator's parameters."""
    graph, parameters, statistics = _split(validator)

    def cross_entropy(logits: Array, labels: Array, weights: Array) -> Array:
        losses = optax.sigmoid_binary_cross_entropy(jnp.where(weights > 0, logits, 0), labels)
        return jnp.sum(weights * losses)

    def loss(parameters: Any) -> Array:
        answers, events = nnx.merge(graph, parameters, statistics, copy=True)(
            grid, mask, jax.random.key(seed)
        )
        whole = cross_entropy(answers, targets.answers, targets.answer_weights)
        return whole + cross_entropy(
            events.max(axis=1), targets.positions, targets.position_weights
        )

    return jax.grad(loss)(parameters)


def _split(validator: Validator) -> Any:
    return nnx.split(validator, nnx.Param, Statistic)


def optimiser(settings: TrainingSettings) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm),
        optax.adamw(settings.learning_rate, weight_decay=settings.weight_decay),
    )


@partial(jax.jit, static_argnames="settings")
def update_step(
    validator: Validator, moments: Any, gradients: list[Any], settings: TrainingSettings
) -> tuple[Validator, Any]:
    graph, parameters, statistics = _split(validator)
    total = jax.tree.map(lambda *parts: sum(parts), *gradients)
    updates, moments = optimiser(settings).update(total, moments, parameters)
    return nnx.merge(graph, optax.apply_updates(parameters, updates), statistics), moments


def fit_validator(
    train: Sequence[Sample],
    validation: Sequence[Sample],
    network: ValidatorSettings,
    settings: TrainingSettings,
    mesh: Mesh,
    on_epoch: Callable[[float], object] = lambda _: None,
) -> Fit:
    """Test rows are no argument here, so they cannot sway the choice."""
    validator = Validator(len(train[0].grid), network, rngs=nnx.Rngs(settings.seed))
    if isinstance(validator.inputs, Standardise):
        validator.inputs.mean[...], validator.inputs.deviation[...] = _log_moments(train)
    moments = optimiser(settings).init(nnx.state(validator, nnx.Param))
    validator, moments = replicate((validator, moments), mesh)

    weigh = Weighing(train, network, settings)
    random = np.random.default_rng(settings.seed)
    rows = _CPU_ROWS if jax.default_backend() == "cpu" else settings.batch_rows
    rows += -rows % mesh.shape["data"]
    best, best_rank, aurocs = (validator, 0), (-np.inf, -np.inf), []
    for epoch in range(1, settings.epochs + 1):
        for step in chunks(random.permutation(len(train)), settings.batch_rows):
            samples = sorted((train[index] for index in step), key=lambda s: s.grid.shape[1])
            gradients = [
                gradient_step(
                    validator,
                    *shard_rows(weigh.batch(part, rows, len(samples)), mesh),
                    random.integers(2**31, dtype=np.int32),
                )
                for part in chunks(samples, rows)
            ]
            validator, moments = update_step(validator, moments, gradients, settings)

        rank = _validate(validator, validation, mesh)
        aurocs.append(rank[0])
        on_epoch(rank[0])
        if rank > best_rank:
            best, best_rank = (validator, epoch), rank
        waited = epoch - best[1]
        patient = waited * len(train) < _LEAST_PATIENCE_STEPS * settings.batch_rows
        if settings.patience is not None and waited >= settings.patience and not patient:
            break
    return Fit(to_host(best[0]), best[1], aurocs)


def _validate(validator: Validator, samples: Sequence[Sample], mesh: Mesh) -> tuple[float, float]:
    """AUROC, then log-likelihood to break the ties that small sets are full of."""
    logits = np.array([s.logit for s in score_grids(validator, [s.grid for s in samples], mesh)])
    if not np.isfinite(logits).all():
        raise ConfigError("Training diverged; lower training.learning_rate.")
    labels = np.array([sample.label for sample in samples])
    return auroc(labels, logits), -np.logaddexp(0, logits * (1 - 2 * labels)).mean()


def _log_moments(samples: Sequence[Sample]) -> Float[Array, "2 block feature"]:
    sums = np.zeros((2, *samples[0].grid[:, 0].shape))
    for sample in samples:
        logs = np.log(sample.grid + LOG_FLOOR, dtype=np.float64)
        sums += [logs.sum(axis=1), (logs**2).sum(axis=1)]
    mean, square = sums / sum(sample.grid.shape[1] for sample in samples)
    return jnp.asarray(
        [mean, np.sqrt(np.maximum(square - mean**2, _LEAST_DEVIATION**2))], jnp.float32
    )


class Weighing:
    """Weighs positives by negatives / positives, among answers and among positions."""

    def __init__(
        self, train: Sequence[Sample], network: ValidatorSettings, settings: TrainingSettings
    ) -> None:
        positives = sum(sample.label for sample in train)
        self._answer = np.array([1, (len(train) - positives) / positives])
        self._first = int(network.evidence == "reading")
        known = [s.position_labels[self._first :] for s in train if s.position_labels is not None]
        marked, total = sum(labels.sum() for labels in known), sum(map(len, known))
        self._position = np.zeros(2)
        if settings.use_spans and 0 < marked < total:
            # Scaled so that an answer of average length counts as much again as its label.
            self._position = np.array([1, (total - marked) / marked]) * len(known) / total

    def batch(
        self, samples: Sequence[Sample], rows: int, step_rows: int
    ) -> tuple[np.ndarray, np.ndarray, Targets]:
        width = round_up(max(sample.grid.shape[1] for sample in samples), 16)
        answers, answer_weights = np.zeros((2, rows), np.float32)
        positions, position_weights = np.zeros((2, rows, width), np.float32)
        for row, (_, label, marks) in enumerate(samples):
            answers[row], answer_weights[row] = label, self._answer[label] / step_rows
            if marks is not None:
                positions[row, : len(marks)] = marks
                weights = self._position[marks.astype(int)] / step_rows
                position_weights[row, self._first : len(marks)] = weights[self._first :]
        targets = Targets(answers, answer_weights, positions, position_weights)  # type: ignore[arg-type]
        return *pad_grids([sample.grid for sample in samples], rows, width), targets
