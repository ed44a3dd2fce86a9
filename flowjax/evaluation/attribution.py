"""The paper's analysis: which features a verdict rests on, and where in depth and text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from flowjax.evaluation.metrics import OUTCOMES
from flowjax.evidence.channels import Evidence
from flowjax.flow.signatures import SIGNATURES
from flowjax.validator.networks import Mask
from flowjax.validator.scoring import in_batches
from flowjax.validator.validator import Validator

SIGNATURE_GROUPS = {
    "motion": ("step_length", "centred_step_length", "turning_angle"),
    "attention": ("attention_magnitude", "attention_share"),
    "mlp": ("mlp_magnitude", "mlp_share"),
    "competitor": ("effective_update",),
    "drift": ("nonlinearity_ratio", "drift"),
}
POSITION_BINS = 10


class Attribution(NamedTuple):
    mass: Float[Array, "*row group"]  # shares of |gradient × input|
    occlusion: Float[Array, "*row group"]  # the change in the logit without the group
    depth_mass: Float[Array, "*row block"]  # the signatures' share of the mass, by block


def feature_groups(validator: Validator) -> dict[str, tuple[str, np.ndarray]]:
    """Group -> its channel, and which of that channel's features it holds."""
    groups = {
        name: ("signatures", np.isin(SIGNATURES, members))
        for name, members in SIGNATURE_GROUPS.items()
        if "signatures" in validator.channels
    }
    others = (name for name in validator.channels if name != "signatures")
    return groups | {f"{name} channel": (name, np.array(True)) for name in others}


@jax.jit
def attribute(validator: Validator, evidence: Evidence, mask: Mask) -> Attribution:
    """A group is occluded where the network takes it in, by the value that means no evidence."""
    inputs, groups = validator.prepare(evidence, mask), list(feature_groups(validator).values())

    def logits(inputs: Evidence) -> Array:
        return validator.read(inputs, mask).answer

    def without(group: Array) -> Array:
        kept = dict(inputs)
        for index, (name, members) in enumerate(groups):
            kept[name] = jnp.where((group == index) & members, 0, kept[name])
        return logits(kept)

    slopes = jax.grad(lambda inputs: logits(inputs).sum())(inputs)
    pull = {name: jnp.abs(slopes[name] * inputs[name]) for name in inputs}
    mass = jnp.stack(
        [(pull[n] * members).reshape(len(mask), -1).sum(1) for n, members in groups], 1
    )
    total = mass.sum(axis=1, keepdims=True) + 1e-30
    by_depth = jnp.zeros((len(mask), validator.blocks))
    if "signatures" in pull:
        by_depth = pull["signatures"].sum(axis=(1, 3))
    # The last round occludes no group.
    occluded = lax.map(without, jnp.arange(len(groups) + 1))
    return Attribution(mass / total, (occluded[:-1] - occluded[-1]).T, by_depth / total)


def attribute_answers(validator: Validator, answers: Sequence[Evidence], mesh: Mesh) -> list[Any]:
    return in_batches(attribute, validator, answers, mesh)


class Analysis:
    """Running sums for each of TP, FP, TN and FN."""

    def __init__(self, validator: Validator) -> None:
        self._groups, self._blocks = list(feature_groups(validator)), validator.blocks
        self._sums: dict[str, dict[str, Any]] = {name: {} for name in OUTCOMES.values()}

    def add(
        self,
        label: int,
        verdict: dict[str, Any],
        event_scores: Float[np.ndarray, "token block"],
        attribution: Attribution,
    ) -> None:
        culprit = verdict["culprit"]
        place = culprit["token"] * POSITION_BINS // len(event_scores)
        values = attribution._asdict() | {
            "rows": 1,
            "depth_scores": event_scores.max(axis=0),
            "culprit_blocks": np.arange(self._blocks) == culprit["block"],
            "culprit_positions": np.arange(POSITION_BINS) == place,
        }
        sums = self._sums[OUTCOMES[label, verdict["flagged"]]]
        for name, value in values.items():
            sums[name] = sums.get(name, 0) + value

    def figures(self) -> dict[str, Any]:
        def summary(sums: dict[str, Any]) -> dict[str, Any]:
            def mean(name: str) -> list[float]:
                return np.round(np.asarray(sums[name], float) / sums["rows"], 5).tolist()

            return {
                "rows": sums["rows"],
                **{n: dict(zip(self._groups, mean(n), strict=True)) for n in ("mass", "occlusion")},
                **{name: mean(name) for name in ("depth_mass", "depth_scores")},
                **{name: sums[name].tolist() for name in ("culprit_blocks", "culprit_positions")},
            }

        return {name: summary(sums) if sums else {"rows": 0} for name, sums in self._sums.items()}
