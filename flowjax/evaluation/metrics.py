"""How well scores separate hallucinated answers from clean ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowjax.data.batching import grouped
from flowjax.data.rows import Row, field
from flowjax.evaluation.baselines import BASELINES
from flowjax.validator.selection import auroc

_RESAMPLES = 1000


def held_out_figures(
    rows: Sequence[Row],
    labels: np.ndarray,
    scores: np.ndarray,
    sources: Sequence[str],
    threshold: float,
) -> dict[str, Any]:
    """Figures for all rows, and for each `group`. A set with one class has none."""
    scorers = {"detector": scores} | {
        name: np.array([baseline(row) for row in rows]) for name, baseline in BASELINES.items()
    }

    def figures(members: list[int]) -> dict[str, Any]:
        truth, flagged = labels[members], scores[members] >= threshold
        counts = {"rows": len(members), "hallucinated": int(truth.sum())}
        if len(set(truth)) < 2:
            return counts
        own = [sources[index] for index in members]
        return counts | {
            "auroc": {
                name: _with_interval(truth, values[members], own)
                for name, values in scorers.items()
            },
            "accuracy": round(float(np.mean(flagged == truth)), 4),
            "recall": round(float(flagged[truth == 1].mean()), 4),
            "false_alarms": round(float(flagged[truth == 0].mean()), 4),
        }

    names = [str(field(row, "group")) for row in rows]
    groups = {names[members[0]]: members for members in grouped(names)}
    by_group = {name: figures(groups[name]) for name in sorted(groups)} if len(groups) > 1 else {}
    return figures(list(range(len(rows)))) | {"groups": by_group}


def _with_interval(labels: np.ndarray, scores: np.ndarray, sources: list[str]) -> dict[str, float]:
    """A 95% interval from resampling whole sources, since answers to one are not independent."""
    clusters = [np.array(members) for members in grouped(sources)]
    random, draws = np.random.default_rng(0), []
    for _ in range(_RESAMPLES):
        chosen = np.concatenate(
            [clusters[i] for i in random.integers(len(clusters), size=len(clusters))]
        )
        draws.append(auroc(labels[chosen], scores[chosen]))
    values = [auroc(labels, scores), *np.nanpercentile(draws, [2.5, 97.5])]
    return {
        name: round(float(v), 4) for name, v in zip(("value", "low", "high"), values, strict=True)
    }
