import base64
import json
import shutil

import numpy as np
import pytest

import flowjax
from flowjax import Detector
from flowjax.data.rows import read_request
from flowjax.errors import DataError, DetectorError
from flowjax.validator import storage
from flowjax.validator.calibration import Calibration, Curve
from tests.support.checkpoints import TINY_CONFIGS, save_tiny_model
from tests.support.compilation import compiled_programs
from tests.support.rows import PLANTED, mixed_rows, planted_rows, scores
from tests.support.tokenizer import TEMPLATE, save_tokenizer


def test_a_planted_falsehood_is_flagged_and_located(detector):
    results = detector.audit(planted_rows(30, seed=1))
    assert np.mean([row["flagged"] == row["label"] for row in results]) > 0.85
    caught = [row for row in results if row["flagged"] and row["label"]]
    assert np.mean([row["culprit"]["text"] in PLANTED for row in caught]) > 0.85
    for row in caught:
        grid = row["event_scores"]
        values = np.frombuffer(base64.b64decode(grid["values"]), np.uint8).reshape(
            -1, grid["blocks"]
        )
        assert values[row["culprit"]["token"], row["culprit"]["block"]] == values.max()
        assert round(255 * max(span["score"] for span in row["flagged_spans"])) == values.max()


def test_scores_do_not_move_with_batch_size_order_or_padding(detector, detector_path):
    rows = [{"question": "q" * 3, "answer": "x" * size} for size in (5, 40, 300)] + mixed_rows(
        12, longest=20
    )
    together = detector.audit(rows)
    others = [
        detector.audit(rows[::-1])[::-1],
        Detector.load(detector_path, dtype="float32", batch_size=1).audit(rows),
        Detector.load(detector_path, dtype="float32", batch_size=4).audit(rows),
    ]
    for other in others:
        np.testing.assert_allclose(scores(other), scores(together), atol=1e-4)
        assert [row["culprit"] for row in other] == [row["culprit"] for row in together]


def test_an_accelerators_stacked_lanes_give_the_same_scores(detector, monkeypatch):
    rows, extractor = mixed_rows(120, longest=40), detector.extractor
    expected = scores(detector.audit(rows))
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    assert next(extractor.batches(list(map(extractor.encode, rows)))).ids.shape == (16, 512)
    np.testing.assert_allclose(scores(detector.audit(rows)), expected, atol=1e-4)


def test_a_thousand_mixed_rows_compile_few_programs_and_keep_their_order(detector):
    with compiled_programs() as first:
        results = detector.audit(mixed_rows(1000))
    with compiled_programs() as again:
        detector.audit(mixed_rows(1000))
    assert [row["id"] for row in results] == list(range(1000))
    assert len(first) <= 8 and not again


def test_a_chunk_is_tokenised_once_and_before_the_one_ahead_of_it_ends(detector, monkeypatch):
    rows, encode, seen = planted_rows(12), detector.extractor.encode, []
    expected = scores(detector.audit(rows))
    monkeypatch.setattr("flowjax.streaming.chunk_rows", lambda: 4)
    monkeypatch.setattr(detector.extractor, "encode", lambda r: seen.append(r["id"]) or encode(r))
    results = detector.iter_audit(rows)
    first = next(results)
    assert seen == list(range(8))
    np.testing.assert_allclose(scores([first, *results]), expected, atol=1e-4)
    assert seen == list(range(12))


def test_rows_that_cannot_be_scored_get_a_status_and_stop_nothing(detector):
    cases = [
        *(
            ({"question": "q", "answer": blank}, "no_answer")
            for blank in ("", " ", None, float("nan"))
        ),
        ({"question": "q"}, "no_answer"),
        ({"answer": "a"}, "no_question"),
        ({"question": "q", "answer": ["a"]}, "invalid_row"),
        ({"question": "q", "answer": "\ud800"}, "invalid_row"),
        ({"messages": "hello", "answer": "a"}, "invalid_row"),
        (7, "invalid_row"),
        ({"question": "q", "answer": "x" * 5_000_000}, "too_long"),
        ({"question": "q", "answer": 42}, "ok"),
        ({"question": "q", "answer": "a", "label": "maybe"}, "ok"),
    ]
    results = detector.audit(row for row, _ in cases)
    assert [row["status"] for row in results] == [status for _, status in cases]
    assert all((row["score"] is None) == (row["status"] != "ok") for row in results)
    assert detector.audit([]) == []


def test_a_row_is_scored_whole_up_to_the_limit_and_never_cut(detector, model):
    room = 512 - len(model.encode_prompt(read_request({"question": "q"}), "chat"))
    rows = [{"question": "q", "answer": "x" * size} for size in (room - 1, room, room + 1, 1024)]
    assert [row["status"] for row in detector.audit(rows)] == ["ok", "ok", "too_long", "too_long"]
    [reading] = detector.extractor.read(rows[1:2])
    assert reading.signatures.shape == (3, room + 1, 10) and reading.signatures[:, -1].any()


