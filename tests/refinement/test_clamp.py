import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowjax
from flowjax import ClampSettings, clamp_step
from flowjax.refinement.clamp import calibrate_clamp
from tests.support.checkpoints import random_ids
from tests.support.compilation import compiled_programs

TIGHT = ClampSettings(band=0.01)
ONE_OF_EACH_FAMILY = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "gpt2"]
step = jax.jit(clamp_step)


@given(st.integers(0, 2**31), st.floats(0, 5))
def test_a_step_stays_in_its_band_never_grows_and_keeps_its_orthogonal_part(seed, band):
    random = np.random.default_rng(seed)
    entering, leaving = np.float32(random.normal(size=(2, 7, 20)))
    basis = np.float32(np.linalg.qr(random.normal(size=(20, 4)))[0])
    clamped = np.asarray(step(entering, leaving, basis, np.float32(band)))
    before, after = ((state - entering) @ basis for state in (leaving, clamped))
    sizes = np.linalg.norm(before, axis=1, keepdims=True)
    np.testing.assert_allclose(after, before * np.minimum(1, band / sizes), atol=1e-5)
    np.testing.assert_allclose((clamped - leaving) @ (np.eye(20) - basis @ basis.T), 0, atol=1e-5)
    loose = sizes[:, 0] < band - 1e-5
    np.testing.assert_array_equal(clamped[loose], leaving[loose])


def test_the_basis_and_the_band_are_the_papers(tiny):
    model, ids = flowjax.load_model(tiny("llama")), random_ids(2, 10)
    first = flowjax.generate(model, ids, max_new_tokens=8)
    state = flowjax.rollback(first.state, jnp.array([10, 14]))
    clamp = calibrate_clamp(
        model, state, jnp.array([[1], [0]]), ClampSettings(reference_positions=11)
    )
    states, unembedding = (
        np.asarray(flowjax.trace(model, state.rows.tokens).states),
        np.asarray(model.unembedding),
    )
    for row, (block, start) in enumerate([(1, 9), (0, 13)]):
        top, *rivals = np.argsort(-unembedding @ states[row, block + 1, start])[:33]
        directions = unembedding[top] - unembedding[rivals]
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        basis = np.linalg.svd(directions)[2][:16].T
        steps = (states[row, block + 1] - states[row, block])[max(start - 11, 0) : start] @ basis
        assert flowjax.geometric_drift(jnp.asarray(basis), clamp.bases[row, 0]) < 1e-3
        band = 1.05 * np.median(np.linalg.norm(steps, axis=1))
        assert clamp.bands[row, 0] == pytest.approx(band, rel=1e-3)


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_refining_equals_an_uncached_pass_with_the_clamp_and_keeps_the_prefix(tiny, name):
    model, ids = flowjax.load_model(tiny(name)), random_ids(3, 7)
    first = flowjax.generate(model, ids, max_new_tokens=8)
    tokens, blocks = np.array([0, 3, -1]), np.array([1, 0, 1])
    refined = flowjax.refine(model, first, tokens, blocks, settings=TIGHT)
    np.testing.assert_array_equal(refined.tokens[1, :3], first.tokens[1, :3])
    np.testing.assert_array_equal(refined.tokens[2], first.tokens[2])
    assert (refined.tokens[:2] != first.tokens[:2]).any()

    @jax.jit
    def uncached(model, text):
        state = flowjax.rollback(first.state, 7 + tokens)
        clamp = calibrate_clamp(model, state, blocks[:, None], TIGHT)

        def edit(block, entering, leaving):
            shrunk = jax.vmap(clamp_step)(entering, leaving, clamp.bases[:, 0], clamp.bands[:, 0])
            active = (blocks == block)[:, None] & (np.arange(15) >= 6 + tokens[:, None])
            return jnp.where(active[..., None], shrunk, leaving)

        layout = flowjax.Layout.from_mask(jnp.ones(text.shape, bool))
        return model.logits(model.run(text, layout, edit=edit).final).argmax(-1)

    expected = uncached(model, refined.state.rows.tokens)[:2, 6:-1]
    np.testing.assert_array_equal(refined.tokens[:2], expected)


def test_a_clamp_that_never_binds_equals_none_and_culprits_do_not_recompile(tiny):
    model, loose = flowjax.load_model(tiny("llama")), ClampSettings(band=1e9)
    first = flowjax.generate(model, random_ids(3, 7), max_new_tokens=8)
    refined = flowjax.refine(model, first, [0, 2, 5], [0, 1, 1], settings=loose)
    with compiled_programs() as programs:
        plain = flowjax.refine(model, first, [1, 4, 0], [-1, -1, -1], settings=loose)
    assert not programs
    np.testing.assert_array_equal(refined.tokens, first.tokens)
    np.testing.assert_array_equal(plain.tokens, first.tokens)
