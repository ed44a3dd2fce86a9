"""Signatures with a planted event."""

import numpy as np

from flowjax import ValidatorSettings, make_mesh
from flowjax.validator.settings import TrainingSettings
from flowjax.validator.targets import Sample
from flowjax.validator.training import fit_validator


def planted_samples(count, seed, spans=False):
    """Every third answer has one odd attention magnitude, at block 2 of token 3."""
    random, samples = np.random.default_rng(seed), []
    for index in range(count):
        grid = np.exp(random.normal(0, 0.3, (random.integers(6, 14), 4, 10))).astype(np.float32)
        grid[4, 2, 3] *= 20 ** (index % 3 == 0)
        marks = (np.arange(len(grid) - 1) == 3) & (index % 3 == 0)
        samples.append(Sample({"signatures": grid}, int(index % 3 == 0), marks if spans else None))
    return samples


def planted_fit(epochs=20, **options):
    settings = TrainingSettings(learning_rate=0.01, batch_rows=8, epochs=epochs)
    sets = planted_samples(90, 0, spans=True), planted_samples(30, 1)
    return fit_validator(
        *sets, ValidatorSettings(channels=("signatures",)), settings, make_mesh(), **options
    )
