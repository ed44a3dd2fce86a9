import numpy as np
import pytest

from flowjax.evaluation.metrics import held_out_figures
from flowjax.validator.selection import auroc, choose_threshold


def test_auroc_counts_ordered_pairs_and_halves_ties():
    random = np.random.default_rng(0)
    labels, scores = random.integers(2, size=60), random.integers(5, size=60)
    gaps = scores[labels == 1][:, None] - scores[labels == 0]
    assert auroc(labels, scores) == pytest.approx(np.mean((np.sign(gaps) + 1) / 2))


@pytest.mark.parametrize("budget", [0.0, 0.1, 0.3])
def test_the_threshold_has_the_best_recall_within_the_budget(budget):
    random = np.random.default_rng(0)
    labels = random.integers(2, size=200)
    logits = np.round(random.normal(labels), 1)
    clean, false = logits[labels == 0], logits[labels == 1]
    threshold = choose_threshold(labels, logits, budget)
    assert np.mean(clean >= threshold) <= budget
    assert np.mean(false >= threshold) == max(
        np.mean(false >= t) for t in logits if np.mean(clean >= t) <= budget
    )


def test_every_scorer_shares_one_sign_and_groups_are_reported_apart():
    labels = np.arange(40) % 2
    rows = [
        {
            "question": "q",
            "context": "blue sky",
            "answer": "blue" + " invented" * label,
            "group": index < 10,
        }
        for index, label in enumerate(labels)
    ]
    figures = held_out_figures(rows, labels, labels * 0.9, [str(i // 2) for i in range(40)], 0.5)
    assert [scorer["value"] for scorer in figures["auroc"].values()] == [1, 1, 1]
    assert {name: group["rows"] for name, group in figures["groups"].items()} == {
        "True": 10,
        "False": 30,
    }


def test_repeating_a_sources_rows_does_not_narrow_the_interval():
    random = np.random.default_rng(0)
    labels = np.arange(30) % 2
    scores, row = random.normal(labels), {"question": "q", "answer": "a"}

    def interval(copies):
        sources = list(map(str, range(30))) * copies
        figures = held_out_figures(
            [row] * 30 * copies, np.tile(labels, copies), np.tile(scores, copies), sources, 0
        )
        return figures["auroc"]["detector"]

    assert interval(5) == interval(1)
