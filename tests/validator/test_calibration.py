import numpy as np
import pytest

from flowjax.evaluation.metrics import calibration_error
from flowjax.validator.calibration import Outcome, calibrate
from flowjax.validator.scoring import Scored

# Each kind has its own rate of hallucination, and its logits their own offset.
KINDS = {"qa/short": (0.5, 0.0), "summarization/long": (0.15, 4.0)}


def draw(kind, count, seed):
    random, (rate, offset) = np.random.default_rng(seed), KINDS[kind]
    labels = (random.random(count) < rate).astype(int)
    return labels, offset + 3 * random.normal(1.5 * labels)


@pytest.fixture(scope="module")
def calibration():
    outcomes = [
        Outcome(Scored(logit, np.zeros((1, 1)), 1.0), kind, label, None)
        for kind in KINDS
        for label, logit in zip(*draw(kind, 500, 0), strict=True)
    ]
    return calibrate(outcomes, 0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_new_rows_of_each_kind_get_probabilities_and_keep_the_budget(calibration, kind):
    (labels, logits), curve = draw(kind, 20_000, 1), calibration.curve(kind)
    assert calibration_error(labels, curve(logits))(np.ones(len(labels))) < 0.04
    assert 0.06 < np.mean(curve(logits[labels == 0]) >= curve.threshold) < 0.12


def test_strange_evidence_and_unmet_kinds_are_unfamiliar(calibration):
    assert [calibration.unfamiliar("qa/short", novelty) for novelty in (1.0, 3.0)] == [False, True]
    assert calibration.unfamiliar("dialogue/long", 1.0)
