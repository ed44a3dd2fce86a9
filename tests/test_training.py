from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import flowjax
from flowjax import SignatureStore
from flowjax.data.examples import labelled_examples
from flowjax.errors import ConfigError, DataError, DetectorError
from flowjax.validator.calibration import Calibration, Curve
from flowjax.validator.storage import validator_arrays
from tests.support.rows import QUICK, planted_rows, scores

PAPER = Path(__file__).parents[1] / "configs" / "paper.yaml"


def assert_same_fit(a, b):
    assert (
        a.calibration == b.calibration
        and a.card["epoch"] == b.card["epoch"]
        and a.recipe.matches(b.recipe)
    )
    np.testing.assert_equal(validator_arrays(a.validator), validator_arrays(b.validator))


def test_the_card_has_held_out_figures_beside_baselines(detector):
    card = detector.card
    assert [split["sources"] for split in card["splits"].values()] == [26, 6, 8]
    assert card["test"]["auroc"]["detector"]["value"] > 0.9
    assert card["test"]["auroc"].keys() == {
        "detector",
        "length",
        "word_overlap",
        "log_probability",
        "prompt_probe",
        "hidden_state_probe",
    }
    assert card["validation_auroc_by_epoch"][card["epoch"] - 1] == max(
        card["validation_auroc_by_epoch"]
    )


def test_test_labels_have_no_say_in_the_fitted_detector(detector, model):
    rows = planted_rows(80)
    for example in labelled_examples(rows, 0.2, 0.2, 0):
        if example.split == "test":
            rows[example.row_number] |= {"label": 1 - example.label.value, "spans": None}
    flipped = flowjax.train(rows, model=model, config=QUICK)
    assert_same_fit(flipped, detector)
    assert flipped.card["test"]["auroc"]["detector"]["value"] < 0.1


def test_a_store_trains_the_same_detector_without_the_model(detector, model, tmp_path, monkeypatch):
    rows = [*planted_rows(80), {"question": "unanswered"}]
    assert flowjax.extract(rows, tmp_path, model=model, config=QUICK) == {"ok": 80, "no_answer": 1}
    store = SignatureStore(tmp_path)
    assert [item.row for item in store] == rows and store[-1].status == "no_answer"
    monkeypatch.delattr("flowjax.language_model.Checkpoint")
    assert_same_fit(flowjax.train(tmp_path, config={"training": QUICK["training"]}), detector)
    with pytest.raises(ConfigError, match="another flow.rank"):
        flowjax.train(store, config={"flow": {"rank": 2}})


def test_stores_mix_only_if_they_share_their_frames(detector, model, tmp_path):
    for name, seed in [("a", 1), ("b", 2)]:
        flowjax.extract(planted_rows(20, seed), tmp_path / name, detector=detector)
    flowjax.extract(planted_rows(20, 3), tmp_path / "c", model=model, config=QUICK)
    mixed = flowjax.train(tmp_path / "a", tmp_path / "b", config={"training": {"epochs": 1}})
    assert sum(split["rows"] for split in mixed.card["splits"].values()) == 40
    with pytest.raises(DetectorError, match="differ"):
        flowjax.train(tmp_path / "a", tmp_path / "c")


def test_answer_labels_alone_are_enough(model):
    rows = [row | {"spans": None} for row in planted_rows(80)]
    assert (
        flowjax.train(rows, model=model, config=QUICK).card["test"]["auroc"]["detector"]["value"]
        > 0.8
    )


def test_the_papers_preset_trains_saves_and_audits(tiny, tmp_path):
    config = flowjax.load_config(PAPER)
    config = replace(config, training=replace(config.training, epochs=2))
    rows = planted_rows(24)
    trained = flowjax.train(rows, model=tiny("gpt2"), config=config, out=tmp_path, dtype="float32")
    loaded = flowjax.Detector.load(tmp_path, dtype="float32")
    assert loaded.recipe.frames is None and loaded.calibration.pooled == (1, 0, 0.5)
    np.testing.assert_array_equal(scores(loaded.audit(rows[:3])), scores(trained.audit(rows[:3])))
    with pytest.raises(ConfigError, match="cannot run during decoding"):
        loaded.generate(rows[:1])
    loaded.calibration = Calibration(Curve(threshold=0.0))
    [refined] = loaded.refine(rows[:1], strategy="paper", max_new_tokens=8)
    assert refined["repair"]["candidates"] == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (planted_rows(40)[::2], "one class"),
        (planted_rows(2), "Too few rows"),
        ([{"question": "q", "answer": "a"}], "No usable row"),
        (
            [*planted_rows(2), {"question": "q", "answer": "a", "label": "maybe"}],
            "Row 3: label is 'maybe'",
        ),
        ([{"question": "q", "answer": "a", "spans": [[0, 9]]}], "Row 1: span"),
        ([{"question": "q", "answer": "a", "label": 0, "spans": [[0, 1]]}], "label is 0, but"),
    ],
)
def test_unusable_labels_are_refused_before_the_model_is_opened(rows, message):
    with pytest.raises(DataError, match=message):
        flowjax.train(rows, model="/no/such/model")
