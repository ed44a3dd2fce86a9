from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowjax import (
    FlowSettings,
    depth_windows,
    fit_subspace,
    geometric_drift,
    procrustes,
    top_tokens,
)
from flowjax.flow.centres import CENTRES, geometric_median, masked_median
from flowjax.flow.frames import fit_bases
from flowjax.flow.monitor import anchored_drift
from flowjax.flow.numerics import to_bfloat16
from flowjax.flow.subspace import iterate_subspace

seeds = st.integers(0, 2**31)


def random_frame(random, dim=20, rank=4):
    return jnp.float32(np.linalg.qr(random.normal(size=(dim, rank)))[0])


def test_the_papers_windows():
    windows = depth_windows(30, FlowSettings())
    assert windows.starts == (0, 4, 8, 12, 16, 20, 23)
    assert [windows.owners[b] for b in (0, 3, 4, 22, 23, 30)] == [0, 0, 1, 5, 6, 6]
    assert windows.anchors == (7, 11, 15, 19, 23, 27)


@given(st.integers(1, 50), st.integers(1, 12), st.integers(1, 12))
def test_every_boundary_lies_in_the_window_that_owns_it(blocks, length, stride):
    settings = FlowSettings(window_length=length, window_stride=min(stride, length))
    windows = depth_windows(blocks, settings)
    assert windows.starts[-1] + windows.length == blocks + 1
    assert all(0 <= b - windows.starts[j] < windows.length for b, j in enumerate(windows.owners))


@pytest.mark.parametrize(("state_chunk", "vocab"), [(4, 70), (7, 1000), (1024, 20)])
def test_the_chunked_readout_equals_a_full_sort(state_chunk, vocab):
    random = np.random.default_rng(0)
    states, unembedding = (jnp.float32(random.normal(size=s)) for s in [(3, 5, 12), (vocab, 12)])
    found = top_tokens(states, unembedding, 9, state_chunk)
    np.testing.assert_array_equal(found, np.argsort(-states @ unembedding.T)[..., :9])


def iterate(stack, rank):
    parts = jnp.float32(stack).reshape(3, -1, stack.shape[1])
    return iterate_subspace(parts.__getitem__, 3, stack.shape[1], rank)


@pytest.mark.parametrize("decay", [0.25, 0.5, 1.0, 2.0])
def test_the_iterated_frame_captures_the_exact_ones_energy_without_a_spectral_gap(decay):
    stack = np.random.default_rng(0).normal(size=(900, 300)) * np.arange(1, 301) ** -decay
    exact, iterated = fit_subspace(jnp.float32(stack), 8), iterate(stack, 8)
    np.testing.assert_allclose(iterated.T @ iterated, np.eye(8), atol=1e-5)
    assert np.sum((stack @ iterated) ** 2) >= 0.999 * np.sum((stack @ exact) ** 2)


@pytest.mark.parametrize("rank", [0, 1, 3, 12])
def test_the_iteration_finds_the_exact_frame_of_a_narrow_stack_with_a_ruling_direction(rank):
    random = np.random.default_rng(0)
    weights = random.normal(size=(90, rank)) * np.array([60, *range(2, 13)])[:rank]
    stack = weights @ random.normal(size=(rank, 60))
    assert geometric_drift(iterate(stack, 8), fit_subspace(jnp.float32(stack), 8)) < 1e-2


def test_merging_repeated_pairs_keeps_their_weight():
    random, settings = (
        np.random.default_rng(0),
        FlowSettings(window_length=3, rank=3, window_stride=2),
    )
    tokens = jnp.int32(random.zipf(1.3, (70, 5, 9)) % 200)
    given = tokens, jnp.float32(random.normal(size=(200, 12))), jnp.arange(70) % 7 > 0
    merged = fit_bases(*given, replace(settings, scope="answer", centre="mean"))
    np.testing.assert_allclose(merged, fit_bases(*given, settings), atol=1e-4)


@pytest.mark.parametrize("count", [10, 200])
def test_a_frame_is_the_top_right_singular_vectors_of_the_uncentred_stack(count):
    stack = np.random.default_rng(0).normal(2, 1, (count, 20)) * np.linspace(3, 1, 20)
    frame, expected = fit_subspace(jnp.float32(stack), 4), np.linalg.svd(stack)[2][:4].T
    np.testing.assert_allclose(np.abs(frame.T @ expected), np.eye(4), atol=1e-4)
    np.testing.assert_allclose(fit_subspace(jnp.float32(-stack[::-1]), 4), frame, atol=1e-4)


