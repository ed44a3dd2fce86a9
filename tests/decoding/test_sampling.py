import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from flowjax import Sampling
from flowjax.decoding.sampling import next_token, shaped_logits
from flowjax.errors import ConfigError


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.7), (20, 0.8), (99, 0.01)])
def test_logits_are_shaped_as_transformers_shapes_them(top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 2, 60).astype(np.float32)
    best, worst = int(logits.argmax()), int(logits.argmin())
    tokens = [best, worst, best, 7, 8]  # the last two are padding
    expected = torch.tensor(logits)[None]
    steps = [RepetitionPenaltyLogitsProcessor(1.3), TemperatureLogitsWarper(0.7)]
    for step in [*steps, TopKLogitsWarper(top_k or 60), TopPLogitsWarper(top_p)]:
        expected = step(torch.tensor([tokens[:3]]), expected)
    found = shaped_logits(
        jnp.asarray(logits), jnp.array(tokens), 3, Sampling(0.7, top_k, top_p, 1.3)
    )
    np.testing.assert_allclose(found, expected[0], rtol=1e-6)


def test_draws_at_different_positions_follow_the_distribution():
    logits, key = jnp.log(jnp.array([0.5, 0.3, 0.15, 0.05])), jnp.array([1, 2], jnp.uint32)
    draw = jax.vmap(
        lambda at: next_token(logits, jnp.zeros(1, int), at, key, Sampling(1.0, top_k=3))
    )
    shares = np.bincount(draw(jnp.arange(8000)), minlength=4) / 8000
    np.testing.assert_allclose(shares, np.array([0.5, 0.3, 0.15, 0]) / 0.95, atol=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": 1, "top_p": 1.5},
        {"top_k": 5},
        {"repetition_penalty": 0},
    ],
)
def test_settings_that_make_no_sense_are_refused(settings):
    with pytest.raises(ConfigError):
        Sampling(**settings)
