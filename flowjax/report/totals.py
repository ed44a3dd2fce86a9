"""The page's tables and charts, from its entries and from the figures of an evaluation."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowjax.data.batching import grouped
from flowjax.evaluation.metrics import OUTCOMES, calibration_error, rate_interval, score_bins
from flowjax.report.charts import Chart, bar_chart, line_chart
from flowjax.report.entries import Entry
from flowjax.validator.selection import Ranking

_MOST_GROUPS, _ROC_POINTS, _SCORE_BINS, _PLACE_BINS = 50, 200, 20, 10


def totals(entries: Sequence[Entry]) -> dict[str, Any]:
    scored = [entry for entry in entries if entry.score is not None]
    groups = sorted(grouped([entry.group for entry in scored]), key=len, reverse=True)
    rates = [(scored[some[0]].group, _rate([scored[at] for at in some])) for some in groups]
    return {
        "rows": len(entries),
        "overall": _rate(scored),
        "groups": rates[:_MOST_GROUPS] if len(rates) > 1 else [],
        "further_groups": max(0, len(rates) - _MOST_GROUPS),
        "not_scored": Counter(entry.status for entry in entries if entry.score is None),
        "unfamiliar": sum(entry.unfamiliar for entry in scored),
        "actions": Counter(entry.action for entry in entries if entry.action),
        "charts": [_score_chart(scored), *_label_charts(scored), *_culprit_charts(scored)]
        if scored
        else [],
    }


def analysis_charts(analysis: Mapping[str, Any]) -> list[Chart]:
    """The paper's analysis, as `evaluate` wrote it."""
    present = {name: part for name, part in analysis.items() if part["rows"]}
    if not present:
        return []

    def by_group(key: str, title: str) -> Chart:
        series = {name: list(part[key].values()) for name, part in present.items()}
        names = [
            name.removesuffix(" channel") + "*" * (" " in name)
            for name in next(iter(present.values()))[key]
        ]
        return bar_chart(title, "feature group (* a channel beside the signatures)", names, series)

    def by_depth(key: str, title: str) -> Chart:
        series = {name: list(enumerate(part[key])) for name, part in present.items()}
        return line_chart(title, "block", series)

    return [
        by_group("mass", "Share of |gradient × input|"),
        by_group("occlusion", "Change in the logit without the group"),
        by_depth("depth_scores", "Highest event score, by depth"),
        by_depth("depth_mass", "The signatures' |gradient × input|, by depth"),
    ]


def _rate(scored: Sequence[Entry]) -> dict[str, Any]:
    flagged = sum(entry.flagged for entry in scored)
    return {"scored": len(scored), "flagged": flagged, "rate": rate_interval(flagged, len(scored))}


def _score_chart(scored: Sequence[Entry]) -> Chart:
    series = {
        name: np.histogram(
            [e.score or 0 for e in scored if e.flagged == flagged], _SCORE_BINS, (0, 1)
        )[0]
        for name, flagged in (("flagged", True), ("not flagged", False))
    }
    return bar_chart("Answers by score", "score", np.arange(_SCORE_BINS) / _SCORE_BINS, series)


def _label_charts(scored: Sequence[Entry]) -> list[Chart]:
    known = [entry for entry in scored if entry.first_label is not None]
    labels = np.array([entry.first_label for entry in known], int)
    scores = np.array([entry.first_score for entry in known], float)
    if len(set(labels)) < 2:
        return []
    ranking, bins = Ranking(labels, scores), score_bins(scores)
    false, clean = (np.append(0, part.cumsum() / part.sum()) for part in ranking.counts())
    kept = np.unique(np.linspace(0, len(false) - 1, _ROC_POINTS).astype(int))
    observed = [(scores[bins == b].mean(), labels[bins == b].mean()) for b in np.unique(bins)]
    error = calibration_error(labels, scores)(np.ones(len(labels)))
    return [
        line_chart(
            f"ROC on {len(known):,} labelled answers: AUROC {ranking.auroc():.3f}",
            "share of clean answers flagged",
            {
                "share of hallucinated ones flagged": list(
                    zip(clean[kept], false[kept], strict=True)
                )
            },
            diagonal=True,
        ),
        line_chart(
            f"Reliability: calibration error {error:.3f}",
            "score",
            {"share that is hallucinated": observed},
            diagonal=True,
        ),
    ]


def _culprit_charts(scored: Sequence[Entry]) -> list[Chart]:
    """Split by outcome where there are labels; else for the flagged answers alone."""
    untouched = [e for e in scored if e.first_label is not None and e.action != "replaced"]
    parts = {
        name: [entry for entry in untouched if (entry.first_label, entry.flagged) == outcome]
        for outcome, name in OUTCOMES.items()
    }
    parts = parts if untouched else {"flagged": [entry for entry in scored if entry.flagged]}
    if not (parts := {name: part for name, part in parts.items() if part}):
        return []
    blocks = 1 + max(entry.culprit_block or 0 for entry in scored)

    def shares(name: str, bins: int, top: int) -> dict[str, np.ndarray]:
        return {
            outcome: np.histogram([getattr(e, name) for e in part], bins, (0, top))[0] / len(part)
            for outcome, part in parts.items()
        }

    places = np.arange(_PLACE_BINS) / _PLACE_BINS
    return [
        bar_chart(
            "Culprits by depth", "block", np.arange(blocks), shares("culprit_block", blocks, blocks)
        ),
        bar_chart(
            "Culprits by position",
            "share of the answer before it",
            places,
            shares("culprit_place", _PLACE_BINS, 1),
        ),
    ]
