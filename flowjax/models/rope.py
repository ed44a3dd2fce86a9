"""Rotary position embeddings, in every scaling that the supported families use."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from flowjax.errors import ModelError

_COMMON = {
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "original_max_position_embeddings",
}
_PARAMETERS = {
    "default": set(),
    "linear": set(),
    # Dynamic scaling starts at the context limit, and nothing runs beyond that.
    "dynamic": set(),
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "yarn": {"attention_factor", "beta_fast", "beta_slow", "truncate"},
    "longrope": {"attention_factor", "short_factor", "long_factor"},
}


@dataclass(frozen=True)
class Rope:
    """One rotary table. LongRoPE uses `long_frequencies` for rows longer than `switch`."""

    frequencies: tuple[float, ...]
    gain: float = 1.0
    long_frequencies: tuple[float, ...] | None = None
    switch: int | None = None

    def table(
        self, positions: Int[Array, "batch token"], lengths: Int[Array, " batch"]
    ) -> Float[Array, "2 batch token pair"]:
        """Cosines and sines, in float32: bfloat16 would merge neighbouring positions."""
        frequencies = jnp.asarray(self.frequencies, jnp.float32)
        if self.switch is not None:
            long = jnp.asarray(self.long_frequencies, jnp.float32)
            frequencies = jnp.where(lengths[:, None, None] > self.switch, long, frequencies)
        angles = positions[..., None].astype(jnp.float32) * frequencies
        return self.gain * jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def rotate(
    heads: Float[Array, "batch token head width"], table: Float[Array, "2 batch token pair"]
) -> Float[Array, "batch token head width"]:
    """Turn dimension i with i + pairs; dimensions past the table are left alone."""
    cos, sin = table[:, :, :, None]
    first, second, rest = jnp.split(heads, [table.shape[-1], 2 * table.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def parse_rope(parameters: Mapping[str, Any], head_dim: int, max_positions: int) -> Rope:
    """Build the table that a config's `rope_parameters` describe."""
    given = {name: value for name, value in parameters.items() if value is not None}
    kind = given.get("rope_type", "default")
    if kind not in _PARAMETERS:
        raise ModelError(f"RoPE type {kind!r} is not supported; use one of {list(_PARAMETERS)}.")
    if unknown := sorted(given.keys() - _COMMON - _PARAMETERS[kind]):
        raise ModelError(f"RoPE parameters {unknown} are not supported with type {kind!r}.")

    width = int(head_dim * given.get("partial_rotary_factor", 1.0))
    base = given["rope_theta"] ** -(np.arange(0, width, 2) / width)
    original = given.get("original_max_position_embeddings", max_positions)
    factor = given.get("factor", max_positions / original)

    if kind == "linear":
        return Rope(_frozen(base / factor))
    if kind == "llama3":
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        kept = np.clip((original * base / (2 * math.pi) - low) / (high - low), 0, 1)
        return Rope(_frozen(base * (kept + (1 - kept) / factor)))
    if kind == "yarn":
        kept = 1 - _yarn_ramp(given, width, original)
        gain = given.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        return Rope(_frozen(base * (kept + (1 - kept) / factor)), gain)
    if kind == "longrope":
        gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        return Rope(
            _frozen(base / given["short_factor"]),
            given.get("attention_factor", gain),
            _frozen(base / given["long_factor"]),
            switch=original,
        )
    return Rope(_frozen(base))


def _yarn_ramp(given: Mapping[str, Any], width: int, original: int) -> Float[np.ndarray, " pair"]:
    low, high = (
        width * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(given["rope_theta"]))
        for turns in (given.get("beta_fast", 32), given.get("beta_slow", 1))
    )
    if given.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return np.clip((np.arange(width // 2) - low) / ((high - low) or 1e-3), 0, 1)


def _frozen(frequencies: Float[np.ndarray, " pair"]) -> tuple[float, ...]:
    return tuple(frequencies.tolist())
