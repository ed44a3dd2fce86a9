from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from flowjax.models import fused_attention, kernels
from flowjax.models.architecture import AttentionPattern
from flowjax.models.attention import blocked_attention
from flowjax.models.configs import parse_config
from flowjax.models.layout import Places
from tests.support.checkpoints import TINY_CONFIGS

PATTERNS = [
    AttentionPattern(0.3),
    AttentionPattern(0.3, window=9),
    AttentionPattern(2.0, soft_cap=2.0),
]


def make_inputs(tokens, width=8, dtype=jnp.float32, offset=0.0):
    """Rows of 30 tokens behind a shared prefix of 10, in two lanes."""
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 2, 2, tokens, width))
    slots = np.tile(np.arange(tokens), (2, 1))
    row, within = np.divmod(slots - 10, 30)
    places = Places(
        slots, np.where(slots < 10, slots, 10 + within), np.where(slots < 10, tokens, 40 + 30 * row)
    )
    return *(
        jnp.asarray(x, dtype)
        for x in (np.moveaxis(q, 3, 1) + offset, k[:, :, 0] + offset, v[:, :, 0])
    ), places


def exact(q, k, v, places, pattern):
    scores = np.einsum("bqhgw,bhkw->bhgqk", np.float64(q), np.float64(k)) * pattern.scale
    if pattern.soft_cap:
        scores = pattern.soft_cap * np.tanh(scores / pattern.soft_cap)
    slots, positions, reach = (part[0] for part in places)
    mask = (slots <= slots[:, None]) & (slots[:, None] < reach)
    mask &= positions[:, None] - positions < (pattern.window or np.inf)
    scores = np.where(mask, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("bhgqk,bhkw->bqhgw", weights / weights.sum(-1, keepdims=True), np.float64(v))


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("tile", [16, 128])
def test_blocked_attention_is_exact(pattern, tile):
    *qkv, places = make_inputs(100)
    marks = np.float32(np.random.default_rng(1).random((2, 100, 3)) < 0.5)
    found, shares = blocked_attention(*qkv, places, places, pattern, tile, marks)
    np.testing.assert_allclose(found, exact(*qkv, places, pattern), atol=1e-5)
    marked = np.stack([marks] * 2, axis=1)
    np.testing.assert_allclose(shares, exact(*qkv[:2], marked, places, pattern), atol=1e-5)


def test_gradients_do_not_depend_on_the_tile():
    *qkv, places = make_inputs(50)
    gradient = jax.grad(
        lambda qkv, tile: (blocked_attention(*qkv, places, places, PATTERNS[1], tile)[0] ** 2).sum()
    )
    for tiled, whole in zip(gradient(qkv, 16), gradient(qkv, 64), strict=True):
        np.testing.assert_allclose(tiled, whole, atol=1e-4)


def test_bfloat16_scores_accumulate_in_float32():
    *qkv, places = make_inputs(100, dtype=jnp.bfloat16, offset=30.0)
    found, _ = blocked_attention(*qkv, places, places, PATTERNS[0], 16)
    np.testing.assert_allclose(found, exact(*qkv, places, PATTERNS[0]), atol=2e-2)


def test_memory_grows_linearly_with_the_length():
    def memory(tokens):
        *qkv, places = make_inputs(tokens)
        compiled = blocked_attention.lower(*qkv, places, places, PATTERNS[0], 256).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(16_384) < 4.5 * memory(4096)


@pytest.fixture
def emulated(monkeypatch):
    """Splash in Pallas's interpreter, and the cuDNN call with XLA's implementation behind it."""
    make, attention = splash.make_splash_mqa_single_device, jax.nn.dot_product_attention
    monkeypatch.setattr(splash, "make_splash_mqa_single_device", partial(make, interpret=True))
    monkeypatch.setattr(
        jax.nn,
        "dot_product_attention",
        lambda *a, **k: attention(*a, **k | {"implementation": "xla"}),
    )


@pytest.mark.parametrize(
    ("kernel", "pattern"),
    [(fused_attention.cudnn_kernel, pattern) for pattern in PATTERNS[:2]]
    + [(fused_attention.splash_kernel, pattern) for pattern in PATTERNS[1:]],
)
def test_the_fused_kernels_get_the_right_arguments(emulated, kernel, pattern):
    *qkv, places = make_inputs(256, width=128)
    found = jax.jit(partial(fused_attention.banded, kernel, pattern, band=128))(*qkv, places)
    np.testing.assert_allclose(found, exact(*qkv, places, pattern), atol=1e-4)


@pytest.mark.parametrize(
    ("platform", "name", "dtype", "kernel"),
    [
        ("gpu", "llama", "bfloat16", fused_attention.cudnn_kernel),
        ("gpu", "gemma2", "bfloat16", None),
        ("gpu", "llama", "float32", None),
        ("tpu", "gemma2", "bfloat16", fused_attention.splash_kernel),
        ("cpu", "llama", "bfloat16", None),
    ],
)
def test_a_fused_kernel_is_planned_only_where_it_is_faithful(platform, name, dtype, kernel):
    arch = parse_config(TINY_CONFIGS[name])
    assert kernels.plan_target(platform, arch, jnp.dtype(dtype), None).fused is kernel


def test_a_kernel_that_fails_or_disagrees_on_the_device_is_dropped(monkeypatch, caplog):
    def faithful(q, k, v, mask, pattern):
        scores = jnp.einsum("bqhgw,bhkw->bhgqk", q, k, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(scores * pattern.scale, where=mask)
        return jnp.einsum("bhgqk,bhkw->bqhgw", weights, jnp.float32(v))

    def causal_only(q, k, v, mask, pattern):
        return faithful(
            q, k, v, jnp.tri(*mask.shape[1:], mask.shape[2] - mask.shape[1], dtype=bool), pattern
        )

    def chosen(kernel):
        monkeypatch.setattr(kernels, "plan_target", lambda *_: kernels.Target(fused=kernel))
        return kernels.local_target(
            parse_config(TINY_CONFIGS["llama"]), jnp.dtype("bfloat16"), None
        ).fused

    assert chosen(faithful) is faithful
    assert chosen(causal_only) is None and "off by" in caplog.text
    assert chosen(fused_attention.cudnn_kernel) is None and "cuDNN" in caplog.text
