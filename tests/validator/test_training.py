import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx

from flowjax import Validator, ValidatorSettings, make_mesh
from flowjax.validator.scoring import score_answers
from flowjax.validator.selection import auroc
from flowjax.validator.settings import TrainingSettings
from flowjax.validator.targets import Batcher, Sample
from flowjax.validator.training import gradient_step
from tests.support.evidence import planted_fit, planted_samples

FLAT = ValidatorSettings("flat", ("signatures",), 8, 16, 0.0, 16, "logsumexp")


def test_the_loss_is_cross_entropy_with_positives_weighted_by_their_rarity():
    samples, validator = planted_samples(6, 0), Validator(4, FLAT, rngs=nnx.Rngs(0))
    batcher = Batcher(samples, FLAT.channels, FLAT, TrainingSettings())
    evidence, mask, targets = batcher.batch(samples, 8, 16, 6)

    def plain(validator):
        labels = np.array([sample.label for sample in samples])
        losses = optax.sigmoid_binary_cross_entropy(validator(evidence, mask).answer[:6], labels)
        return (losses * np.where(labels, 4 / 2, 1)).mean()

    found = gradient_step(validator, evidence, mask, targets, 0)
    expected = nnx.state(jax.jit(jax.grad(plain))(validator), nnx.Param)
    chex.assert_trees_all_close(jax.tree.leaves(found), jax.tree.leaves(expected), atol=1e-5)


@pytest.mark.parametrize("network", [FLAT, ValidatorSettings()])
def test_a_steps_parts_hold_every_answer_once_and_whole(network):
    sizes = np.random.default_rng(0).integers(2, 400, 50)
    samples = [Sample({"signatures": np.ones((n, 1, 10))}, n % 2) for n in sizes]
    parts = list(Batcher(samples, FLAT.channels, network, TrainingSettings()).parts(samples, 2))
    held = np.concatenate([mask.sum(axis=1) for _, mask, _ in parts])
    assert sorted(held[held > 0]) == sorted(sizes)
    assert all(len(mask) % 2 == 0 for _, mask, _ in parts)


def test_the_culprit_is_the_planted_event():
    test = planted_samples(30, 2)
    scored = score_answers(planted_fit().validator, [s.evidence for s in test], make_mesh())
    assert auroc(np.array([s.label for s in test]), np.array([s.logit for s in scored])) > 0.95
    culprits = [np.unravel_index(s.events.argmax(), s.events.shape) for s in scored[::3]]
    assert np.mean([culprit == (3, 2) for culprit in culprits]) >= 0.8


def test_an_interrupted_fit_goes_on_to_the_same_weights(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        planted_fit(3, on_epoch=interrupt, checkpoint=tmp_path / "fit.npz")
    rest = []
    resumed = planted_fit(3, on_epoch=rest.append, checkpoint=tmp_path / "fit.npz")
    assert len(rest) == 2
    np.testing.assert_equal(jax.tree.leaves(resumed), jax.tree.leaves(planted_fit(3)))
