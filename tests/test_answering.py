import contextlib
import json
import shutil
import threading
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch
import transformers

import flowjax
from flowjax import generate_answers
from flowjax.data.rows import read_request
from flowjax.streaming import in_halves
from tests.support.checkpoints import reference_model, save_tiny_model
from tests.support.rows import mixed_rows, scores
from tests.support.tokenizer import save_tokenizer

QUESTIONS = [
    {"question": "What is the capital of France?"},
    {
        "question": "Who built it?",
        "context": "The old mill at Alder Ford was built by Ann Teague in 1802.",
    },
    {"question": "Name three fruits."},
]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_greedy_text_equals_transformers_alone_and_batched(name):
    model, reference = flowjax.LanguageModel(name, dtype="float32"), reference_model(name)
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(name), []
    for row in QUESTIONS:
        ids = torch.tensor([model.encode_prompt(read_request(row), "auto")])
        new = reference.generate(ids, attention_mask=ids >= 0, max_new_tokens=16, do_sample=False)
        expected.append(tokenizer.decode(new[0, ids.shape[1] :], skip_special_tokens=True))
    batched = generate_answers(QUESTIONS, model, max_new_tokens=16)
    alone = generate_answers(QUESTIONS[:1], model, max_new_tokens=16)
    assert [row["answer"] for row in batched + alone] == expected + expected[:1]


def test_sampling_is_unchanged_by_order_and_batch_size(model, tiny):
    rows, options = mixed_rows(9, longest=6), {"max_new_tokens": 6, "temperature": 1.0}
    together = generate_answers(rows, model, **options)
    one_by_one = generate_answers(
        rows[::-1], tiny("text"), dtype="float32", batch_size=1, **options
    )
    assert together == one_by_one[::-1]
    reseeded = generate_answers(rows, model, seed=1, **options)
    assert [row["answer_ids"] for row in reseeded] != [row["answer_ids"] for row in together]


def test_rows_that_cannot_be_answered_get_a_status(model):
    room = 512 - len(model.encode_prompt(read_request({"question": "x"}), "auto")) + 1
    rows = [{"question": "x" * room}, {"note": 1}, {"question": "x" * (room - 2)}, QUESTIONS[0]]
    results = generate_answers(rows, model, max_new_tokens=5)
    assert [(row["status"], row["stop_reason"]) for row in results] == [
        ("too_long", None),
        ("no_question", None),
        ("ok", "context_full"),
        ("ok", "max_new_tokens"),
    ]


def test_an_earlier_answer_and_its_label_move_aside(model, detector):
    [audited] = detector.audit([QUESTIONS[0] | {"answer": "Rome", "label": 1, "status": "open"}])
    [row] = generate_answers([audited], model, max_new_tokens=3)
    assert (row["original_answer"], row["original_label"], row["original_status"]) == (
        "Rome",
        1,
        "open",
    )
    assert not {"label", "score", "flagged", "culprit"} & row.keys()


def test_stop_ids_and_the_penalty_come_from_every_file(model, tiny, tmp_path):
    [free] = generate_answers(QUESTIONS[:1], model, max_new_tokens=6)
    folder, stop = shutil.copytree(tiny("text"), tmp_path / "model"), free["answer_ids"][0]
    shipped = {"eos_token_id": [stop, 17], "repetition_penalty": 1.0001, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(shipped))
    other = flowjax.LanguageModel(folder, dtype="float32")
    assert other.stop_ids == sorted({2, 4, 17, stop})  # 4 ends a turn in the chat template
    [row] = generate_answers(QUESTIONS[:1], other, max_new_tokens=6)
    assert (row["answer"], row["answer_ids"], row["stop_reason"]) == ("", [], "stop_token")
    assert (
        row["generation"]["repetition_penalty"] == 1.0001 and row["generation"]["temperature"] == 0
    )


def test_audit_uses_stored_ids_only_while_they_are_this_models_and_this_answers(
    model, detector, tmp_path
):
    [generated] = generate_answers(QUESTIONS[:1], model, max_new_tokens=2)
    # Letter by letter, with an id past the tokenizer: not how the text would be tokenised.
    ids = [*model.codec.tokenizer.convert_tokens_to_ids(list("river")), 319]
    stored = generated | {"answer": "river", "answer_ids": ids}
    other = save_tokenizer(save_tiny_model("text", tmp_path, seed=1))
    foreign = flowjax.LanguageModel(other).fingerprint("chat").model
    rows = [
        stored,
        QUESTIONS[0] | {"answer": "river"},
        stored | {"answer_model": foreign},
        stored | {"answer_ids": ids[1:]},
        stored | {"answer_ids": [10**9]},
    ]
    readings = list(detector.extractor.read(rows))
    assert len(readings[0].offsets) == 6 and len(readings[1].offsets) < 5
    found = scores(detector.audit(rows))
    np.testing.assert_allclose(found[2:], found[1], atol=1e-6)


def test_halves_side_by_side_give_the_answers_of_one_pool(model, monkeypatch):
    rows, options = mixed_rows(7, longest=8), {"max_new_tokens": 5, "temperature": 0.8}
    whole = generate_answers(rows, model, **options)
    monkeypatch.setattr("flowjax.streaming._WORTH_HALVING", 2)
    assert generate_answers(rows, model, **options) == whole


def test_short_prompts_share_a_half_and_results_keep_their_order(model):
    rows = list(enumerate({"question": "why" * (1 + 7 * (at % 2))} for at in range(200)))
    rows[4] = 4, {}

    def process(half, _):
        return [(number, half[0][0]) for number, _ in half]

    assert in_halves(model, process)(rows, lambda _: None) == [(at, at % 2) for at in range(200)]


def test_one_halfs_failure_stops_the_other(model):
    started, stopped = threading.Event(), threading.Event()

    def process(half, advance):
        if half[0][0] == 0:
            started.wait(10)
            raise KeyboardInterrupt
        started.set()
        with contextlib.suppress(CancelledError):
            for _ in range(1000):
                advance(0)
                time.sleep(0.01)
            return
        stopped.set()

    with pytest.raises(KeyboardInterrupt):
        in_halves(model, process)(list(enumerate([{}] * 200)), lambda _: None)
    assert stopped.wait(10)
