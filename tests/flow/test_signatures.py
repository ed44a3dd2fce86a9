from dataclasses import replace
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flowjax
from flowjax import BoundaryNorms, FlowSettings, Frames, fit_frames, flow_signatures
from tests.support import reference_flow as reference
from tests.support.checkpoints import random_ids

SETTINGS = FlowSettings(window_length=4, window_stride=2, rank=4, competitors=5)
BLOCKS, POSITIONS, DIM, STARTS = 8, 7, 24, (0, 2, 4, 5)


def make_answer(kind="layer", seed=0):
    random = np.random.default_rng(seed)
    attention, mlp = 0.3 * random.normal(size=(2, BLOCKS, POSITIONS, DIM))
    first = random.normal(size=(1, POSITIONS, DIM)) + 0.5
    states = np.cumsum(np.concatenate([first, attention + mlp]), axis=0)
    gains, biases = random.normal(1, 0.3, (2, BLOCKS + 1, DIM))
    answer = SimpleNamespace(
        wide=tuple(jnp.float32(part) for part in (states, attention, mlp)),
        norms=BoundaryNorms(jnp.float32(gains), 1e-2, kind),
        exact_norms=reference.Norms(gains, biases, 1e-2, kind == "layer"),
        unembedding=jnp.float32(random.normal(size=(90, DIM))),
    )
    answer.frames = fit_frames(answer.wide[0], answer.norms, answer.unembedding, None, SETTINGS)
    return answer


@pytest.fixture(scope="module")
def answer():
    return make_answer()


@pytest.mark.parametrize(
    ("kind", "centre", "anchor"),
    [("rms", "stored", "last"), ("layer", "median", "last"), ("layer", "mean", "first")],
)
def test_float64_numpy_agrees(kind, centre, anchor):
    answer = make_answer(kind)
    centres = {
        "stored": lambda block, _: np.asarray(answer.frames.centres[block]),
        "median": lambda _, steps: np.median(steps, axis=0),
        "mean": lambda _, steps: steps.mean(axis=0),
    }
    offset = 3 if anchor == "last" else 0
    expected = reference.signatures(
        *answer.wide, answer.exact_norms, answer.frames.bases, STARTS, offset, centres[centre]
    )
    settings = replace(SETTINGS, centre=centre, anchor=anchor)
    found = flow_signatures(*answer.wide, answer.norms, answer.frames, None, settings)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_frames_span_what_float64_numpy_finds(answer):
    states, unembedding = np.float64(answer.wide[0]), np.float64(answer.unembedding)
    expected = reference.frames(states, answer.exact_norms, unembedding, STARTS, 4, 5, 4)
    assert flowjax.geometric_drift(answer.frames.bases, jnp.float32(expected)).max() < 1e-4


@pytest.mark.parametrize("centre", ["stored", "mean", "geometric_median", "median"])
def test_rotating_the_bases_changes_nothing_but_the_coordinate_median(answer, centre):
    """Also fails if the transport is applied transposed."""
    turns = np.linalg.qr(np.random.default_rng(1).normal(size=(len(STARTS), 4, 4)))[0]
    targets = list(flowjax.depth_windows(BLOCKS, SETTINGS).owners[1:])
    turned = Frames(
        jnp.float32(answer.frames.bases @ turns),
        jnp.float32(np.einsum("bi,bij->bj", answer.frames.centres, turns[targets])),
    )
    settings = replace(SETTINGS, centre=centre)
    before, after = (
        flow_signatures(*answer.wide, answer.norms, frames, None, settings)
        for frames in (answer.frames, turned)
    )
    moved = np.abs(before - after).max(axis=(0, 1)) > 1e-4
    assert np.flatnonzero(moved).tolist() == ([1] if centre == "median" else [])


def test_changing_the_monitors_bias_changes_nothing(tiny):
    model = flowjax.load_model(tiny("gpt2"))
    wide = [part[0] for part in flowjax.trace(model, random_ids(1, 9))]

    def measure():
        norms = model.boundary_norms()
        frames = fit_frames(wide[0], norms, model.unembedding, None, SETTINGS)
        return flow_signatures(*wide, norms, frames, None, SETTINGS)

    before = measure()
    for norm in [model.final_norm, *(block.attention.norm for block in model.blocks)]:
        norm.bias[...] += 3.0
    np.testing.assert_array_equal(measure(), before)
    norm = model.blocks[1].attention.norm
    centred = model.boundary_norms().centred(1, wide[0][1])
    np.testing.assert_allclose(centred, norm(wide[0][1]) - norm.bias[...], atol=1e-5)


