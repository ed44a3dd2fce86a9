"""The one decoder. Audits, traces, prefill and decoding all go through `Decoder.run`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from flowjax.errors import ModelError
from flowjax.flow.norms import BoundaryNorms
from flowjax.flow.numerics import contract
from flowjax.models.architecture import Architecture
from flowjax.models.attention import Marks
from flowjax.models.blocks import Block, KeysValues, Shares, Stream
from flowjax.models.kernels import Target
from flowjax.models.layers import Fill, Norm, Weight, project, soft_cap
from flowjax.models.layout import Layout, pick
from flowjax.models.sharding import row_wise

# (block, state entering it, attention injection, MLP injection) -> what to keep
Observe = Callable[[int, Stream, Stream, Stream], Any]
# (block, state entering it, state leaving it) -> the state to pass on
Edit = Callable[[int, Stream, Stream], Stream]


class Pass(NamedTuple):
    """What a forward pass gives. Under `jit`, the parts that go unused cost nothing."""

    final: Stream  # leaves the last block, before the final norm
    observed: list[Any]
    cache: tuple[KeysValues, ...]
    shares: list[Shares]  # for each block, the attention that falls on marked keys


class Trace(NamedTuple):
    """Every state and injection: `states[b + 1] = states[b] + attention[b] + mlp[b]`."""

    states: Float[Array, "batch boundary token dim"]
    attention: Float[Array, "batch block token dim"]
    mlp: Float[Array, "batch block token dim"]


class Decoder(nnx.Module):
    """A causal language model. The residual stream is float32, whatever the weights are."""

    def __init__(self, arch: Architecture, fill: Fill, target: Target) -> None:
        self.arch, self.target = arch, target

        def table(role: str, rows: int) -> nnx.Param:
            return nnx.Param(fill(Weight(role, None, "weight", (rows, arch.dim), 0, rows)))

        # The largest tensors come first, while there is room for their copies in transit.
        self.embedding = table("embedding", arch.vocab)
        self.head = None if arch.tied_head else table("head", arch.vocab)
        self.positions = table("positions", arch.max_positions) if arch.learned_positions else None
        self.blocks = nnx.List([Block(arch, fill, index) for index in range(arch.blocks)])
        self.final_norm = Norm(arch, fill, "final_norm", None, arch.dim)

    @property
    def unembedding(self) -> Float[Array, "vocab dim"]:
        return (self.embedding if self.head is None else self.head)[...]

    @property
    def cache_dtype(self) -> np.dtype:
        # To write one token to a bfloat16 cache, XLA's CPU backend converts all of it, twice.
        return np.dtype("float32") if self.target.on_cpu else self.embedding.dtype

    def boundary_norms(self) -> BoundaryNorms:
        """Each block's input norm, then the final norm, without their biases."""
        norms = [block.attention.norm for block in self.blocks] + [self.final_norm]
        gains = jnp.stack([norm.gain for norm in norms])
        return BoundaryNorms(
            gains, self.arch.norm_eps, "layer" if self.arch.norm == "layer" else "rms"
        )

    def __call__(
        self, ids: Int[ArrayLike, "batch token"], mask: Bool[ArrayLike, "batch token"] | None = None
    ) -> Float[Array, "batch token vocab"]:
        """Logits. `mask` is false on padding, which may lie on either side."""
        ids, mask = checked_inputs(self.arch, ids, mask)
        return row_wise(_logits, ids)(self, ids, mask)

    def logits(self, final: Float[Array, "*lead dim"]) -> Float[Array, "*lead vocab"]:
        """The output head, on states that leave the last block."""
        return soft_cap(project(self.final_norm(final), self.unembedding), self.arch.logit_cap)

    def token_logits(
        self, final: Float[Array, "*lead dim"], ids: Int[Array, " *lead"]
    ) -> Float[Array, " *lead"]:
        """The head's logit for one token at each state, without the rest of the vocabulary."""
        logits = contract("...d,...d->...", self.final_norm(final), self.unembedding[ids])
        return soft_cap(logits, self.arch.logit_cap)

    def run(
        self,
        ids: Int[Array, "batch token"],
        layout: Layout,
        *,
        cache: Sequence[KeysValues] | None = None,
        observe: Observe | None = None,
        edit: Edit | None = None,
        marks: Marks | None = None,
        watched: Int[Array, "batch position"] | None = None,
    ) -> Pass:
        """Run the blocks. With a `cache`, tokens are written at their positions and read it.

        With `watched` slots, `observe` and the result get those alone, except in the cache. So does
        `edit`, in the last block.
        """
        # Tied to the ids, so that a CPU does not convert the whole table ahead of a decode loop.
        embedding, ids = lax.optimization_barrier((self.embedding[...], ids))
        # An index out of range gives NaN here, not the nearest row.
        h = jnp.take(embedding, ids, axis=0).astype(jnp.float32)
        # Gemma was trained with this scale rounded to the weights' dtype.
        h *= float(np.asarray(self.arch.embedding_scale, self.embedding.dtype))
        if self.positions is not None:
            h += jnp.take(self.positions[...], layout.positions, axis=0)

        tables = {
            rope: None if rope is None else rope.table(layout.positions, layout.lengths)
            for rope in dict.fromkeys(pattern.rope for pattern in self.arch.patterns)
        }
        # Otherwise XLA takes the sines again inside every block.
        tables = dict(zip(tables, lax.optimization_barrier(list(tables.values())), strict=True))
        observed, written, shares = [], [], []
        for index, block in enumerate(self.blocks):
            table, past = tables[block.attention.pattern.rope], cache[index] if cache else None
            attention, seen, share = block.attention(h, layout, table, past, self.target, marks)
            if index == len(self.blocks) - 1:  # no other token reads what this MLP adds
                h, attention, share = (pick(part, watched) for part in (h, attention, share))
                watched = None
            middle = h + attention
            mlp = block.mlp(middle)
            written.append(seen)
            shares.append(pick(share, watched))
            if observe is not None:
                observed.append(observe(index, *(pick(s, watched) for s in (h, attention, mlp))))
            h = middle + mlp if edit is None else edit(index, h, middle + mlp)
        return Pass(h, observed, tuple(written), shares)


