import numpy as np
import pytest

from flowjax.evaluation.metrics import Measured, calibration_error, figures, grouped_figures
from flowjax.evaluation.repairs import Repaired, repair_figures
from flowjax.validator.selection import Ranking, auroc


def measured(labels, scores, sources, group=None):
    return [
        Measured(label, str(source), group, {"detector": score, "length": -score}, score > 0.5)
        for label, score, source in zip(labels, scores, sources, strict=True)
    ]


def test_auroc_counts_ordered_pairs_and_halves_ties():
    random = np.random.default_rng(0)
    labels, scores = random.integers(2, size=60), random.integers(5, size=60)
    gaps = scores[labels == 1][:, None] - scores[labels == 0]
    assert auroc(labels, scores) == pytest.approx(np.mean((np.sign(gaps) + 1) / 2))


def test_figures_worked_out_by_hand():
    labels, scores = np.array([1, 0, 1, 0]), np.array([0.95, 0.75, 0.35, 0.05])
    assert Ranking(labels, scores).auprc() == pytest.approx((1 + 2 / 3) / 2)
    assert [Ranking(labels, scores).recall_at(rate) for rate in (0.1, 0.5)] == [0.5, 1]
    error = calibration_error(labels, scores)(np.ones(4))
    assert error == pytest.approx((0.05 + 0.75 + 0.65 + 0.05) / 4)


def test_groups_are_reported_apart():
    labels = np.arange(20) % 2
    rows = measured(labels, labels * 0.9, range(20), "a") + measured(
        [0] * 5, [0.9] * 5, range(5), "b"
    )
    groups = grouped_figures(rows, 0.1)["groups"]
    assert groups["a"]["auroc"]["detector"]["value"] == 1 and "auroc" not in groups["b"]
    assert [groups[name]["false_alarms"]["value"] for name in "ab"] == [0, 1]


def test_repeating_a_sources_rows_does_not_narrow_the_interval():
    labels = np.arange(30) % 2
    rows = measured(labels, np.random.default_rng(0).random(30), range(30))
    assert figures(rows * 5, 0.1)["auroc"] == figures(rows, 0.1)["auroc"]


def test_a_refusal_a_blank_or_a_loop_is_never_a_fix():
    afters = [("Paris", 1, 0), ("I don't know", 1, 0), ("", 1, 0), ("Paris " * 9, 1, 0)]
    afters += [("Oslo", 0, 1), ("Bonn", 1, 1), ("Rome", 0, 0)]
    found = repair_figures([Repaired(str(at), "Rome", *rest, 3) for at, rest in enumerate(afters)])
    counts = [found[name] for name in ("fixed", "refused", "broken", "changed", "unchanged")]
    assert counts == [1, 3, 1, 1, 1] and found["relative_cut"]["value"] == 0
