import chex
import jax
import numpy as np
import optax
from flax import nnx

from flowjax import Validator, ValidatorSettings, make_mesh
from flowjax.validator.scoring import score_grids
from flowjax.validator.selection import auroc
from flowjax.validator.settings import TrainingSettings
from flowjax.validator.training import Sample, Weighing, fit_validator, gradient_step

FLAT = ValidatorSettings("flat", "layer_norm", "deciding", "logsumexp", 16, 8, 16, 0.0)


def planted_samples(count, seed, spans=False):
    """Every third answer has one odd event, at block 2 of position 4."""
    random, samples = np.random.default_rng(seed), []
    for index in range(count):
        grid = np.exp(random.normal(0, 0.3, (4, random.integers(6, 14), 10))).astype(np.float32)
        grid[2, 4, 3] *= 20 ** (index % 3 == 0)
        marks = (np.arange(grid.shape[1]) == 4) & (index % 3 == 0)
        samples.append(Sample(grid, int(index % 3 == 0), marks if spans else None))
    return samples


def test_the_loss_is_cross_entropy_with_positives_weighted_by_their_rarity():
    samples, validator = planted_samples(6, 0), Validator(4, FLAT, rngs=nnx.Rngs(0))
    grid, mask, targets = Weighing(samples, FLAT, TrainingSettings()).batch(samples, 8, 6)

    def plain(validator):
        labels = np.array([sample.label for sample in samples])
        losses = optax.sigmoid_binary_cross_entropy(validator(grid[:6], mask[:6]).answer, labels)
        return (losses * np.where(labels, 4 / 2, 1)).mean()

    found = jax.tree.leaves(gradient_step(validator, grid, mask, targets, 0))
    chex.assert_trees_all_close(
        found, jax.tree.leaves(jax.jit(jax.grad(plain))(validator)), atol=1e-5
    )


def test_the_culprit_is_the_planted_event():
    settings, mesh = TrainingSettings(learning_rate=0.01, batch_rows=8, epochs=30), make_mesh()
    network = ValidatorSettings(evidence="deciding")
    fit = fit_validator(
        planted_samples(90, 0, spans=True), planted_samples(30, 1), network, settings, mesh
    )
    test = planted_samples(30, 2)
    scored = score_grids(fit.validator, [sample.grid for sample in test], mesh)
    assert auroc(np.array([s.label for s in test]), np.array([s.logit for s in scored])) > 0.95
    culprits = [np.unravel_index(s.events.argmax(), s.events.shape) for s in scored[::3]]
    assert np.mean([culprit == (2, 4) for culprit in culprits]) >= 0.8
