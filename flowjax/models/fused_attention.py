"""JAX's fused attention kernels: cuDNN on NVIDIA GPUs, and Splash on TPUs.

Both take the layout's mask for one band of queries at a time, so the mask stays linear in the
length, and each band is given only the keys that precede its end.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from flowjax.models.architecture import AttentionPattern
from flowjax.models.attention import Keys, Queries
from flowjax.models.layout import Places, visible

Mask = Bool[Array, "batch query key"]
Kernel = Callable[[Queries, Keys, Keys, Mask, AttentionPattern], Queries]

# Both kernels work on whole tiles of this many tokens.
TILE = 128


def banded(
    kernel: Kernel,
    pattern: AttentionPattern,
    q: Queries,
    k: Keys,
    v: Keys,
    places: Places,
    band: int = 2048,
) -> Queries:
    """Self-attention over a lane, with no cache."""
    bands = []
    for start in range(0, q.shape[1], band):
        end = start + band
        queries = Places(*(part[:, start:end] for part in places))
        mask = visible(queries, Places(*(part[:, :end] for part in places)), pattern.window)
        bands.append(kernel(q[:, start:end], k[:, :, :end], v[:, :, :end], mask, pattern))
    return jnp.concatenate(bands, axis=1).astype(jnp.float32)


def cudnn_kernel(q: Queries, k: Keys, v: Keys, mask: Mask, pattern: AttentionPattern) -> Queries:
    mixed = jax.nn.dot_product_attention(
        lax.collapse(q, 2, 4),
        k.swapaxes(1, 2),
        v.swapaxes(1, 2),
        mask=mask[:, None],
        scale=pattern.scale,
        # It spares the tiles above the diagonal, which cuDNN draws from the first key.
        is_causal=mask.shape[1] == mask.shape[2],
        implementation="cudnn",
    )
    return mixed.reshape(q.shape)


def splash_kernel(q: Queries, k: Keys, v: Keys, mask: Mask, pattern: AttentionPattern) -> Queries:
    # Pallas is slow to import, and only TPUs need it.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    size = 4 * TILE if mask.shape[1] % (4 * TILE) == 0 else TILE
    names = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    make_kernel = partial(
        splash.make_splash_mqa_single_device,
        block_sizes=splash.BlockSizes(**dict.fromkeys(names, size)),  # type: ignore[arg-type]
        attn_logits_soft_cap=pattern.soft_cap,
    )

    def one_lane(inputs: tuple[Array, Array, Array, Array]) -> Array:
        q, k, v, mask = inputs
        kernel = make_kernel(mask[None])
        # Splash turns this flag into a tracer, and then branches on it.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        # Mapping a one-head kernel over the heads lets them all share one copy of the mask.
        per_group = jax.vmap(kernel, (0, None, None))
        mixed = jax.vmap(per_group)(jnp.moveaxis(q, 0, 2)[:, :, None], k, v)[:, :, 0]
        return jnp.moveaxis(mixed, 2, 0)

    return lax.map(one_lane, ((q.astype(jnp.float32) * pattern.scale).astype(q.dtype), k, v, mask))
