"""How well scores separate hallucinated answers from clean ones, with intervals."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowjax.data.batching import grouped
from flowjax.validator.selection import Ranking

_RESAMPLES, _TOKEN_RESAMPLES = 1000, 200
_BINS = 10
_Z = 1.96
OUTCOMES = {(1, True): "TP", (0, True): "FP", (0, False): "TN", (1, False): "FN"}

Statistic = Callable[[np.ndarray], float]


class Tokens(NamedTuple):
    """An answer whose spans are known."""

    labels: np.ndarray
    scores: Mapping[str, np.ndarray]  # by scorer
    characters: tuple[int, int, int]  # in flagged spans, in true spans, and in both


class Measured(NamedTuple):
    """One labelled answer."""

    label: int
    source: str
    group: str | None
    scores: Mapping[str, float]  # by scorer; the detector's is a probability
    flagged: bool
    tokens: Tokens | None = None


class Bootstrap:
    """Resamples whole sources, since answers to one are not independent.

    Every statistic sees the same draws, so that differences between them are paired.
    """

    def __init__(self, sources: Sequence[Any], resamples: int = _RESAMPLES) -> None:
        _, self._clusters = np.unique(np.asarray(sources), return_inverse=True)
        self._resamples = resamples

    def draws(self, statistics: Mapping[Any, Statistic]) -> dict[Any, np.ndarray]:
        """Each statistic of the rows' weights: first as they are, then for each resample."""
        count, random = self._clusters.max() + 1, np.random.default_rng(0)
        values, times = [], np.ones(count)
        with np.errstate(invalid="ignore", divide="ignore"):
            for _ in range(self._resamples + 1):
                weights = times[self._clusters]
                values.append([statistic(weights) for statistic in statistics.values()])
                times = np.bincount(random.integers(count, size=count), minlength=count)
        return dict(zip(statistics, np.array(values).T, strict=True))

    def intervals(self, statistics: Mapping[str, Statistic]) -> dict[str, Any]:
        return {name: interval(draws) for name, draws in self.draws(statistics).items()}


def interval(draws: np.ndarray) -> dict[str, float] | None:
    """The value with its 95% interval; None where it is not defined."""
    if not np.isfinite(draws[0]):
        return None
    values = [draws[0], *np.percentile(draws[np.isfinite(draws)], [2.5, 97.5])]
    return {k: round(float(v), 4) for k, v in zip(("value", "low", "high"), values, strict=True)}


def rate_interval(hits: int, count: int) -> dict[str, float] | None:
    """Wilson's 95% interval, which takes the rows to be independent."""
    if not count:
        return None
    centre, reach = hits + _Z**2 / 2, _Z * np.sqrt(hits * (1 - hits / count) + _Z**2 / 4)
    low, high = np.clip((centre + np.array([-reach, reach])) / (count + _Z**2), 0, 1).tolist()
    return {"value": hits / count, "low": low, "high": high}


def share(hits: np.ndarray, among: np.ndarray) -> Statistic:
    hits, among = np.asarray(hits, float), np.asarray(among, float)
    return lambda weights: (weights @ hits) / (weights @ among)


def grouped_figures(rows: Sequence[Measured], false_alarm_rate: float) -> dict[str, Any]:
    """Figures for all rows, and for each `group`."""
    groups = {str(rows[some[0]].group): some for some in grouped([row.group for row in rows])}
    by_group = {
        name: figures([rows[index] for index in groups[name]], false_alarm_rate)
        for name in (sorted(groups) if len(groups) > 1 else [])
    }
    return figures(rows, false_alarm_rate) | {"groups": by_group}


def figures(rows: Sequence[Measured], false_alarm_rate: float) -> dict[str, Any]:
    """Rows of one class have no ranking figures."""
    labels = np.array([row.label for row in rows], int)
    found: dict[str, Any] = {"rows": len(rows), "hallucinated": int(labels.sum())}
    if not rows:
        return found
    flagged, everything = np.array([row.flagged for row in rows]), np.ones(len(rows))
    scores = {name: np.array([row.scores[name] for row in rows]) for name in rows[0].scores}
    bootstrap = Bootstrap([row.source for row in rows])
    found |= bootstrap.intervals(
        {
            "prevalence": share(labels, everything),
            "accuracy": share(flagged == labels, everything),
            "recall": share(flagged * labels, labels),
            "false_alarms": share(flagged * (1 - labels), 1 - labels),
            "calibration_error": calibration_error(labels, scores["detector"]),
        }
    )
    if len(set(labels)) < 2:
        return found

    rankings = {name: Ranking(labels, values) for name, values in scores.items()}
    aurocs = bootstrap.draws({name: ranking.auroc for name, ranking in rankings.items()})
    best = max((name for name in aurocs if name != "detector"), key=lambda name: aurocs[name][0])
    recalls: dict[str, Statistic] = {
        name: lambda weights, r=ranking: r.recall_at(false_alarm_rate, weights)  # type: ignore[misc]
        for name, ranking in rankings.items()
    }
    found |= {
        "auroc": {name: interval(draws) for name, draws in aurocs.items()},
        "auprc": bootstrap.intervals({name: ranking.auprc for name, ranking in rankings.items()}),
        "recall_at_budget": bootstrap.intervals(recalls),
        "best_baseline": best,
        "auroc_lead": interval(aurocs["detector"] - aurocs[best]),
    }
    return found | _token_figures(rows)


def calibration_error(labels: np.ndarray, scores: np.ndarray) -> Statistic:
    """The mean gap between score and observed rate, over ten bins of equal width."""
    bins = score_bins(scores)
    return lambda w: np.abs(np.bincount(bins, w * (labels - scores))).sum() / w.sum()


def score_bins(scores: np.ndarray) -> np.ndarray:
    return np.clip((scores * _BINS).astype(int), 0, _BINS - 1)


def _token_figures(rows: Sequence[Measured]) -> dict[str, Any]:
    known = [(row.source, row.tokens) for row in rows if row.tokens is not None]
    if not any(tokens.labels.any() for _, tokens in known):
        return {}
    sources, answers = zip(*known, strict=True)
    labels, sizes = np.concatenate([a.labels for a in answers]), [len(a.labels) for a in answers]
    rankings = {
        name: Ranking(labels, np.concatenate([a.scores[name] for a in answers]))
        for name in answers[0].scores
    }
    numbered = np.unique(sources, return_inverse=True)[1]
    by_token = Bootstrap(np.repeat(numbered, sizes).tolist(), _TOKEN_RESAMPLES)
    flagged, true, both = np.array([answer.characters for answer in answers]).T
    return {
        "token_auroc": by_token.intervals({name: r.auroc for name, r in rankings.items()}),
        **Bootstrap(sources).intervals({"span_f1": share(2 * both, flagged + true)}),
    }