def trace(
    model: Decoder,
    ids: Int[ArrayLike, "batch token"],
    mask: Bool[ArrayLike, "batch token"] | None = None,
) -> Trace:
    """The states `h_0 … h_B` and what attention and the MLP add in each block."""
    ids, mask = checked_inputs(model.arch, ids, mask)
    return row_wise(_trace, ids)(model, ids, mask)


def checked_inputs(
    arch: Architecture,
    ids: Int[ArrayLike, "batch token"],
    mask: Bool[ArrayLike, "batch token"] | None,
) -> tuple[Int[Array, "batch token"], Bool[Array, "batch token"]]:
    """Refuse on the host what the device would not: JAX never raises on a bad index."""
    ids = jnp.asarray(ids)
    if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ModelError(
            f"ids must be integers shaped [batch, token], not {ids.dtype}{list(ids.shape)}."
        )
    if ids.shape[1] > arch.max_positions:
        raise ModelError(f"{ids.shape[1]} tokens exceed the model's limit of {arch.max_positions}.")
    mask = jnp.ones_like(ids, bool) if mask is None else jnp.asarray(mask, bool)
    ids = jnp.where(mask, ids, 0)
    if not isinstance(ids, jax.core.Tracer) and ((ids < 0) | (ids >= arch.vocab)).any():
        raise ModelError(f"Token ids must lie between 0 and {arch.vocab - 1}.")
    return ids, mask


@jax.jit
def _logits(
    model: Decoder, ids: Int[Array, "batch token"], mask: Bool[Array, "batch token"]
) -> Float[Array, "batch token vocab"]:
    return model.logits(model.run(ids, Layout.from_mask(mask)).final)


@jax.jit
def _trace(
    model: Decoder, ids: Int[Array, "batch token"], mask: Bool[Array, "batch token"]
) -> Trace:
    run = model.run(ids, Layout.from_mask(mask), observe=lambda _, *streams: streams)
    states, attention, mlp = zip(*run.observed, strict=True)
    return Trace(*(jnp.stack(parts, axis=1) for parts in ((*states, run.final), attention, mlp)))
