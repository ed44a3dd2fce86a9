"""One transformer block, returning what it adds to the residual stream."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from flowjax.flow.numerics import to_bfloat16
from flowjax.models.architecture import Architecture
from flowjax.models.attention import Marks
from flowjax.models.kernels import Target, attend
from flowjax.models.layers import Fill, Linear, Norm, Weight
from flowjax.models.layout import Layout, Places
from flowjax.models.rope import rotate

Stream = Float[Array, "batch token dim"]
Shares = Float[Array, "batch token head mark"]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


class KeysValues(NamedTuple):
    """One block's keys and values. In a cache, the slot of a token is its position.

    Each is laid out as the right operand of its product, which a CPU then reads without a copy.
    """

    keys: Float[Array, "batch kv_head width slot"]
    values: Float[Array, "batch kv_head slot width"]

    def along_slots(self, function: Callable[[Array], Array]) -> "KeysValues":
        """`function` of the keys, and of the values, each shaped [batch, kv_head, slot, width]."""
        return KeysValues(function(self.keys.mT).mT, function(self.values))


class Attention(nnx.Module):
    """Grouped-query attention with its norms."""

    def __init__(self, arch: Architecture, fill: Fill, block: int) -> None:
        self.pattern, self.head_dim = arch.patterns[block], arch.head_dim
        norm = partial(Norm, arch, fill, block=block)

        def heads(role: str, count: int) -> Linear:
            shape = (count * arch.head_dim, arch.dim)
            return Linear(fill, Weight(role, block, "weight", shape, 0, count), arch.qkv_bias)

        self.norm = norm("attention_norm", width=arch.dim)
        self.query = heads("query", arch.heads)
        self.key = heads("key", arch.kv_heads)
        self.value = heads("value", arch.kv_heads)
        self.query_norm = norm("query_norm", width=arch.head_dim) if arch.qk_norm else None
        self.key_norm = norm("key_norm", width=arch.head_dim) if arch.qk_norm else None
        shape = (arch.dim, arch.heads * arch.head_dim)
        output = Weight("output", block, "weight", shape, 1, arch.heads)
        self.output = Linear(fill, output, arch.output_bias)
        self.post_norm = norm("attention_post_norm", width=arch.dim) if arch.post_norms else None

    # Blocks that are alike are then traced once, which is most of a command's start-up.
    @partial(jax.jit, static_argnames="target")
    def __call__(
        self,
        h: Stream,
        layout: Layout,
        rope_table: Float[Array, "2 batch token pair"] | None,
        cache: KeysValues | None,
        target: Target,
        marks: Marks | None,
    ) -> tuple[Stream, KeysValues, Shares]:
        batch, tokens, _ = h.shape
        x = self.norm(h)
        q, k, v = (
            linear(x).reshape(batch, tokens, -1, self.head_dim)
            for linear in (self.query, self.key, self.value)
        )
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q), self.key_norm(k)
        if rope_table is not None:
            q, k = rotate(q, rope_table), rotate(k, rope_table)
        # A masked NaN value would spoil the lane's other rows. Its key still spoils its own.
        v = jnp.where(jnp.isfinite(v), v, 0)

        q, k, v = (part.astype(self.query.weight.dtype) for part in (q, k, v))
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
        if cache is None:
            seen = KeysValues(k.mT, v)
            queries = keys = Places(_slots(k), layout.positions, layout.reach)
        else:
            seen = KeysValues(_write(cache.keys, k, layout, 1), _write(cache.values, v, layout, 0))
            slots = _slots(seen.values)
            queries = Places(layout.positions, layout.positions, layout.reach)
            keys = Places(slots, slots, jnp.full_like(slots, slots.shape[1]))

        grouped = q.reshape(batch, tokens, k.shape[1], -1, self.head_dim)
        k, v = seen.keys.mT, seen.values
        mixed, shares = attend(grouped, k, v, queries, keys, self.pattern, target, marks)
        shares = shares.reshape(*q.shape[:-1], shares.shape[-1])
        added = self.output(mixed.reshape(batch, tokens, -1))
        return added if self.post_norm is None else self.post_norm(added), seen, shares


class Mlp(nnx.Module):
    """The feed-forward half of a block, with its norms."""

    def __init__(self, arch: Architecture, fill: Fill, block: int) -> None:
        self.activation = arch.activation
        norm = partial(Norm, arch, fill, block=block, width=arch.dim)

        def linear(role: str, shape: tuple[int, int], axis: int) -> Linear:
            weight = Weight(role, block, "weight", shape, axis, arch.mlp_dim)
            return Linear(fill, weight, arch.mlp_bias)

        self.norm = norm("mlp_norm")
        self.gate = linear("gate", (arch.mlp_dim, arch.dim), 0) if arch.gated_mlp else None
        self.up = linear("up", (arch.mlp_dim, arch.dim), 0)
        self.down = linear("down", (arch.dim, arch.mlp_dim), 1)
        self.post_norm = norm("mlp_post_norm") if arch.post_norms else None

    @jax.jit
    def __call__(self, h: Stream) -> Stream:
        x, activate = self.norm(h), _ACTIVATIONS[self.activation]
        inner = activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x)
        added = self.down(to_bfloat16(inner) if self.down.weight.dtype == jnp.bfloat16 else inner)
        return added if self.post_norm is None else self.post_norm(added)


class Block(nnx.Module):
    """Attention, then the MLP."""

    def __init__(self, arch: Architecture, fill: Fill, index: int) -> None:
        self.attention = Attention(arch, fill, index)
        self.mlp = Mlp(arch, fill, index)


def _slots(keys: Float[Array, "batch kv_head slot width"]) -> Array:
    return jnp.broadcast_to(jnp.arange(keys.shape[2]), (keys.shape[0], keys.shape[2]))


def _write(
    cache: Array, new: Float[Array, "batch kv_head token width"], layout: Layout, slot_axis: int
) -> Array:
    def one_head(old: Array, new: Array, positions: Array) -> Array:
        places = (jnp.arange(new.shape[1]), positions[:, None]) if slot_axis else positions
        return old.at[places].set(new.astype(old.dtype), unique_indices=True)

    # An index for each head: with just one, XLA's CPU backend copies a lone row's whole cache.
    positions = jnp.broadcast_to(layout.positions[:, None], new.shape[:3])
    return jax.vmap(jax.vmap(one_head))(cache, new, positions)
