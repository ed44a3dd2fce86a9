"""Picks the attention kernel for a device."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from flowjax.data.batching import round_up
from flowjax.models import fused_attention
from flowjax.models.architecture import Architecture, AttentionPattern
from flowjax.models.attention import (
    Attended,
    Keys,
    Marks,
    Queries,
    blocked_attention,
    marks_as_values,
)
from flowjax.models.layout import Places
from flowjax.models.sharding import head_spec

# A tile's scores span all its keys, so a very long row gets smaller tiles.
_TILE_PAIRS, _SMALLEST_TILE = 1 << 23, 64
_LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """Where a decoder runs. The default, blocked attention, is right on any device."""

    mesh: Mesh | None = None
    fused: fused_attention.Kernel | None = None
    tile: int = 64
    on_cpu: bool = True


def plan_target(platform: str, arch: Architecture, dtype: np.dtype, mesh: Mesh | None) -> Target:
    """The fastest attention that JAX has for this platform and family."""
    if platform == "cpu":
        return Target(mesh)
    fused: fused_attention.Kernel | None = None
    # Neither kernel keeps float32's precision, and cuDNN has no soft-cap.
    if dtype == jnp.bfloat16 and platform == "tpu":
        fused = fused_attention.splash_kernel
    elif dtype == jnp.bfloat16 and all(pattern.soft_cap is None for pattern in arch.patterns):
        fused = fused_attention.cudnn_kernel
    return Target(mesh, fused, tile=1024, on_cpu=False)


def local_target(arch: Architecture, dtype: np.dtype, mesh: Mesh | None) -> Target:
    """The plan for this machine, keeping a fused kernel only if it proves itself on the device."""
    target = plan_target(jax.default_backend(), arch, dtype, mesh)
    # Without a mesh the caller may shard the inputs, which a fused kernel could not follow.
    placed = mesh is not None or jax.device_count() == 1
    shape = (1, 2 * fused_attention.TILE, arch.kv_heads, arch.heads // arch.kv_heads, arch.head_dim)
    if target.fused and not (placed and _agrees(target.fused, arch.patterns[0], shape)):
        return replace(target, fused=None)
    return target


def attend(
    q: Queries,
    k: Keys,
    v: Keys,
    queries: Places,
    keys: Places,
    pattern: AttentionPattern,
    target: Target,
    marks: Marks | None = None,
) -> Attended:
    # Decoding from a cache is bound by memory traffic, which a fused kernel does not reduce.
    if target.fused is None or queries is not keys or q.shape[1] % fused_attention.TILE:
        tile = min(target.tile, max(_TILE_PAIRS // round_up(k.shape[2], 1), _SMALLEST_TILE))
        return blocked_attention(q, k, v, queries, keys, pattern, tile, marks)
    fused = partial(fused_attention.banded, target.fused, pattern)
    run: Callable[..., Array] = fused
    if target.mesh is not None and target.mesh.size > 1:
        heads = head_spec(target.mesh, *k.shape[:2])
        asked = PartitionSpec(heads[0], None, heads[1])
        specs = (asked, heads, heads, PartitionSpec(heads[0]))
        run = jax.shard_map(
            fused, mesh=target.mesh, in_specs=specs, out_specs=asked, check_vma=False
        )
    mixed = run(q, k, v, keys)
    if marks is None:
        return mixed, mixed[..., :0]
    # The kernels want values as wide as the keys, so marks take a call of their own.
    count = marks.shape[-1]
    widened = jnp.zeros_like(v).at[..., :count].set(marks_as_values(marks, v))
    return mixed, run(q, k, widened, keys)[..., :count]


@cache
def _agrees(
    kernel: fused_attention.Kernel, pattern: AttentionPattern, shape: tuple[int, ...]
) -> bool:
    """Whether the kernel runs here, and matches blocked attention on rows that share a prefix."""
    q, k, v = jax.random.normal(jax.random.key(0), (3, *shape), jnp.bfloat16)
    slots = jnp.arange(shape[1])[None]
    places = Places(slots, slots, jnp.where(slots < 16, shape[1], (slots // 100 + 1) * 100))
    inputs = (q, *(part[:, :, :, 0].swapaxes(1, 2) for part in (k, v)))
    try:
        # In two bands, since the first takes another path than the rest.
        run = partial(fused_attention.banded, kernel, pattern, band=fused_attention.TILE)
        fused = jax.jit(run)(*inputs, places)
        error = jnp.abs(
            fused - blocked_attention(*inputs, places, places, pattern, shape[1])[0]
        ).max()
        if error < 0.1:
            return True
        reason = f"it is off by {error:.2g}"
    except Exception as failure:  # an old GPU, a head size or a missing cuDNN each raise their own
        reason = str(failure)
    _LOG.warning("Using blocked attention, as the fused kernel fails on this device: %s", reason)
    return False
