"""What validation rows decide: the epoch, by AUROC, and the threshold."""

import numpy as np
from scipy.stats import rankdata


def auroc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a hallucinated answer outscores a clean one; NaN without both classes."""
    positives, negatives = int(labels.sum()), int((1 - labels).sum())
    if not positives or not negatives:
        return float("nan")
    outranked = rankdata(scores)[labels == 1].sum() - positives * (positives + 1) / 2
    return float(outranked / (positives * negatives))


def choose_threshold(labels: np.ndarray, logits: np.ndarray, false_alarm_rate: float) -> float:
    """The logit with the best recall within the false-alarm budget.

    It lies halfway to the next hallucinated answer, so budget that buys no recall is not spent.
    """
    clean = np.sort(logits[labels == 0])[::-1]
    lowest = clean[int(false_alarm_rate * len(clean))]
    caught = logits[(labels == 1) & (logits > lowest)]
    return float((lowest + caught.min()) / 2 if caught.size else clean[0] + 1e-3)
