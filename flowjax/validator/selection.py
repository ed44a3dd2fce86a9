"""What validation rows decide: the epoch, by AUROC, and the thresholds."""

import numpy as np

# The standard normal's upper quartile.
_THREE_IN_FOUR = 0.674


class Ranking:
    """Scores sorted once, so that each resample of their rows costs one pass."""

    def __init__(self, labels: np.ndarray, scores: np.ndarray) -> None:
        self.labels = np.asarray(labels, int)
        negated, self._ranks = np.unique(-np.asarray(scores, float), return_inverse=True)
        self.scores = -negated

    def counts(self, weights: np.ndarray | float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """The weight of hallucinated, and of clean, rows at each score from the highest down."""
        false, clean = (
            np.bincount(self._ranks, weights * (self.labels == label), len(self.scores))
            for label in (1, 0)
        )
        return false, clean

    def auroc(self, weights: np.ndarray | float = 1.0) -> float:
        """The chance that a hallucinated row outscores a clean one; NaN without both classes."""
        false, clean = self.counts(weights)
        pairs = false.sum() * clean.sum()
        return float(clean @ (false.cumsum() - false / 2) / pairs) if pairs else float("nan")

    def auprc(self, weights: np.ndarray | float = 1.0) -> float:
        """Average precision."""
        false, clean = self.counts(weights)
        precision = false.cumsum() / np.maximum((false + clean).cumsum(), 1e-12)
        return float(false @ precision / false.sum()) if false.sum() else float("nan")

    def recall_at(self, false_alarm_rate: float, weights: np.ndarray | float = 1.0) -> float:
        false, clean = self.counts(weights)
        within = clean.cumsum() <= false_alarm_rate * clean.sum()
        return float(false[within].sum() / false.sum()) if false.sum() else float("nan")


def auroc(labels: np.ndarray, scores: np.ndarray) -> float:
    return Ranking(labels, scores).auroc()


def choose_threshold(labels: np.ndarray, logits: np.ndarray, false_alarm_rate: float) -> float:
    """The logit with the best recall that, three times in four, keeps new rows within budget.

    It lies halfway to the next hallucinated answer, so budget that buys no recall is not spent.
    """
    clean = np.sort(logits[labels == 0])[::-1]
    expected = false_alarm_rate * len(clean)
    allowed = expected - _THREE_IN_FOUR * np.sqrt(expected * (1 - false_alarm_rate)) - 0.5
    lowest = clean[max(int(allowed), 0)]
    caught = logits[(labels == 1) & (logits > lowest)]
    return float((lowest + caught.min()) / 2 if caught.size else clean[0] + 1e-3)


def best_f1_threshold(labels: np.ndarray, logits: np.ndarray) -> float:
    ranking = Ranking(labels, logits)
    false, clean = ranking.counts()
    best = np.argmax(false.cumsum() / ((false + clean).cumsum() + false.sum()))
    return float(ranking.scores[best : best + 2].mean())
