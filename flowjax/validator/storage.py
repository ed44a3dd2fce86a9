"""Trees of NumPy arrays in Orbax checkpoints, and a validator as such a tree."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

from flowjax.validator.settings import ValidatorSettings
from flowjax.validator.validator import Validator


def save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    with _checkpointer() as checkpointer:
        checkpointer.save(path, arrays)
    # Orbax writes the absolute path into its marker, and detectors get passed around.
    for marker in path.glob("commit_success.txt"):
        marker.write_text("")


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    with _checkpointer() as checkpointer:
        return dict(checkpointer.restore(path))


def section(arrays: dict[str, np.ndarray], name: str) -> dict[str, np.ndarray]:
    """The arrays whose keys start with this name, without it."""
    prefix = f"{name}-"
    return {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}


def validator_arrays(validator: Validator) -> dict[str, np.ndarray]:
    return {name: np.asarray(variable[...]) for name, variable in _variables(validator).items()}


def restore_validator(
    blocks: int, settings: ValidatorSettings, arrays: dict[str, np.ndarray]
) -> Validator:
    shapes = {name: moments.shape[1:] for name, moments in section(arrays, "moments").items()}
    validator = nnx.eval_shape(lambda: Validator(blocks, settings, shapes, rngs=nnx.Rngs(0)))
    variables = _variables(validator)
    if {name: v.shape for name, v in variables.items()} != {
        name: a.shape for name, a in arrays.items()
    }:
        raise ValueError("its weights do not match its validator settings")
    for name, variable in variables.items():
        variable.set_value(jax.numpy.asarray(arrays[name]))
    return validator


def _variables(validator: Validator) -> dict[str, Any]:
    nodes = nnx.iter_graph(validator)
    return {
        "-".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Variable)
    }


def _checkpointer() -> ocp.Checkpointer:
    # Each process works alone; by default Orbax would wait for every host.
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
