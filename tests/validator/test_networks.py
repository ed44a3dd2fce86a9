from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from jax.test_util import check_grads

from flowjax import Validator, ValidatorSettings
from flowjax.validator.gru import Gru
from flowjax.validator.scoring import position_tokens

PAPER = ValidatorSettings("flat", embedding_width=128, gru_width=256, dropout=0.1)
GRID = jnp.exp(jax.random.normal(jax.random.key(0), (2, 3, 6, 10)))
apply = jax.jit(Validator.__call__)


def make(settings):
    validator, random = Validator(3, settings, rngs=nnx.Rngs(0)), np.random.default_rng(0)
    return jax.tree.map(lambda x: x + jnp.float32(0.05 * random.normal(size=x.shape)), validator)


def test_the_grus_derivatives_match_finite_differences():
    inputs, valid = GRID[0, :, :2], np.array([[1, 1], [0, 1], [1, 0]], bool)
    leaves, structure = jax.tree.flatten(Gru(10, 4, nnx.Rngs(0)))
    run = jax.jit(lambda leaves, inputs: structure.unflatten(leaves)(inputs, valid))
    check_grads(run, (leaves, inputs), order=1, eps=1e-3, atol=5e-3, rtol=5e-3)


def test_the_papers_validator_equals_its_torch_counterpart():
    validator, functional = make(PAPER), torch.nn.functional
    network = validator.network

    def tensor(variable):
        return torch.tensor(np.asarray(variable[...]))

    def linear(layer, x):
        return x @ tensor(layer.kernel) + tensor(layer.bias)

    def norm(layer, x):
        return functional.layer_norm(x, x.shape[-1:], tensor(layer.scale), tensor(layer.bias))

    gru = torch.nn.GRU(128, 256, batch_first=True)
    gru.weight_ih_l0.data, gru.bias_ih_l0.data = (
        tensor(network.gru.input.kernel).T,
        tensor(network.gru.input.bias),
    )
    gru.weight_hh_l0.data = tensor(network.gru.recurrent).T
    gru.bias_hh_l0.data = functional.pad(tensor(network.gru.candidate_bias), (512, 0))
    x = norm(network.input_norm, tensor(GRID).reshape(2, 18, 10))
    x = norm(network.norm, linear(network.embed, functional.gelu(linear(network.expand, x))))
    states, _ = gru(x, tensor(network.gru.initial).repeat(1, 2, 1))
    expected = linear(network.head, states).detach().reshape(2, 3, 6).numpy()
    found = apply(validator, GRID)
    np.testing.assert_allclose(found.events, expected, atol=1e-4)
    np.testing.assert_allclose(found.answer, expected.max(axis=(1, 2)), atol=1e-4)


@pytest.mark.parametrize(
    "settings", [PAPER, replace(PAPER, pooling="logsumexp"), ValidatorSettings()]
)
def test_padding_to_twice_the_length_loses_no_event(settings):
    validator = make(settings)
    padded = jnp.pad(GRID, ((0, 0), (0, 0), (2, 4), (0, 0)), constant_values=jnp.nan)
    plain, found = (
        apply(validator, GRID),
        apply(validator, padded, jnp.isfinite(padded[:, 0, :, 0])),
    )
    np.testing.assert_allclose(found.events[..., 2:8], plain.events, atol=1e-5)
    np.testing.assert_allclose(found.answer, plain.answer, atol=1e-5)


def test_following_one_position_at_a_time_equals_reading_them_all():
    validator, evidence = make(ValidatorSettings()), GRID.swapaxes(1, 2)
    follow, memory = jax.jit(Validator.follow), None
    for at in range(6):
        trail = follow(
            validator, {"signatures": evidence[:, at : at + 1]}, np.ones((2, 1), bool), memory
        )
        memory = trail.memory[:, 0]
    whole = apply(validator, GRID)
    np.testing.assert_allclose(trail.answer[:, 0], whole.answer, atol=1e-5)
    np.testing.assert_allclose(trail.events[:, 0], whole.events[..., -1], atol=1e-5)


def test_later_tokens_never_change_earlier_scores_by_default():
    validator = make(ValidatorSettings())
    before, after = apply(validator, GRID).events, apply(validator, GRID.at[:, :, 4:].mul(3)).events
    np.testing.assert_array_equal(before[..., :4], after[..., :4])
    assert (before[..., 4:] != after[..., 4:]).all()


def test_works_under_vmap_and_grad():
    validator = make(ValidatorSettings())
    saliency = jax.jit(jax.vmap(jax.grad(lambda grid: validator(grid[None]).answer[0])))(GRID)
    assert np.isfinite(saliency).all() and saliency[:, :, 1:].any()


def test_a_culprit_is_always_an_answer_token():
    assert position_tokens(3, PAPER).tolist() == [0, 1, 2, 2]
    assert position_tokens(3, ValidatorSettings()).tolist()[1:] == [0, 1, 2]
