"""Fits a validator with Optax, and keeps the epoch that does best on validation rows."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from flowjax.data.batching import chunks, grouped
from flowjax.errors import ConfigError
from flowjax.evidence.channels import Evidence
from flowjax.models.overlap import overlapped
from flowjax.models.sharding import replicate, shard_rows, to_host
from flowjax.validator.networks import Mask, Shapes
from flowjax.validator.scoring import score_answers
from flowjax.validator.selection import auroc
from flowjax.validator.settings import TrainingSettings, ValidatorSettings
from flowjax.validator.targets import Batcher, Sample, Targets
from flowjax.validator.validator import Statistic, Validator, compressed

# On a small set an epoch is a step or two, which is too few to judge by.
_LEAST_PATIENCE_STEPS = 100
# A feature that barely varies would otherwise turn rounding into signal.
_LEAST_DEVIATION = 0.02
_MOMENT_ROWS, _MOMENT_POSITIONS = 2048, 8


class Fit(NamedTuple):
    validator: Validator
    epoch: int
    validation_aurocs: list[float]


class Learner(NamedTuple):
    validator: Validator
    average: Validator  # of the weights over recent steps; this is what is judged and kept
    optimiser: Any
    steps: Array


@jax.jit
def gradient_step(
    validator: Validator, evidence: Evidence, mask: Mask, targets: Targets, seed: Array
) -> Any:
    """The gradient of the weighted cross-entropy over the parameters."""
    graph, parameters, statistics = _split(validator)

    def cross_entropy(logits: Array, labels: Array, weights: Array) -> Array:
        losses = optax.sigmoid_binary_cross_entropy(jnp.where(weights > 0, logits, 0), labels)
        return jnp.sum(weights * losses)

    def loss(parameters: Any) -> Array:
        logits = nnx.merge(graph, parameters, statistics, copy=True)(
            evidence, mask, jax.random.key(seed)
        )
        return (
            cross_entropy(logits.answer, targets.answers, targets.answer_weights)
            + cross_entropy(logits.positions.max(axis=1), targets.answers, targets.peak_weights)
            + cross_entropy(logits.positions, targets.positions, targets.position_weights)
        )

    return jax.grad(loss)(parameters)


@jax.jit
def _added(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)


@partial(jax.jit, static_argnames="settings")
def update_step(learner: Learner, gradient: Any, settings: TrainingSettings) -> Learner:
    graph, parameters, statistics = _split(learner.validator)
    updates, state = _optimiser(settings).update(gradient, learner.optimiser, parameters)
    validator = nnx.merge(graph, optax.apply_updates(parameters, updates), statistics)
    kept = jnp.minimum(settings.averaging, learner.steps / (learner.steps + 4))
    average = jax.tree.map(lambda old, new: new + kept * (old - new), learner.average, validator)
    return Learner(validator, average, state, learner.steps + 1)


def new_learner(validator: Validator, settings: TrainingSettings, mesh: Mesh) -> Learner:
    moments = _optimiser(settings).init(_split(validator)[1])
    return replicate(Learner(validator, validator, moments, jnp.int32(0)), mesh)


def train_epoch(
    learner: Learner,
    samples: Sequence[Sample],
    batcher: Batcher,
    settings: TrainingSettings,
    mesh: Mesh,
    epoch: int,
) -> Learner:
    random = np.random.default_rng([settings.seed, epoch])

    def gradient(validator: Validator, part: Any) -> Any:
        return gradient_step(validator, *shard_rows(part[0], mesh), part[1])

    for step in chunks(random.permutation(len(samples)), settings.batch_rows):
        parts = batcher.parts([samples[index] for index in step], mesh.shape["data"])
        seeded = ((part, random.integers(2**31, dtype=np.int32)) for part in parts)
        gradients = overlapped(partial(gradient, learner.validator), seeded, mesh)
        learner = update_step(learner, reduce(_added, gradients), settings)
    return learner


def fit_validator(
    train: Sequence[Sample],
    validation: Sequence[Sample],
    network: ValidatorSettings,
    settings: TrainingSettings,
    mesh: Mesh,
    on_epoch: Callable[[float], object] = lambda _: None,
    checkpoint: Path | None = None,
) -> Fit:
    """Test rows are no argument here, so they cannot sway the choice.

    Each epoch is saved to the file `checkpoint`, and a fit goes on from what it finds there.
    """
    learner = new_learner(_untrained(train, network, settings.seed), settings, mesh)
    best = learner.average
    ranks: list[tuple[float, float]] = []
    if checkpoint and checkpoint.is_file():
        restored, ranks = _restore(checkpoint, (learner, best))
        learner, best = replicate(restored, mesh)
    batcher = Batcher(train, learner.validator.channels, network, settings)

    while len(ranks) < settings.epochs and not _out_of_patience(ranks, len(train), settings):
        learner = train_epoch(learner, train, batcher, settings, mesh, len(ranks))
        ranks.append(_validate(learner.average, validation, mesh))
        if _best_epoch(ranks) == len(ranks):
            best = learner.average
        if checkpoint:
            _save(checkpoint, (learner, best), ranks)
        on_epoch(ranks[-1][0])
    return Fit(to_host(best), _best_epoch(ranks), [rank[0] for rank in ranks])


def _untrained(train: Sequence[Sample], network: ValidatorSettings, seed: int) -> Validator:
    first = train[0].evidence
    shapes: Shapes = {name: first[name].shape[1:] for name in network.reads}
    validator = Validator(first["signatures"].shape[1], network, shapes, rngs=nnx.Rngs(seed))
    for name in shapes:
        validator.moments[name][...] = _moments(train, name)
    return validator


def _moments(samples: Sequence[Sample], name: str) -> Float[Array, "2 ..."]:
    """From equally many positions of each answer, so that long ones do not rule."""
    random = np.random.default_rng(0)
    chosen = [samples[at].evidence[name] for at in random.permutation(len(samples))[:_MOMENT_ROWS]]
    drawn = [values[random.integers(len(values), size=_MOMENT_POSITIONS)] for values in chosen]
    return _mean_and_log_deviation(name, np.concatenate(drawn))


@partial(jax.jit, static_argnames="name")
def _mean_and_log_deviation(name: str, values: Array) -> Float[Array, "2 ..."]:
    values = compressed(name, values)
    return jnp.stack([values.mean(0), jnp.log(jnp.maximum(values.std(0), _LEAST_DEVIATION))])


def _split(validator: Validator) -> Any:
    return nnx.split(validator, nnx.Param, Statistic)


def _optimiser(settings: TrainingSettings) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm),
        optax.adamw(settings.learning_rate, weight_decay=settings.weight_decay),
    )


def _validate(validator: Validator, samples: Sequence[Sample], mesh: Mesh) -> tuple[float, float]:
    """AUROC, then log-likelihood to break the ties that small sets are full of.

    The AUROC is taken within kinds of answer, since telling those apart is no skill.
    """
    scored = score_answers(validator, [sample.evidence for sample in samples], mesh)
    logits, labels = np.array([s.logit for s in scored]), np.array([s.label for s in samples])
    if not np.isfinite(logits).all():
        raise ConfigError("Training diverged; lower training.learning_rate.")
    kinds = [some for some in grouped([s.kind for s in samples]) if len(set(labels[some])) > 1]
    kinds = kinds or [list(range(len(samples)))]
    rarer = [np.bincount(labels[some]).min() for some in kinds]
    within = np.average([auroc(labels[some], logits[some]) for some in kinds], weights=rarer)
    return float(within), float(-np.logaddexp(0, logits * (1 - 2 * labels)).mean())


def _best_epoch(ranks: list[tuple[float, float]]) -> int:
    return 1 + ranks.index(max(ranks))


def _out_of_patience(
    ranks: list[tuple[float, float]], rows: int, settings: TrainingSettings
) -> bool:
    if settings.patience is None or not ranks:
        return False
    waited = len(ranks) - _best_epoch(ranks)
    return waited >= max(settings.patience, _LEAST_PATIENCE_STEPS * settings.batch_rows / rows)


def _save(path: Path, tree: Any, ranks: list[tuple[float, float]]) -> None:
    unfinished = path.with_suffix(".partial.npz")
    np.savez(unfinished, *jax.tree.leaves(to_host(tree)), ranks=ranks)
    unfinished.replace(path)


def _restore(path: Path, like: Any) -> tuple[Any, list[Any]]:
    structure = jax.tree.structure(like)
    with np.load(path, allow_pickle=False) as saved:
        leaves = [saved[f"arr_{index}"] for index in range(len(jax.tree.leaves(like)))]
        return jax.tree.unflatten(structure, leaves), list(map(tuple, saved["ranks"].tolist()))
