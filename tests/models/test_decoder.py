from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flowjax
from flowjax.data.packing import packed_batches
from flowjax.errors import ModelError
from flowjax.models.rope import parse_rope
from tests.support.checkpoints import VOCAB, random_ids, relative_error


@pytest.mark.parametrize("name", ["gpt2", "phi3"])
def test_a_row_padded_on_either_side_equals_the_row_alone(tiny, name):
    model, ids = flowjax.load_model(tiny(name)), random_ids(1, 9)
    padded = np.concatenate(
        [np.pad(ids, ((0, 0), side), constant_values=2) for side in [(15, 0), (0, 15)]]
    )
    logits = model(padded, padded != 2)
    assert np.isfinite(logits).all()
    np.testing.assert_allclose(
        logits[padded != 2].reshape(2, 9, -1), np.tile(model(ids), (2, 1, 1)), atol=1e-4
    )


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "phi3"])
def test_packed_rows_that_share_prefixes_equal_the_rows_alone(tiny, name):
    model = flowjax.load_model(tiny(name))
    model.target = replace(model.target, tile=16)
    rows = [
        row[:size].astype(np.int32)
        for row, size in zip(random_ids(6, 30), [30, 30, 12] * 2, strict=True)
    ]
    for row, shared in zip(rows, [30, 20, 12, 3, 3, 0], strict=True):
        row[:shared] = rows[0][:shared]
    packed = jax.jit(lambda model, *inputs: model.logits(model.run(*inputs).final))
    for batch in packed_batches(rows, 1, None, model.arch.rope_switch):
        logits = np.asarray(packed(model, batch.ids, flowjax.Layout.from_batch(batch)))
        for index, lane, slots in batch.placements:
            assert (
                relative_error(logits[lane, slots], np.asarray(model(rows[index][None])[0])) < 1e-5
            )


def test_works_under_a_callers_jit_vmap_and_grad(tiny):
    model, ids = flowjax.load_model(tiny("llama")), random_ids(2, 8)
    mapped = jax.jit(
        jax.vmap(lambda model, row: flowjax.trace(model, row[None]).states[0], (None, 0))
    )
    np.testing.assert_allclose(mapped(model, ids), flowjax.trace(model, ids).states, atol=1e-4)
    gradient = (
        jax.grad(lambda model: model(ids).mean())(model).blocks[0].attention.query.weight[...]
    )
    assert np.isfinite(gradient).all() and gradient.any()


def test_an_edit_replaces_a_blocks_output(tiny):
    model, ids = flowjax.load_model(tiny("llama")), jnp.asarray(random_ids(1, 8))
    layout = flowjax.Layout.from_mask(jnp.ones((1, 8), bool))
    skip_last = jax.jit(
        lambda model: model.run(ids, layout, edit=lambda b, old, new: old if b == 1 else new)
    )
    np.testing.assert_allclose(
        skip_last(model).final, flowjax.trace(model, ids).states[:, 1], atol=1e-5
    )


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([[0, VOCAB]], "between 0 and"),
        ([[-1]], "between 0 and"),
        ([1, 2], "shaped"),
        ([[1] * 65], "limit of 64"),
    ],
)
def test_bad_ids_are_refused(tiny, ids, message):
    with pytest.raises(ModelError, match=message):
        flowjax.load_model(tiny("llama"))(ids)


def test_bfloat16_weights_keep_float32_states_that_do_not_overflow(tiny):
    model, ids = flowjax.load_model(tiny("gemma2"), "bfloat16"), random_ids(1, 8)
    exact = flowjax.load_model(tiny("gemma2"))
    assert 1e-4 < relative_error(model(ids), np.asarray(exact(ids))) < 5e-2
    model.embedding[...] = model.embedding[...].at[:, 0].set(1e5)
    states = flowjax.trace(model, ids).states
    assert states.dtype == jnp.float32 and np.isfinite(states).all()
    # The square root of 32 is 5.657, which bfloat16 rounds to 5.65625.
    assert states[0, 0, 0, 0] == float(jnp.bfloat16(1e5)) * 5.65625


def test_rope_stays_exact_at_far_positions():
    positions = np.array([[8190, 8191, 30_000]])
    table = parse_rope({"rope_theta": 1e4}, 64, 32_768).table(
        jnp.asarray(positions), jnp.array([30_001])
    )
    angles = positions[..., None] * 1e4 ** -(np.arange(32) / 32)
    np.testing.assert_allclose(table, [np.cos(angles), np.sin(angles)], atol=3e-3)
