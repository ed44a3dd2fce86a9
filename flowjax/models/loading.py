"""Fills a decoder from a checkpoint, one tensor at a time, straight to its shards."""

import os
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from flowjax.errors import ModelError
from flowjax.models.architecture import Architecture
from flowjax.models.checkpoint import Checkpoint
from flowjax.models.configs import parse_config
from flowjax.models.decoder import Decoder
from flowjax.models.families import FAMILIES
from flowjax.models.kernels import Target, local_target
from flowjax.models.layers import Weight
from flowjax.models.sharding import automatic, weight_sharding

_HEAD = "lm_head.weight"
_CHUNK_VALUES = 1 << 22


class _Source(NamedTuple):
    tensor: str
    offset: int  # of the weight's first output within a stacked tensor
    transposed: bool


def load_model(
    name_or_folder: str | os.PathLike[str], dtype: DTypeLike = "float32", mesh: Mesh | None = None
) -> Decoder:
    """Load Hugging Face safetensors by hub name or folder. No tokenizer files are needed.

    With a `mesh` that has a `model` axis, the weights are sharded over that axis.
    """
    return load_weights(
        Checkpoint(name_or_folder), dtype, None if mesh is None else automatic(mesh)
    )


def load_weights(checkpoint: Checkpoint, dtype: DTypeLike, mesh: Mesh | None) -> Decoder:
    dtype = weight_dtype(dtype)
    arch = _checked_architecture(checkpoint)
    sources = _sources(arch)

    def fill(weight: Weight) -> jax.Array:
        values = _read(checkpoint, weight, sources[weight], dtype)
        if mesh is None:
            return jax.block_until_ready(jax.device_put(values))
        sharding = weight_sharding(weight, mesh)
        placed = jax.make_array_from_callback(weight.shape, sharding, values.__getitem__)
        return jax.block_until_ready(placed)

    return Decoder(arch, fill, local_target(arch, dtype, mesh))


def weight_dtype(dtype: DTypeLike) -> np.dtype:
    for allowed in (jnp.dtype("float32"), jnp.dtype("bfloat16")):
        if dtype == allowed.name or (not isinstance(dtype, str) and dtype == allowed):
            return allowed
    raise ModelError(f"dtype must be bfloat16 or float32, not {dtype}; float16 would overflow.")


def stored_shapes(arch: Architecture) -> dict[str, tuple[int, ...]]:
    """The tensors that a checkpoint of this architecture holds, without their prefix."""
    shapes = {}
    for weight, source in _sources(arch).items():
        shape = (source.offset + weight.shape[0], *weight.shape[1:])
        shapes[source.tensor] = shape[::-1] if source.transposed else shape
    return shapes


def _sources(arch: Architecture) -> dict[Weight, _Source]:
    family, sources = FAMILIES[arch.family], {}
    filled: Counter[str] = Counter()

    def note(weight: Weight) -> jax.ShapeDtypeStruct:
        in_block = weight.block is not None
        prefix = f"{family.modules['block']}.{weight.block}." if in_block else ""
        tensor = f"{prefix}{family.modules[weight.role]}.{weight.kind}"
        transposed = family.transposed and in_block and len(weight.shape) == 2
        sources[weight] = _Source(tensor, filled[tensor], transposed)
        filled[tensor] += weight.shape[0]
        return jax.ShapeDtypeStruct(weight.shape, jnp.float32)

    Decoder(arch, note, Target())
    return sources


def _checked_architecture(checkpoint: Checkpoint) -> Architecture:
    arch = parse_config(checkpoint.config)
    found = {name: shape for name, (_, _, shape) in checkpoint.tensors.items()}
    # A stored head wins over the config's tie, as in `transformers`, unless it is just a copy.
    has_spare_head = arch.tied_head and _HEAD in found
    expected = stored_shapes(replace(arch, tied_head=False) if has_spare_head else arch)
    faults = [f"{name} is missing" for name in expected if name not in found]
    faults += [f"{name} is unexpected" for name in found if name not in expected]
    faults += [
        f"{name} has shape {found[name]}, not {shape}"
        for name, shape in expected.items()
        if found.get(name, shape) != shape
    ]
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise ModelError(
            f"The weights of {checkpoint.name} do not match its config.json: "
            f"{'; '.join(faults[:5])}{more}."
        )
    if has_spare_head:
        embedding = f"{FAMILIES[arch.family].modules['embedding']}.weight"
        same = all(
            np.array_equal(checkpoint.read(_HEAD, rows), checkpoint.read(embedding, rows))
            for rows in _chunks(found[_HEAD])
        )
        return replace(arch, tied_head=same)
    return arch


def _read(checkpoint: Checkpoint, weight: Weight, source: _Source, dtype: np.dtype) -> np.ndarray:
    """Read and convert in chunks, so that no second copy of a large tensor ever exists."""
    values, first = np.empty(weight.shape, dtype), source.offset
    if source.transposed:
        for rows in _chunks(weight.shape[::-1]):
            values.T[rows] = checkpoint.read(source.tensor, rows)[:, first : first + len(values)]
    else:
        for rows in _chunks(weight.shape):
            values[rows] = checkpoint.read(
                source.tensor, slice(first + rows.start, first + rows.stop)
            )
    return values


def _chunks(shape: tuple[int, ...]) -> list[slice]:
    step = max(1, _CHUNK_VALUES // int(np.prod(shape[1:])))
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
