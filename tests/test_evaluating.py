import numpy as np
import pytest

import flowjax
from flowjax.errors import DataError
from flowjax.evaluation.baselines import answer_baselines, token_baselines
from tests.support.rows import planted_rows, scores


def test_a_planted_signal_has_one_sign_through_every_scorer(detector):
    rows = [row | {"group": row["id"] < 20} for row in planted_rows(60, seed=1)]
    found = detector.evaluate([*rows, {"question": "unlabelled", "answer": "a"}])
    aurocs = {name: figure["value"] for name, figure in found["auroc"].items()}
    # Both answers to a question share its prompt, so that probe can tell nothing.
    assert aurocs.pop("prompt_probe") == pytest.approx(0.5, abs=0.02)
    assert min(aurocs[name] for name in ("detector", "length", "hidden_state_probe")) > 0.7
    assert found["token_auroc"]["detector"]["value"] > 0.9 and found["span_f1"]["value"] > 0.5
    assert found["seen_in_training"] == 0 and found["not_scored"] == {"unlabelled_or_incomplete": 1}
    assert [group["rows"] for group in found["groups"].values()] == [40, 20]
    assert sum(part["rows"] for part in found["analysis"].values()) == 60
    assert min(found["analysis"]["TP"]["occlusion"].values()) < 0


def test_unlikely_tokens_and_new_words_raise_their_baselines(detector):
    [item], probes = detector.extractor.read(planted_rows(1)), detector.probes.of_kind("qa/short")
    doubtful = item.evidence | {"confidence": item.evidence["confidence"] - 1}
    for baselines in (
        lambda e: answer_baselines(item.row, e, probes),
        lambda e: token_baselines(e, probes),
    ):
        sure, unsure = (baselines(e)["log_probability"] for e in (item.evidence, doubtful))
        assert np.all(unsure > sure)
    rows = ({"context": "blue sky", "answer": text} for text in ("Blue", "blue moon"))
    assert [answer_baselines(row, item.evidence, probes)["word_overlap"] for row in rows] == [
        0,
        0.5,
    ]


def test_it_says_when_a_baseline_wins_and_when_rows_were_trained_on(detector):
    flipped = [row | {"label": 1 - row["label"], "spans": None} for row in planted_rows(80)]
    found = detector.evaluate(flipped)
    assert (found["seen_in_training"], found["unseen"]["rows"]) == (64, 16)
    assert "training data" in found["warnings"][0] and "beats the detector" in found["warnings"][-1]


def test_a_store_gives_the_figures_of_its_rows(detector, tmp_path):
    rows = planted_rows(20, seed=1)
    flowjax.extract(rows, tmp_path, detector=detector)
    assert (
        detector.evaluate(tmp_path)["auroc"]["detector"]
        == detector.evaluate(rows)["auroc"]["detector"]
    )


def test_recalibration_follows_the_users_rows_and_keeps_the_order(detector):
    # Here most planted answers count as clean, so scores must fall.
    rows = [r | {"label": int(r["id"] % 8 == 1), "spans": None} for r in planted_rows(96, seed=2)]
    before, after = detector.audit(rows), detector.recalibrate(rows).audit(rows)
    assert scores(after).mean() == pytest.approx(1 / 8, abs=0.03) and scores(before).mean() > 0.4
    assert np.mean([row["flagged"] for row in after if not row["label"]]) <= 0.1
    assert np.all(np.diff(scores(after)[np.argsort(scores(before))]) >= 0)
    with pytest.raises(DataError, match="Too few rows"):
        detector.recalibrate(rows[:16])


def test_a_kind_of_row_that_it_never_met_is_marked(detector):
    rows = [*planted_rows(10, seed=1), {"context": "the river", "answer": "blue"}]
    marks = [row["out_of_distribution"] for row in detector.audit(rows)]
    assert marks[-1] and np.mean(marks[:-1]) < 0.3