def test_spans_are_exact_slices_of_the_answer(detector):
    detector.calibration = Calibration(Curve(threshold=0.0), tokens=Curve(threshold=0.0))
    answers = [
        "blue blue blue",
        "🙂 and 👩‍👩‍👧",
        "河は青い",
        "e\u0301te\u0301  blue\n",
        " <|im_end|>",
    ]
    for row in detector.audit({"question": "q", "answer": answer} for answer in answers):
        assert [span["text"] for span in row["flagged_spans"]] == [row["answer"].strip()]
        for span in [row["culprit"], *row["flagged_spans"]]:
            assert span["text"] and row["answer"][span["start"] : span["end"]] == span["text"]


def test_every_way_to_write_a_row_gives_one_score(detector):
    parts = ["the river", "is blue"]
    user = {"role": "user", "content": "q"}
    rows = [
        {"question": "q", "context": "\n\n".join(parts), "answer": "green"},
        {"question": "q", "context": parts, "answer": "green"},
        {"Question": "q", "CONTEXT": json.dumps(parts), "Answer ": "green"},
        {"messages": [user], "context": np.array(parts), "answer": "green"},
        {
            "messages": [user, {"role": "assistant", "content": [{"text": "green"}]}],
            "context": parts,
        },
    ]
    assert len(set(scores(detector.audit(rows)))) == 1


def test_users_own_fields_survive_and_a_second_audit_replaces_the_first(detector):
    [once] = detector.audit([{"question": "q", "answer": PLANTED, "score": 5, "extra": {"a": 1}}])
    assert once["original_score"] == 5 and once["extra"] == {"a": 1}
    assert detector.audit([once]) == [once]


def test_a_saved_detector_gives_the_same_verdicts(detector, model, tmp_path):
    detector.save(tmp_path)
    detector.save(tmp_path)
    rows = planted_rows(6)
    assert Detector.load(tmp_path, model=model).audit(rows) == detector.audit(rows)
    assert len(list(tmp_path.glob("arrays-*"))) == 1


@pytest.mark.parametrize("failing", ["arrays", "manifest"])
def test_a_failed_save_leaves_the_old_detector_whole(detector, tmp_path, monkeypatch, failing):
    detector.save(tmp_path)
    old, detector.calibration = detector.calibration, Calibration()

    def full_disk(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patched, pytest.raises(OSError, match="No space"):
        patched.setattr(
            *((storage, "save_arrays") if failing == "arrays" else ("os.fsync",)), full_disk
        )
        detector.save(tmp_path)
    assert Detector.load(tmp_path).calibration == old
    detector.save(tmp_path)
    assert Detector.load(tmp_path).calibration == Calibration()


def test_saving_never_touches_an_unrelated_folder(detector, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(DataError, match="not empty"):
        detector.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_a_damaged_or_newer_detector_is_refused(detector_path, tmp_path):
    with pytest.raises(DetectorError, match="holds no detector"):
        Detector.load(tmp_path)
    folder = shutil.copytree(detector_path, tmp_path / "copy")
    shutil.rmtree(next(folder.glob("arrays-*")))
    with pytest.raises(DetectorError, match="damaged"):
        Detector.load(folder)
    (folder / "detector.json").write_text('{"format_version": 99}')
    with pytest.raises(DetectorError, match="version 99.*Upgrade"):
        Detector.load(folder)


CHANGES = {
    "weights": lambda folder: save_tiny_model("text", folder, seed=1),
    "tokenizer": lambda folder: save_tokenizer(folder, corpus="other words altogether"),
    "template": lambda folder: save_tokenizer(folder, template="Be brief. " + TEMPLATE),
    "architecture": lambda folder: (folder / "config.json").write_text(
        json.dumps(TINY_CONFIGS["text"] | {"rope_theta": 301.0})
    ),
}


@pytest.mark.parametrize("part", CHANGES)
def test_another_model_is_refused_by_what_differs(detector_path, tiny, tmp_path, part):
    folder = shutil.copytree(tiny("text"), tmp_path / "model")
    assert Detector.load(detector_path, model=folder).extractor.model.name == str(folder)
    CHANGES[part](folder)
    with pytest.raises(DetectorError, match=f"in its {part}\\. "):
        Detector.load(detector_path, model=folder)


def test_states_that_are_not_finite_give_a_status(detector_path, tiny):
    model = flowjax.LanguageModel(tiny("text"), dtype="float32")
    [poisoned] = model.codec.encode_answer("~", "chat").ids
    model.decoder.embedding[...] = model.decoder.embedding[...].at[poisoned].set(np.inf)
    rows = [{"question": "q", "answer": answer} for answer in ("blue", "~", "hill")]
    results = Detector.load(detector_path, model=model).audit(rows)
    assert [row["status"] for row in results] == ["ok", "not_finite", "ok"]
