"""The decoder's leaves. Each says what weight it needs, and a `Fill` supplies it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from flowjax.flow.numerics import contract, inner
from flowjax.models.architecture import Architecture

_FEW_ROWS = 64


@dataclass(frozen=True)
class Weight:
    """One tensor of the decoder. This description drives its shape, loading and sharding."""

    role: str
    block: int | None
    kind: str  # "weight" or "bias"
    shape: tuple[int, ...]
    split_axis: int | None = None  # the axis to shard over the mesh's model axis
    split_units: int = 1  # how many indivisible parts, such as heads, lie along that axis


Fill = Callable[[Weight], Any]


def project(
    x: Float[Array, "*lead in"], matrix: Float[Array, "out in"]
) -> Float[Array, "*lead out"]:
    """Multiply by a matrix stored [out, in]."""
    plain = partial(contract, "...i,oi->...o")
    if x.size > _FEW_ROWS * x.shape[-1]:
        return plain(x, matrix)
    return lax.platform_dependent(x, matrix, cpu=_project_few_rows, default=plain)


def _project_few_rows(x: Array, matrix: Array) -> Array:
    """Steers round XLA's slow CPU paths. The barriers stop it from rewriting them back."""
    rows = x.reshape(-1, x.shape[-1])
    if matrix.dtype == jnp.float32 and len(rows) > 1:
        # The right operand is repacked on every call, so that must not be the weights.
        y = lax.optimization_barrier(contract("oi,ri->or", matrix, rows)).T
    elif matrix.dtype == jnp.bfloat16 and len(rows) == 1:
        # One bfloat16 row is many times slower than two.
        two = lax.optimization_barrier(jnp.tile(rows.astype(matrix.dtype), (2, 1)))
        y = lax.optimization_barrier(contract("ri,oi->ro", two, matrix))[0]
    else:
        y = contract("ri,oi->ro", rows, matrix)
    return y.reshape(*x.shape[:-1], -1)


def soft_cap(x: Float[Array, " *shape"], cap: float | None) -> Float[Array, " *shape"]:
    return x if cap is None else cap * jnp.tanh(x / cap)


class Linear(nnx.Module):
    """A matrix stored [out, in], with an optional bias."""

    def __init__(self, fill: Fill, weight: Weight, bias: bool) -> None:
        self.weight = nnx.Param(fill(weight))
        offset = Weight(weight.role, weight.block, "bias", weight.shape[:1])
        self.bias = nnx.Param(fill(offset)) if bias else None

    def __call__(self, x: Float[Array, "*lead in"]) -> Float[Array, "*lead out"]:
        y = project(x, self.weight[...])
        return y if self.bias is None else y + self.bias[...]


class Norm(nnx.Module):
    """RMSNorm or LayerNorm, in float32."""

    def __init__(
        self, arch: Architecture, fill: Fill, role: str, block: int | None, width: int
    ) -> None:
        self.kind, self.eps = arch.norm, arch.norm_eps
        self.weight = nnx.Param(fill(Weight(role, block, "weight", (width,))))
        has_bias = arch.norm == "layer"
        self.bias = nnx.Param(fill(Weight(role, block, "bias", (width,)))) if has_bias else None

    @property
    def gain(self) -> Float[Array, " width"]:
        # The 1 is added in float32: folded into bfloat16 it would round small weights away.
        return self.weight[...].astype(jnp.float32) + (self.kind == "rms_plus_one")

    def __call__(self, x: Float[Array, "*lead width"]) -> Float[Array, "*lead width"]:
        if self.kind == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x * lax.rsqrt(inner(x, x)[..., None] / x.shape[-1] + self.eps) * self.gain
        return x if self.bias is None else x + self.bias[...]