def test_the_effective_update_converges_with_more_nodes(answer):
    (states, attention, mlp), frame = answer.wide, answer.frames.bases[1]
    norm = answer.exact_norms
    exact = (norm(3, np.float64(states[3])) - norm(3, np.float64(states[2]))) @ np.float64(frame)
    errors = []
    for nodes in (3, 5, 33):
        parts = flowjax.component_contributions(
            states[2], attention[2], mlp[2], frame, answer.norms, 3, nodes
        )
        errors.append(np.abs(parts.attention + parts.mlp - exact).max())
    assert errors[0] > 5 * errors[1] > 5 * errors[2]
    assert errors[2] < 2e-6


def test_a_step_is_paired_with_its_own_blocks_injections(answer):
    attention = jnp.zeros_like(answer.wide[1]).at[2].set(answer.wide[1][2])
    mlp = jnp.zeros_like(attention).at[6].set(answer.wide[2][6])
    states = jnp.cumsum(jnp.concatenate([answer.wide[0][:1], attention + mlp]), axis=0)
    found = flow_signatures(states, attention, mlp, answer.norms, answer.frames, None, SETTINGS)
    active = [np.flatnonzero(found[:, 0, feature]).tolist() for feature in (3, 4, 5)]
    assert active == [[2], [6], [2, 6]]


def test_raw_states_have_no_norm_and_no_nonlinearity(answer):
    settings = replace(SETTINGS, states="raw")
    found = flow_signatures(*answer.wide, answer.norms, answer.frames, None, settings)
    step = (answer.wide[0][1] - answer.wide[0][0]) @ answer.frames.bases[0]
    np.testing.assert_allclose(found[0, :, 0], np.linalg.norm(step, axis=-1), rtol=1e-5)
    np.testing.assert_allclose(found[0, :, 5], found[0, :, 0], rtol=1e-4)
    assert found[..., 6].max() < 1e-5


@pytest.mark.parametrize("max_directions", [20_000, 50])
def test_padding_on_either_side_changes_nothing(answer, max_directions):
    settings = replace(SETTINGS, scope="answer", centre="median", max_directions=max_directions)

    def measure(left, right):
        wide = [
            jnp.pad(x, ((0, 0), (left, right), (0, 0)), constant_values=jnp.nan)
            for x in answer.wide
        ]
        mask = jnp.pad(jnp.ones(POSITIONS, bool), (left, right))
        frames = fit_frames(wide[0], answer.norms, answer.unembedding, mask, settings)
        return flow_signatures(*wide, answer.norms, frames, mask, settings)

    padded = measure(3, 2)
    np.testing.assert_allclose(padded[:, 3:-2], measure(0, 0), rtol=1e-3, atol=1e-4)
    assert not padded[:, :3].any() and not padded[:, -2:].any()


def test_works_under_jit_vmap_and_grad(answer):
    batch = jax.tree.map(lambda *parts: jnp.stack(parts), answer.wide, make_answer(seed=1).wide)
    masks = jnp.arange(POSITIONS) < jnp.array([[POSITIONS], [4]])

    def total(wide, mask):
        return flow_signatures(*wide, answer.norms, answer.frames, mask, SETTINGS).sum()

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(total)))(batch, masks)
    np.testing.assert_allclose(values[0], total(answer.wide, masks[0]), rtol=1e-5)
    chex.assert_tree_all_finite(gradients)
    assert not gradients[0][1, :, 4:].any()

    direction = np.random.default_rng(2).normal(size=answer.wide[1].shape)
    stored = lambda block, _: np.asarray(answer.frames.centres[block])  # noqa: E731
    ahead, behind = (
        reference.signatures(
            answer.wide[0],
            np.float64(answer.wide[1]) + step * direction,
            answer.wide[2],
            answer.exact_norms,
            answer.frames.bases,
            STARTS,
            3,
            stored,
        ).sum()
        for step in (1e-6, -1e-6)
    )
    np.testing.assert_allclose(
        (gradients[1][0] * direction).sum(), (ahead - behind) / 2e-6, rtol=1e-3
    )


def test_geometry_is_float32_at_highest_precision_for_bfloat16_states(answer):
    def measure(*wide):
        frames = fit_frames(wide[0], answer.norms, jnp.bfloat16(answer.unembedding), None, SETTINGS)
        return flow_signatures(*wide, answer.norms, frames, None, SETTINGS)

    lowered = jax.jit(measure).lower(*map(jnp.bfloat16, answer.wide))
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    # The readout only ranks tokens, and multiplies as the model's own head does.
    [readout] = [line for line in products if f"x{len(answer.unembedding)}xf32>" in line]
    products.remove(readout)
    assert len(products) > 10
    assert all("HIGHEST, HIGHEST" in line and "bf16" not in line for line in products)
    assert lowered.out_info.dtype == jnp.float32
