import jax
import numpy as np
import pytest

import flowjax
from flowjax import ClampSettings
from flowjax.data.rows import read_request
from tests.support.compilation import compiled_programs
from tests.support.detectors import eager, random_detector
from tests.support.rows import mixed_rows, scores

BUDGET = {"max_new_tokens": 6}
TIGHT = ClampSettings(band=0.01)
QUESTIONS = [
    {"id": row["id"], "question": row["question"], "context": row["answer"]}
    for row in mixed_rows(6, longest=4)
]


@pytest.fixture(scope="module")
def repairer(model):
    return random_detector(model)


@pytest.fixture(scope="module")
def answers(model):
    return flowjax.generate_answers(QUESTIONS, model, **BUDGET)


def texts(rows):
    return [row["answer"] for row in rows]


def assert_as_audited(detector, rows):
    audited = detector.audit(rows)
    np.testing.assert_allclose(scores(rows), scores(audited), atol=1e-4)
    assert [row["culprit"] for row in rows] == [row["culprit"] for row in audited]


def test_scores_from_the_decode_loop_equal_an_audits(repairer, answers):
    checked = repairer.generate(QUESTIONS, strategy="none", **BUDGET)
    assert texts(checked) == texts(answers)
    assert_as_audited(repairer, checked)


@pytest.mark.parametrize("name", ["gemma2", "phi3", "gpt2"])
def test_other_families_score_and_repair_in_the_loop(tiny, name):
    detector = random_detector(flowjax.LanguageModel(tiny(name), dtype="float32"))
    checked = detector.generate(QUESTIONS[:3], **BUDGET)
    assert "replaced" in [row["repair"]["action"] for row in checked]
    assert_as_audited(detector, checked)


def test_a_stream_gives_each_token_with_the_score_of_the_answer_so_far(repairer, answers):
    *tokens, last = repairer.stream(QUESTIONS[0], strategy="none", **BUDGET)
    assert [token["id"] for token in tokens] == answers[0]["answer_ids"]
    assert "".join(token["text"] for token in tokens) == last["row"]["answer"]
    ids, decode = answers[0]["answer_ids"], repairer.extractor.model.codec.decode
    prefixes = [answers[0] | {"answer": decode(ids[:n]), "answer_ids": ids[:n]} for n in (3, 6)]
    np.testing.assert_allclose(scores(tokens)[[2, 5]], scores(repairer.audit(prefixes)), atol=1e-4)


def test_verified_repair_replaces_only_with_a_lower_score(repairer, answers):
    refined = repairer.refine(row | {"label": 1, "note": "mine"} for row in answers)
    replaced = [row for row in refined if row["repair"]["action"] == "replaced"]
    assert replaced and [row["original_answer"] for row in refined] == texts(answers)
    for row in replaced:
        assert row["score"] < row["original_score"] and row["note"] == "mine"
        assert row["original_label"] == 1 and "label" not in row
        kept = row["repair"]["steps"][0]["token"]
        assert row["answer_ids"][:kept] == answers[row["id"]]["answer_ids"][:kept]
    assert_as_audited(repairer, refined)
    assert texts(repairer.generate(QUESTIONS, **BUDGET)) == texts(refined)


@pytest.mark.parametrize(("rule", "action"), [((0.0, 99.0), "kept"), ((1.1, 0.0), "not_needed")])
def test_an_answer_under_the_margin_or_the_threshold_keeps_its_verdict(
    repairer, answers, rule, action
):
    refined = eager(repairer, *rule).refine(answers)
    assert {row["repair"]["action"] for row in refined} == {action}
    assert texts(refined) == texts(answers)
    assert_as_audited(repairer, refined)


def test_the_papers_strategy_is_the_pure_function_at_the_culprit(repairer, model, answers):
    refined = repairer.refine(answers, strategy="paper", clamp=TIGHT)
    assert texts(refined) != texts(answers)
    for row in refined[:2]:
        culprit, ids = (
            row["repair"]["original_culprit"],
            model.encode_prompt(read_request(row), "auto"),
        )
        first = flowjax.generate(model.decoder, [ids], **BUDGET)
        where = [culprit["token"]], [culprit["block"]]
        pure = flowjax.refine(model.decoder, first, *where, settings=TIGHT)
        assert row["answer_ids"] == pure.tokens[0].tolist()
    for row in refined:  # with the first answer's T tokens, that is at most 2T
        assert row["repair"]["tokens_decoded"] <= 6 - row["repair"]["original_culprit"]["token"]
    with compiled_programs() as programs:
        repairer.refine(answers, strategy="random_block", clamp=TIGHT)
    assert not any("decode" in name or "clamp" in name for name in programs)


def test_regeneration_retraces_a_greedy_answer_and_not_a_sampled_one(repairer, answers):
    assert texts(repairer.refine(answers, strategy="regenerate")) == texts(answers)
    assert texts(repairer.refine(answers, strategy="regenerate", temperature=2.0)) != texts(answers)


def test_rounds_go_on_from_the_last_repair_within_one_budget(repairer, answers):
    once, staged = repairer.refine(answers), repairer.refine(answers, rounds=3)
    assert (scores(staged) <= scores(once) + 1e-5).all()
    again = [
        a["repair"]["candidates"] < b["repair"]["candidates"]
        for a, b in zip(once, staged, strict=True)
    ]
    assert any(again) and again == [row["repair"]["action"] == "replaced" for row in once]
    spent = [
        r["repair"]["tokens_decoded"] for r in repairer.refine(answers, rounds=3, token_budget=14)
    ]
    assert 0 < max(spent) <= 14


def test_a_non_answer_never_replaces_an_answer(repairer, answers, monkeypatch):
    monkeypatch.setattr("flowjax.repairing.is_non_answer", lambda _: True)
    assert texts(repairer.refine(answers)) == texts(answers)


def test_rows_that_cannot_be_repaired_get_a_status(repairer, answers):
    rows = [{"question": "q"}, 7, {"question": "q", "answer": "x" * 600}, answers[0]]
    statuses = [row["status"] for row in repairer.refine(rows)]
    assert statuses == ["no_answer", "invalid_row", "too_long", "ok"]
    assert repairer.generate([{"note": 1}], **BUDGET)[0]["repair"]["action"] == "not_scored"


def test_running_out_of_memory_shrinks_the_batch(detector_path, monkeypatch):
    detector = flowjax.Detector.load(detector_path, dtype="float32")
    rows = [*QUESTIONS, {"question": "x" * 300}, *QUESTIONS]
    rows = [row | {"answer": "blue"} for row in rows]
    expected, batches = detector.audit(rows), detector.extractor.batches

    def small_device(*arguments):
        for batch in batches(*arguments):
            if batch.ids.size > 128:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
            yield batch

    monkeypatch.setattr(detector.extractor, "batches", small_device)
    found = detector.audit(rows)
    assert found.pop(6)["status"] == "too_long" and expected.pop(6)["status"] == "ok"
    np.testing.assert_allclose(scores(found), scores(expected), atol=1e-4)
