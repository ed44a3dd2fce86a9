"""Turns logits into probabilities and flags. All of it is fitted on held-out rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from flowjax.data.batching import grouped
from flowjax.validator.logistic import fit_logistic
from flowjax.validator.scoring import Scored
from flowjax.validator.selection import best_f1_threshold, choose_threshold

SHORT_TOKENS = 40
# With fewer clean answers, a kind's own threshold would be mostly chance.
_LEAST_CLEAN_ROWS = 20
_NOVELTY_QUANTILE, _NOVELTY_MARGIN = 0.99, 1.1


def answer_kind(task: str, tokens: int) -> str:
    """Kinds of answer differ so much in how often they are wrong that each gets its own curve."""
    return f"{task}/{'short' if tokens <= SHORT_TOKENS else 'long'}"


class Curve(NamedTuple):
    slope: float = 1.0
    offset: float = 0.0
    threshold: float = 0.5

    def log_odds(self, logits: Any) -> Any:
        return self.slope * np.asarray(logits, float) + self.offset

    def __call__(self, logits: Any) -> Any:
        return expit(self.log_odds(logits))


class Outcome(NamedTuple):
    """A held-out answer."""

    scored: Scored
    kind: str
    label: int
    token_labels: np.ndarray | None


class RepairRule(NamedTuple):
    threshold: float  # answers that score below it are never touched
    margin: float  # by which a candidate's log-odds must be lower


@dataclass(frozen=True)
class Calibration:
    pooled: Curve = Curve()
    kinds: Mapping[str, Curve] = field(default_factory=dict)
    tokens: Curve = Curve()
    # For each kind that it has met, the novelty beyond which an answer is unfamiliar.
    novelty_limits: Mapping[str, float] = field(default_factory=dict)
    repair: Mapping[str, RepairRule] = field(default_factory=dict)

    def curve(self, kind: str) -> Curve:
        return self.kinds.get(kind, self.pooled)

    def unfamiliar(self, kind: str, novelty: float) -> bool:
        return novelty > self.novelty_limits.get(kind, -np.inf)

    def repair_rule(self, kind: str) -> RepairRule:
        # Odds three times lower are what three fixes for each break would take.
        return self.repair.get(kind, RepairRule(self.curve(kind).threshold, float(np.log(3))))

    def fields(self) -> dict[str, Any]:
        return {
            "pooled": self.pooled._asdict(),
            "kinds": {kind: curve._asdict() for kind, curve in self.kinds.items()},
            "tokens": self.tokens._asdict(),
            "novelty_limits": dict(self.novelty_limits),
            "repair": {kind: rule._asdict() for kind, rule in self.repair.items()},
        }

    @classmethod
    def restore(cls, fields: Mapping[str, Any]) -> "Calibration":
        return cls(
            Curve(**fields["pooled"]),
            {kind: Curve(**curve) for kind, curve in fields["kinds"].items()},
            Curve(**fields["tokens"]),
            fields["novelty_limits"],
            {kind: RepairRule(**rule) for kind, rule in fields["repair"].items()},
        )


def calibrate(
    outcomes: Sequence[Outcome], false_alarm_rate: float | None, tokens: Curve | None = None
) -> Calibration:
    """With no `false_alarm_rate`, scores are the paper's: a plain sigmoid, flagged from 0.5.

    `tokens` is kept as the tokens' curve where no row has spans.
    """
    logits = np.array([outcome.scored.logit for outcome in outcomes])
    labels = np.array([outcome.label for outcome in outcomes])
    novelties = np.array([outcome.scored.novelty for outcome in outcomes])
    members = {outcomes[some[0]].kind: some for some in grouped([o.kind for o in outcomes])}
    overall = np.quantile(novelties, _NOVELTY_QUANTILE)
    limits = {
        kind: float(_NOVELTY_MARGIN * max(np.quantile(novelties[some], _NOVELTY_QUANTILE), overall))
        for kind, some in members.items()
    }
    if false_alarm_rate is None:
        return Calibration(novelty_limits=limits)

    def fitted(some: Any, prior: Curve, precision: tuple[float, float]) -> Curve:
        curve = _fit_curve(logits[some], labels[some], prior, precision)
        threshold = choose_threshold(labels[some], logits[some], false_alarm_rate)
        return curve._replace(threshold=float(curve(threshold)))

    pooled = fitted(slice(None), Curve(), (0.1, 0.1))
    kinds = {
        kind: fitted(some, pooled, (10 / pooled.slope**2, 0.5))
        for kind, some in members.items()
        if len(members) > 1 and np.sum(labels[some] == 0) >= _LEAST_CLEAN_ROWS
    }
    return Calibration(pooled, kinds, _token_curve(outcomes) or tokens or Curve(), limits)


def _token_curve(outcomes: Sequence[Outcome]) -> Curve | None:
    known = [outcome for outcome in outcomes if outcome.token_labels is not None]
    if not any(np.any(outcome.token_labels) for outcome in known):
        return None
    logits = np.concatenate([outcome.scored.events.max(axis=1) for outcome in known])
    labels = np.concatenate([np.asarray(outcome.token_labels, int) for outcome in known])
    curve = _fit_curve(logits, labels, Curve(), (0.1, 0.1))
    return curve._replace(threshold=float(curve(best_f1_threshold(labels, logits))))


def _fit_curve(
    logits: np.ndarray, labels: np.ndarray, prior: Curve, precision: tuple[float, float]
) -> Curve:
    # Platt's targets, which keep a small, separable set from giving certainty.
    positives, negatives = labels.sum(), len(labels) - labels.sum()
    targets = np.where(labels, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    features = np.stack([logits, np.ones(len(logits))], axis=1)
    slope, offset = fit_logistic(features, targets, np.array(precision), np.array(prior[:2]))
    if slope < (least := 0.05):  # a higher logit must never mean a lower score
        slope, offset = least, offset + (slope - least) * logits.mean()
    return Curve(float(slope), float(offset))