@given(seeds, st.integers(0, 3), st.booleans())
def test_a_rank_deficient_stack_is_completed(seed, rank, on_axes):
    random = np.random.default_rng(seed)
    span = np.eye(20)[:rank] if on_axes else random.normal(size=(rank, 20))
    stack = jnp.float32(random.normal(size=(30, rank)) @ span)
    frame = fit_subspace(stack, 4)
    np.testing.assert_allclose(frame.T @ frame, np.eye(4), atol=1e-5)
    np.testing.assert_allclose(stack @ frame @ frame.T, stack, atol=1e-4)
    assert geometric_drift(frame, fit_subspace(stack[::-1] * 3, 4)) < 1e-3


def test_an_empty_masked_or_non_finite_stack_gives_the_fixed_frame():
    for stack, mask in [
        (jnp.zeros((0, 6)), None),
        (jnp.ones((9, 6)), jnp.zeros(9, bool)),
        (jnp.full((2, 6), jnp.nan), None),
    ]:
        np.testing.assert_array_equal(fit_subspace(stack, 3, mask), np.eye(6, 3))


@given(seeds)
def test_transport_carries_coordinates_between_bases_of_one_subspace(seed):
    random = np.random.default_rng(seed)
    source, z = random_frame(random), random.normal(size=20)
    target = source @ random_frame(random, 4)
    np.testing.assert_allclose(procrustes(source, target) @ (z @ source), z @ target, atol=1e-5)
    assert geometric_drift(source, target) < 2e-6


@given(seeds, st.sampled_from([0, 1e-4, 1e-2, 1, 100]))
def test_anchored_drift_is_bounded_by_geometric_drift(seed, distance):
    random = np.random.default_rng(seed)
    source = random_frame(random)
    target = jnp.float32(np.linalg.qr(source + distance * random.normal(size=(20, 4)))[0])
    anchored = anchored_drift(jnp.float32(random.normal(size=(50, 20))), source, target)
    geometric = geometric_drift(source, target)
    projectors = [np.float64(frame) @ np.float64(frame).T for frame in (source, target)]
    assert geometric == pytest.approx(np.linalg.norm(projectors[1] - projectors[0], 2), abs=2e-6)
    assert anchored.min() >= 0 and anchored.max() <= geometric + 1e-6 and geometric <= 1


def test_frames_and_transports_map_under_a_callers_jit_and_vmap():
    stacks = jax.random.normal(jax.random.key(0), (3, 2, 30, 20))

    def turn(pair):
        return procrustes(fit_subspace(pair[0], 4), fit_subspace(pair[1], 4))

    np.testing.assert_allclose(
        jax.jit(jax.vmap(turn))(stacks), np.stack(list(map(turn, stacks))), atol=1e-4
    )


@given(seeds, st.lists(st.booleans(), min_size=8, max_size=8).filter(any))
def test_the_masked_median_ignores_masked_entries(seed, mask):
    points = np.random.default_rng(seed).normal(size=(8, 3))
    found = masked_median(jnp.float32(points), jnp.array(mask))
    np.testing.assert_allclose(found, np.median(points[mask], axis=0), atol=1e-6)


@pytest.mark.parametrize("centre", CENTRES.values())
def test_a_centre_of_nothing_is_zero(centre):
    assert centre(jnp.full((4, 3), jnp.nan), jnp.zeros(4, bool)).tolist() == [0, 0, 0]


def test_the_geometric_median_balances_the_pulls_of_its_points():
    points = np.random.default_rng(0).standard_cauchy((40, 3))
    pulls = points - np.asarray(geometric_median(jnp.float32(points), jnp.ones(40, bool)))
    assert np.abs((pulls / np.linalg.norm(pulls, axis=1, keepdims=True)).mean(0)).max() < 1e-3


def test_the_fast_cast_to_bfloat16_is_the_plain_one():
    edges = [0.0, -0.0, np.inf, np.nan, 3.4e38, 1 + 2**-8, 1 + 3 * 2**-8]
    values = jnp.array([*edges, *np.random.default_rng(0).standard_cauchy(1000)], jnp.float32)
    found, slopes = jax.jvp(jax.jit(to_bfloat16), (values,), (values,))
    for result in (found, slopes):
        np.testing.assert_array_equal(np.float32(result), np.float32(values.astype(jnp.bfloat16)))
