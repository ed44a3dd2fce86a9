"""The (data, model) mesh, and moving arrays on and off it."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from flowjax.errors import ConfigError
from flowjax.models.layers import Weight

MeshLike = Mesh | str | tuple[int, int] | None

_AXES = ("data", "model")
# The rest of a device's memory is left for activations and the KV cache.
_WEIGHT_SHARE = 0.6


def make_mesh(spec: MeshLike = None, weight_bytes: int = 0) -> Mesh:
    """A mesh from `"data=2,model=4"`, `"2x4"` or `(2, 4)`; an unnamed axis takes the rest.

    By default every device works on its own rows, and the model is split only as far as
    `weight_bytes` need to fit.
    """
    if isinstance(spec, Mesh):
        if spec.axis_names != _AXES:
            raise ConfigError(f"A mesh needs the axes {_AXES}, not {spec.axis_names}.")
        return automatic(spec)
    available = jax.device_count()
    sizes = {"model": _ways_to_fit(weight_bytes)} if spec is None else _parse(spec)
    data = sizes.get("data") or max(1, available // sizes["model"])
    model = sizes.get("model") or max(1, available // data)
    if data * model > available or (jax.process_count() > 1 and data * model != available):
        raise ConfigError(
            f"The mesh data={data},model={model} needs {data * model} devices, "
            f"but JAX sees {available}."
        )
    devices = jax.devices()[: data * model]
    return jax.make_mesh((data, model), _AXES, (AxisType.Auto,) * 2, devices=devices)


def automatic(mesh: Mesh) -> Mesh:
    """The decoder leaves its activations' sharding to the compiler, which explicit axes forbid."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def row_wise(function: Callable[..., Any], rows: jax.Array) -> Callable[..., Any]:
    """Lets a caller shard `rows` over explicit axes; every result is then sharded likewise."""
    sharding = jax.typeof(rows).sharding
    if not sharding.mesh.explicit_axes:
        return function
    results = NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))

    def run(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return jax.sharding.auto_axes(function, out_sharding=results)(*arguments)

    return jax.jit(run)


@cache
def device_memory() -> int | None:
    """The bytes that the smallest accelerator of any host may use; None on a CPU."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit is None:
        return None
    # In mebibytes, since JAX's integers are 32 bits wide.
    return int(multihost_utils.process_allgather(np.int32(limit >> 20)).min()) << 20


def weight_sharding(weight: Weight, mesh: Mesh) -> NamedSharding:
    """Split over the model axis where the weight's heads or rows divide evenly; else replicate."""
    ways = mesh.shape.get("model")
    if weight.split_axis is None or ways is None or weight.split_units % ways:
        return NamedSharding(mesh, PartitionSpec())
    return NamedSharding(mesh, PartitionSpec(*[None] * weight.split_axis, "model"))


def head_spec(mesh: Mesh, *sizes: int) -> PartitionSpec:
    """For arrays that start [batch] or [batch, kv_head]: split each that divides evenly."""
    axes = zip(_AXES, sizes, strict=False)
    return PartitionSpec(
        *(
            name if name in mesh.shape and size % mesh.shape[name] == 0 else None
            for name, size in axes
        )
    )


def shard_rows(tree: Any, mesh: Mesh) -> Any:
    """Split host arrays, which every process holds whole, along their first axis."""
    return _place(tree, NamedSharding(mesh, PartitionSpec("data")))


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Copy host arrays, which every process holds whole, to every device."""
    return _place(tree, NamedSharding(mesh, PartitionSpec()))


def to_host(tree: Any) -> Any:
    """Whole NumPy arrays on every process. With several hosts, all must call this together."""

    def fetch(array: Any) -> np.ndarray:
        if isinstance(array, jax.Array) and not (
            array.is_fully_addressable or array.is_fully_replicated
        ):
            array = multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array)

    return jax.tree.map(fetch, tree)


def _place(tree: Any, sharding: NamedSharding) -> Any:
    def place(array: Any) -> jax.Array:
        values = np.asarray(array)
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    return jax.tree.map(place, tree)


def _parse(spec: str | tuple[int, int]) -> dict[str, int]:
    text = spec.replace(" ", "").lower() if isinstance(spec, str) else ",".join(map(str, spec))
    size = r"([1-9]\d*)"
    if pair := re.fullmatch(f"{size}[x,]{size}", text):
        return dict(zip(_AXES, map(int, pair.groups()), strict=True))
    parts = [re.fullmatch(f"(data|model)={size}", part) for part in text.split(",")]
    sizes = {part[1]: int(part[2]) for part in parts if part}
    if len(sizes) != len(parts):
        raise ConfigError(f"Cannot read the mesh {spec!r}; write it like data=2,model=4 or 2x4.")
    return sizes


def _ways_to_fit(weight_bytes: int) -> int:
    limit = device_memory() or float("inf")
    count = jax.device_count()
    divisors = (ways for ways in range(1, count + 1) if count % ways == 0)
    return next((ways for ways in divisors if weight_bytes / ways <= _WEIGHT_SHARE * limit), count)
