"""What validation rows decide: the epoch, by AUROC, and the threshold."""

import numpy as np


def auroc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a hallucinated answer outscores a clean one; NaN without both classes."""
    false, clean = scores[labels == 1], np.sort(scores[labels == 0])
    if not false.size or not clean.size:
        return float("nan")
    # A tie is counted by one search and not the other, and so as a half.
    beaten = np.searchsorted(clean, false, "left") + np.searchsorted(clean, false, "right")
    return float(beaten.mean() / (2 * clean.size))


def choose_threshold(labels: np.ndarray, logits: np.ndarray, false_alarm_rate: float) -> float:
    """The logit with the best recall within the false-alarm budget.

    It lies halfway to the next hallucinated answer, so budget that buys no recall is not spent.
    """
    clean = np.sort(logits[labels == 0])[::-1]
    lowest = clean[int(false_alarm_rate * len(clean))]
    caught = logits[(labels == 1) & (logits > lowest)]
    return float((lowest + caught.min()) / 2 if caught.size else clean[0] + 1e-3)
